"""Save and stop on two real ranks."""

import contextlib
import json
import signal
import subprocess

import psutil

from grpo_launch.run.record import read_record
from grpo_launch.system.checkpoint_files import last_complete
from tests.cpu_stack.workspace import ON_STAND_INS, TIMEOUT_SECONDS
from tests.mock_run import wait_for

# The second step lasts until the test ends it.
REWARD = """
    import os, pathlib, time
    from rewards import letter_share

    def slow(completions, trainer_state, **columns):
        if trainer_state.global_step == 1:
            pathlib.Path(f"in-the-step-{os.environ['RANK']}").touch()
            while not os.path.exists("go-on"):
                time.sleep(0.05)
        return letter_share(completions)
"""


def test_term_to_every_process_leaves_a_checkpoint_from_which_resume_goes_on(workspace):
    folder, out = workspace.folder, workspace.folder / "out"
    workspace.env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given a GPU's number
    workspace.write("slow.py", REWARD)
    workspace.write_recipe(
        reward_funcs=["slow.slow"], max_steps=3, save_strategy="steps", save_steps=100, dataloader_num_workers=1
    )

    with (
        (folder / "output").open("w") as output,
        workspace.start("grpo-launch", *ON_STAND_INS, "recipe.yaml", stdout=output, stderr=subprocess.STDOUT) as run,
    ):
        wait_for(lambda: len(list(folder.glob("in-the-step-*"))) == 2 or run.poll() is not None, TIMEOUT_SECONDS)
        for process in (run, *run.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_for(lambda: "finishing this step" in (folder / "output").read_text() or run.poll() is not None)
        (folder / "go-on").touch()
        assert run.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM

    assert (folder / "output").read_text().endswith("--resume goes on from out/checkpoint-2\n"), (
        folder / "output"
    ).read_text()
    assert (last_complete(out).step, last_complete(out).ranks) == (2, 2)
    assert not (out / "model.safetensors").exists()  # the script's last lines have not run
    assert read_record(out / "_launch/001").ending == "signalled"
    assert workspace.processes() == []

    workspace.launch("recipe.yaml", "--resume").check()
    history = json.loads((out / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history] == [1, 2, 3]
    assert read_record(out / "_launch/002").resumed_from == str(out / "checkpoint-2")
