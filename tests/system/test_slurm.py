import json
import os
import subprocess
import sys
import time

import pytest

from grpo_launch.config.rendezvous import Rendezvous, rendezvous_of
from grpo_launch.config.slurm import Step, in_step
from grpo_launch.errors import InputError, LaunchError
from grpo_launch.system.slurm import current_step, expand_hostlist, seconds_left
from tests.planning import run_cli, write_project
from tests.reading import enter_project, invoke, read, trainer_line, write, write_accelerate

# The job's first node serves vLLM, and this is the second of the two that train.
VARIABLES = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NODELIST": "node[01-03]",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NODELIST": "node[02-03]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_NODEID": "1",
    "SLURMD_NODENAME": "node03",
}
STEP = Step(("node02", "node03"), node_rank=1, tasks=2, job_id=4242, step_id=1)
SCRIPT = "train.py --config r.yaml"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("gpu-a.lab", "gpu-a.lab"),
        ("node[01-03,07]", "node01 node02 node03 node07"),
        ("n[9-10],ip-10-0-1-[5,17],z", "n9 n10 ip-10-0-1-5 ip-10-0-1-17 z"),
        ("r[1-2]n[098-099]-ib", "r1n098-ib r1n099-ib r2n098-ib r2n099-ib"),
    ],
)
def test_a_hostlist_is_expanded(hostlist, names):
    assert expand_hostlist(hostlist) == tuple(names.split())


@pytest.mark.parametrize("hostlist", ["n[1-", "n[a-b]", "n[3-1]", "a b", "a,,b", "n[0-999999999]"])
def test_what_is_no_hostlist_gets_a_message(hostlist):
    with pytest.raises(InputError, match="SLURM_STEP_NODELIST"):
        expand_hostlist(hostlist)


def test_the_step_is_read_and_not_the_job():
    assert current_step(VARIABLES) == STEP


@pytest.mark.parametrize("other", [{"SLURM_STEP_NODELIST": ""}, {"SLURMD_NODENAME": "node09"}])
def test_a_batch_script_and_a_job_submitted_from_a_step_are_no_step(other):
    assert current_step(VARIABLES | other) is None


@pytest.mark.parametrize(("has_a_terminal", "step"), [(True, None), (False, STEP)])
def test_a_shell_is_no_step_but_a_step_that_inherits_its_pty_port_is_one(has_a_terminal, step):
    ours, theirs = os.openpty()
    opening = f"open({os.ttyname(theirs)!r})" if has_a_terminal else "None"
    argv = [sys.executable, "-c", f"terminal = {opening}; print(flush=True); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as task:
        task.stdout.readline()
        found = current_step(VARIABLES | {"SLURM_PTY_PORT": "4", "SLURM_TASK_PID": str(task.pid)})
        task.kill()
    os.close(ours)
    os.close(theirs)
    assert found == step


@pytest.mark.parametrize(("answer", "seconds"), [("1-02:03:04", 93784), ("2:03:04", 7384), ("3:04", 184), ("", 500)])
def test_the_time_left_is_squeues_and_else_the_variables(tmp_path, monkeypatch, answer, seconds):
    monkeypatch.setattr(time, "time", lambda: 1000)
    if answer:
        write("squeue", f"#!/bin/sh\necho {answer}")
        (tmp_path / "squeue").chmod(0o755)
    assert seconds_left(VARIABLES | {"PATH": str(tmp_path), "SLURM_JOB_END_TIME": "1500"}) == seconds


def test_accelerate_is_given_the_steps_nodes():
    line = trainer_line(invoke(in_step(read("r.yaml"), STEP)))
    assert "--num_processes 8 --num_machines 2" in line
    assert f"--machine_rank 1 --main_process_ip node02 --main_process_port {STEP.port}" in line


def test_torchrun_is_given_the_steps_nodes():
    job = in_step(read(f"-- torchrun --nproc_per_node 4 {SCRIPT}"), STEP)
    flags = f"--nnodes 2 --nproc_per_node 4 --node_rank 1 --rdzv_endpoint node02:{STEP.port}"
    assert f"torchrun {flags} train.py" in trainer_line(invoke(job))
    assert (job.ranks, rendezvous_of(job)) == (8, Rendezvous("node02", STEP.port))


def test_an_accelerate_file_for_one_machine_gives_each_node_its_ranks():
    write_accelerate(num_processes=4, num_machines=1, machine_rank=0, main_process_ip="stale")
    job = in_step(read("r.yaml --config_file a.yaml"), STEP)
    assert (job.ranks, job.launcher_config.machine_rank, rendezvous_of(job).host) == (8, 1, "node02")
    assert in_step(read("r.yaml --config_file a.yaml --num_processes 4"), STEP).ranks == 4


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("r.yaml --num_machines 2 --machine_rank 0 --main_process_ip head --rdzv_backend c10d", STEP),
        ("r.yaml --num_machines 2 --machine_rank 1 --main_process_ip head", Step(("a",), 0, 1)),
        ("r.yaml", Step(("a",), 0, 1)),
        ("r.yaml --num_machines 1", Step(("a", "b"), 0, 16)),
        (f"-- torchrun --standalone {SCRIPT}", STEP),
    ],
)
def test_what_the_user_said_stands(line, step):
    assert in_step(read(line), step) == read(line)


@pytest.mark.parametrize(
    ("line", "step", "code"),
    [
        ("r.yaml", Step(("a",), 0, 8), "slurm-task-per-gpu"),
        ("r.yaml --num_machines 2", Step(("a", "b"), 0, 16), "slurm-task-per-gpu"),
        ("r.yaml --num_machines 3", STEP, "slurm-nodes-differ"),
        ("r.yaml --num_machines 2 --main_process_ip a", Step(("a", "b", "c"), 0, 3), "slurm-nodes-differ"),
    ],
)
def test_a_step_that_cannot_run_the_job_is_refused(line, step, code):
    with pytest.raises(LaunchError) as caught:
        in_step(read(line), step)
    assert (caught.value.finding.code, caught.value.exit_status) == (code, 3)


@pytest.mark.parametrize(
    ("flags", "rendezvous"),
    [
        ("--master_addr head", Rendezvous("head", 29500)),
        ("--rdzv-backend=c10d --rdzv-endpoint=head --rdzv_conf join_timeout=9", Rendezvous("head", 29400, False, 9)),
        ("--rdzv_endpoint [::1]:7", Rendezvous("::1", 7)),
    ],
)
def test_torchruns_rendezvous_is_read(flags, rendezvous):
    assert rendezvous_of(read(f"-- torchrun --nnodes 2 {flags} {SCRIPT}")) == rendezvous


@pytest.mark.parametrize(("flags", "machines"), [("--use_cpu true", 2), ("--gpus 2xH100", None)])
def test_the_command_heeds_the_step_unless_it_plans_for_other_hardware(tmp_path, flags, machines):
    write_project(tmp_path)
    write("data/train.jsonl", '{"prompt": "Hello"}\n' * 64)
    env = {**os.environ, **VARIABLES, "HF_HUB_OFFLINE": "1"}
    done = run_cli(tmp_path, "recipe.yaml", "--dry-run", "--json", *flags.split(), env=env)
    assert json.loads(done.stdout)["recipe"]["launch"].get("num_machines") == machines
