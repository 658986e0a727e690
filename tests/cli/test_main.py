"""The command as a user meets it: exit statuses, the JSON of the contract, and what it must not do."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.planning import cli_json, run_cli, write_project

ELSEWHERE = ("--gpus", "2xH100", "--stack", "trl=1.20.0,vllm=0.35.0")


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path)
    return tmp_path


def test_the_json_has_every_field_of_the_contract(project):
    plan = cli_json(project, "recipe.yaml", *ELSEWHERE, "--vllm_gpu_memory_utilization", "0.95")
    assert (plan["format_version"], plan["verdict"]) == (1, "corrected")
    assert {"code", "severity", "message", "help", "keys"} <= plan["findings"][0].keys()
    assert (plan["findings"][0]["code"], plan["findings"][0]["severity"]) == ("out-of-memory", "error")
    assert {"key": "vllm_gpu_memory_utilization", "from": 0.95}.items() <= plan["corrections"][0].items()
    assert {"check", "reason"} == plan["skipped"][0].keys()
    assert plan["recipe"]["launch"]["num_processes"] == 2
    assert [(gpu["index"], gpu["role"]) for gpu in plan["gpus"]] == [(0, "colocated"), (1, "colocated")]
    gpu = plan["gpus"][0]
    assert gpu["peak_bytes"] == max(sum(usage.values()) for usage in gpu["phases"].values())
    assert gpu["peak_bytes"] + gpu["margin_bytes"] <= gpu["free_bytes"] <= gpu["total_bytes"]
    assert plan["engine"]["kv_tokens"] * plan["engine"]["kv_bytes_per_token"] <= plan["engine"]["kv_cache_bytes"]
    assert plan["commands"][0]["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_the_recipe_in_the_json_is_ready_when_given_again(project):
    plan = cli_json(project, "recipe.yaml", *ELSEWHERE, "--vllm_gpu_memory_utilization", "0.95")
    (project / "again.yaml").write_text(yaml.safe_dump(plan["recipe"]))
    again = cli_json(project, "again.yaml", *ELSEWHERE)
    assert (again["verdict"], again["recipe"]) == ("ready", plan["recipe"])


def test_a_refused_plan_exits_3_and_still_has_its_budget(project):
    plan = cli_json(project, "recipe.yaml", *ELSEWHERE, "--num_generations", "7", status=3)
    assert plan["verdict"] == "refused"
    assert plan["gpus"]
    assert plan["engine"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing.yaml"], 2, ["missing.yaml"]),
        (["broken.yaml"], 2, ["broken.yaml:2"]),
        (["recipe.yaml", "--gpus", "2xH10O"], 2, ["H100"]),
        (["recipe.yaml", *ELSEWHERE, "--ignore", "out-of-memroy"], 2, ["out-of-memory"]),
        (["recipe.yaml", *ELSEWHERE, "--model_name_or_path", "./absent"], 2, ["./absent"]),
        (["recipe.yaml", *ELSEWHERE, "--launch.strategy", "zero4"], 3, ["zero4", "zero3"]),
        (["recipe.yaml", *ELSEWHERE, "--learning_rate", "fast"], 3, ["learning_rate", "fast"]),
    ],
)
def test_bad_input_gets_one_message_and_the_status_of_the_contract(project, arguments, status, words):
    (project / "broken.yaml").write_text("a: 1\nb: c: d\n")
    done = run_cli(project, *arguments)
    said = done.stdout + done.stderr
    assert (done.returncode, said.count("error[")) == (status, 1), said
    assert all(word in said for word in words), said


def test_unreadable_input_is_json_too(project):
    plan = cli_json(project, "missing.yaml", status=2)
    assert (plan["verdict"], plan["findings"][0]["code"]) == ("invalid", "unreadable-input")


WATCHED_MAIN = """
import json, sys
started = []
events = ("subprocess.Popen", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.system")
sys.addaudithook(lambda event, arguments: event in events and started.append(event))
from grpo_launch.cli import main
status = main(sys.argv[1:])
heavy = {"torch", "vllm", "trl", "deepspeed", "transformers", "accelerate"} & sys.modules.keys()
print(json.dumps({"status": status, "started": started, "heavy": sorted(heavy)}))
"""


def watched(folder, *arguments):
    done = subprocess.run([sys.executable, "-c", WATCHED_MAIN, *arguments], cwd=folder, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_a_refused_run_starts_no_process_and_writes_nothing(project):
    before = sorted(project.rglob("*"))
    outcome = watched(project, "recipe.yaml", "--use_cpu", "--use_vllm", "false", "--num_generations", "7")
    assert outcome == {"status": 3, "started": [], "heavy": []}
    assert sorted(project.rglob("*")) == before


def test_planning_imports_none_of_the_training_stack(project):
    (project / "data").mkdir()
    (project / "data" / "train.jsonl").write_text('{"prompt": "hello"}\n' * 64)
    before = sorted(project.rglob("*"))
    assert watched(project, "recipe.yaml", *ELSEWHERE)["heavy"] == []
    assert sorted(project.rglob("*")) == before


def test_a_token_never_reaches_the_plan(project):
    token = "hf_" + "x" * 30
    write_project(project, hub_token=token, env={"WANDB_API_KEY": "0123456789abcdef"})
    for extra in (["--json"], ["-v"]):
        done = run_cli(project, "recipe.yaml", *ELSEWHERE, *extra)
        assert done.returncode == 0
        assert token not in done.stdout + done.stderr
        assert "0123456789abcdef" not in done.stdout + done.stderr


def test_verbose_says_what_was_read_and_why_each_candidate_was_rejected(project):
    write_project(project, "qwen3-8b")
    said = run_cli(project, "-v", "recipe.yaml", "--gpus", "8xH100", "--stack", "trl=1.20.0").stderr
    assert "model_name_or_path: read from recipe.yaml:1" in said
    assert "trl 1.20.0: named" in said
    assert said.index("(the trainer alone does not fit)") < said.index("accepted launch.strategy: zero")


def test_a_closed_pipe_is_no_traceback(project):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "grpo_launch", "recipe.yaml", *ELSEWHERE, "--json"]
    done = subprocess.run(command, cwd=project, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_fit_answers_in_text_and_in_json(project):
    answer = cli_json(project, "fit", "recipe.yaml", *ELSEWHERE)
    assert answer["max_completion_length"] > 256
    assert answer["fewest_gpus"]["H100"] == {"count": 1, "strategy": "ddp"}
    assert f"up to {answer['per_device_train_batch_size']}" in run_cli(project, "fit", "recipe.yaml", *ELSEWHERE).stdout
