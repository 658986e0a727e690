"""The example job script under a real Slurm, which `make slurm-test` starts."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grpo_launch.system.checkpoint_files import last_complete
from tests.cpu_stack.workspace import ON_STAND_INS, Run
from tests.mock_run import wait_for

pytestmark = pytest.mark.skipif("GRPO_LAUNCH_TEST_SLURM" not in os.environ, reason="run by `make slurm-test`")

JOB_SCRIPT = Path(__file__).parents[2] / "scripts/train.sbatch"


def submit(workspace, *options, flags=()):
    job = ("sbatch", "--wait", "--output=job.log", "--time=10", *options, JOB_SCRIPT, "recipe.yaml", *ON_STAND_INS)
    submitted = workspace.run(*job, *flags)
    log = workspace.folder / "job.log"
    return Run(submitted.returncode, log.read_text() if log.exists() else "", submitted.stderr)


def plans(workspace):
    return [json.loads(path.read_text()) for path in workspace.folder.glob("out/_launch/*/plan.json")]


def steps_by_node(workspace):
    """From the attempts' own logs, since srun's labels break long lines."""
    return [len(Run(0, log.read_text(), "").steps) for log in workspace.folder.glob("out/_launch/*/trainer.log")]


def flag_of(plan, name):
    argv = plan["commands"][-1]["argv"]
    return argv[argv.index(name) + 1]


def test_one_node_trains_on_the_gpu_that_slurm_gave_it(workspace):
    workspace.write_recipe()

    submit(workspace, "--nodes=1", "--gpus-per-node=1").check()

    [plan] = plans(workspace)
    assert len(plan["gpus"]) == 1  # of the two that NVML shows
    assert steps_by_node(workspace) == [2]
    assert workspace.weight_change() > 1e-3


def test_two_nodes_train_while_a_third_serves(make_workspace):
    workspace = make_workspace(vllm=True)
    workspace.write_recipe(use_vllm=True, vllm_mode="server", use_cpu=True)  # the nodes' stand-in GPUs are the same two
    workspace.env["SERVE"] = "model"

    submit(workspace, "--nodes=3", "--gpus-per-node=1").check()

    both = plans(workspace)
    assert sorted(flag_of(plan, "--machine_rank") for plan in both) == ["0", "1"]
    assert {(flag_of(plan, "--num_machines"), flag_of(plan, "--main_process_ip")) for plan in both} == {("2", "node01")}
    assert both[0]["recipe"] == both[1]["recipe"]
    assert both[0]["recipe"]["vllm_server_host"] == "node03"
    assert steps_by_node(workspace) == [2, 2]
    assert workspace.weight_change() > 1e-3


def test_two_nodes_save_before_the_time_limit_and_again_when_they_are_signalled(workspace):
    workspace.write_recipe(use_cpu=True, max_steps=10**6, save_strategy="steps", save_steps=10**5)
    workspace.env["SLURM_PTY_PORT"] = "4"  # as if submitted from an interactive shell
    out = workspace.folder / "out"

    assert "stopped before the job's time limit" in submit(workspace, "--gpus-per-node=1", "--time=2").output
    first = last_complete(out)
    assert first.ranks == 2

    with ThreadPoolExecutor() as pool:
        job = pool.submit(submit, workspace, "--gpus-per-node=1", flags=["--resume"])
        wait_for(lambda: sum(map(bool, steps_by_node(workspace))) == 4 or job.done())
        workspace.run("scancel", "--signal=USR1", "--name=grpo").check()
        job.result().check(128 + signal.SIGUSR1)
    assert last_complete(out).step > first.step


def test_a_task_for_each_gpu_is_refused(workspace):
    workspace.write_recipe()
    run = workspace.run("srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1", "grpo-launch", "recipe.yaml").check(3)
    assert "error[slurm-task-per-gpu]" in run.output


def test_the_nodes_are_the_steps_and_not_the_jobs(workspace):
    workspace.write_recipe(use_cpu=True)
    step = "srun --nodes=2 --nodelist=node02,node03 --output=plan-%n.json --error=errors grpo-launch recipe.yaml"
    workspace.run("salloc", "--nodes=3", *step.split(), "--dry-run", "--json").check()

    for rank in (0, 1):
        plan = json.loads((workspace.folder / f"plan-{rank}.json").read_text())
        assert (flag_of(plan, "--machine_rank"), flag_of(plan, "--main_process_ip")) == (str(rank), "node02")
