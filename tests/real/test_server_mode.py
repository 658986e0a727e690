"""Server mode from one command: vLLM's own server on one GPU, the trainer on the other."""

import json

from tests.cpu_stack import tiny


def test_one_command_starts_the_server_trains_against_it_and_stops_it(make_workspace):
    workspace = make_workspace(vllm=True)
    workspace.write_recipe(use_vllm=True, vllm_mode="server")

    run = workspace.launch("recipe.yaml", "--json").check()

    plan = json.loads(run.stdout)
    assert sorted(gpu["role"] for gpu in plan["gpus"]) == ["engine", "trainer"]
    assert len(run.steps) == 2
    assert all(step["sampling/sampling_logp_difference/mean"] < tiny.IN_SYNC_LOGP_DIFFERENCE for step in run.steps)
    assert workspace.weight_change() > 1e-3
    server = plan["commands"][0]["argv"]
    assert server[server.index("--host") + 1] == "127.0.0.1"
    assert workspace.processes() == []
