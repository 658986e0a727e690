"""The watchdog and recovery on the real stack."""

import json
import signal
import subprocess

import psutil
import pytest
import yaml

from grpo_launch.protocol.heartbeat import of_ranks, read_heartbeats
from grpo_launch.run.record import read_record
from tests.cpu_stack.workspace import ON_STAND_INS, TIMEOUT_SECONDS
from tests.mock_run import unwatched, wait_for

BESIDE_A_HIDDEN_VLLM = ("--ignore", "unsupported-versions")  # the newest is installed, and only the ranks miss it

# It notes what each step is given, and runs out of memory in the third, once, leaving a half-written checkpoint.
REWARD = """
    import json, os, pathlib, shutil
    import torch
    from rewards import letter_share

    def noted(prompts, completions, **columns):
        attempt = os.path.basename(os.environ["GRPO_LAUNCH_ATTEMPT"])
        with open("batches.jsonl", "a") as file:
            print(json.dumps({"attempt": attempt, "prompts": [prompt[0]["content"] for prompt in prompts]}), file=file)
        if attempt == "001" and os.path.exists("out/checkpoint-2"):
            shutil.copytree("out/checkpoint-2", "out/checkpoint-9")
            pathlib.Path("out/checkpoint-9/optimizer.pt").write_bytes(b"PK")
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return letter_share(completions)
"""


@pytest.mark.parametrize("release", ["newest", pytest.param("2025", marks=pytest.mark.slow)])
def test_a_run_out_of_memory_resumes_with_a_smaller_micro_batch_and_the_same_step(make_workspace, request, release):
    workspace = make_workspace(gpus=1, overlay=request.getfixturevalue("stack_2025") if release == "2025" else None)
    workspace.write("failing.py", REWARD)
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    workspace.write_recipe(
        reward_funcs=["failing.noted"], per_device_train_batch_size=8, max_steps=4, launch={"retries": 1}, **saving
    )
    run = workspace.launch("recipe.yaml", *(BESIDE_A_HIDDEN_VLLM if release == "2025" else ())).check()

    out = workspace.folder / "out"
    recipe = yaml.safe_load((out / "_launch/002/recipe.yaml").read_text())
    assert recipe["per_device_train_batch_size"] < 8
    batches = [json.loads(line) for line in (workspace.folder / "batches.jsonl").read_text().splitlines()]
    assert [(batch["attempt"], len(batch["prompts"])) for batch in batches] == [("001", 8)] * 3 + [("002", 8)] * 2
    assert batches[3]["prompts"] == batches[2]["prompts"]  # it goes on with the very step that failed
    assert len(run.steps) == 4
    state = json.loads((out / "checkpoint-4/trainer_state.json").read_text())
    assert state["train_batch_size"] == recipe["per_device_train_batch_size"]
    # The half-written one is neither deleted nor counted against save_total_limit.
    assert sorted(folder.name for folder in out.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in (2, 4, 9)]
    assert read_record(out / "_launch/001").findings[0].code == "out-of-memory"


def test_the_watchdog_names_a_stopped_rank(workspace):
    workspace.env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given a GPU's number
    workspace.write_recipe(max_steps=10**6, launch={"hang_timeout": 3, "on_hang": "stop"})
    attempt = workspace.folder / "out/_launch/001"

    def training_ranks():
        assert launcher.poll() is None, (workspace.folder / "output").read_text()
        ranks = of_ranks(read_heartbeats(attempt))
        return ranks if len(ranks) == 2 and all(rank.step for rank in ranks) else None

    with (
        (workspace.folder / "output").open("w") as output,
        workspace.start(
            "grpo-launch", *ON_STAND_INS, "recipe.yaml", stdout=output, stderr=subprocess.STDOUT
        ) as launcher,
    ):
        with unwatched(launcher, attempt):
            pid = wait_for(training_ranks, TIMEOUT_SECONDS)[1].pid
            started = launcher.children(recursive=True)
            next(process for process in started if process.pid == pid).send_signal(signal.SIGSTOP)
        assert launcher.wait(TIMEOUT_SECONDS) == 1

    assert not list(filter(psutil.Process.is_running, started))
    assert "rank 1 is stopped by a signal, in phase" in read_record(attempt).findings[0].message
    waiting, stopped = (attempt / "stacks-1.txt").read_text().split("rank 1 (process")
    assert "most recent call first" in waiting
    assert "trainer.py" in waiting
    assert "trainer.py" in stopped
