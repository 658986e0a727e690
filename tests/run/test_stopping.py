"""Save and stop, through the command line. tests/real/test_stopping.py has it on the real stack."""

import contextlib
import os
import signal
import sys
import time

import psutil
import pytest

from grpo_launch.run.supervise import time_limit
from grpo_launch.system.checkpoint_files import last_complete
from tests.mock_run import SERVER_MODE, wait_for

SAVING = {"save_strategy": "steps"}
ANY_DISK = ("--ignore", "disk-too-small")
# The fourth step, which would not be saved, lasts until the test ends it.
LONG_STEP = """import time
if step == 3:
    stage.tell(f"rank-{rank}-in-the-step")
    while not stage.told("go-on"): time.sleep(0.02)"""


def in_a_long_step(run, recipe=SAVING):
    run.tell("in-each-step", LONG_STEP)
    run.start(*ANY_DISK, recipe=recipe)
    for rank in (0, 1):
        run.told(f"rank-{rank}-in-the-step")
    return run


def says(run, text):
    wait_for(lambda: text in run.output or run.launcher.poll() is not None)


def signal_every_process(run, number):
    for process in psutil.Process(run.launcher.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    run.launcher.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (lambda run, number: os.killpg(run.launcher.pid, number), signal.SIGUSR2),
        (signal_every_process, signal.SIGUSR1),
    ],
)
def test_the_step_is_finished_and_saved_while_the_server_lives(mock_run, send, number):
    run = in_a_long_step(mock_run(gpus=3), {**SAVING, **SERVER_MODE, "launch": {"num_processes": 2}})
    send(run, number)
    says(run, "finishing this step and saving a checkpoint")
    assert run.told("server")["pid"] in [process.pid for process in run.processes()]
    run.tell("go-on", True)

    record = run.check(128 + number).record()
    assert (record.ending, record.findings) == ("signalled", [])
    assert last_complete(run.folder / "out").step == 4
    assert run.output.endswith("--resume goes on from out/checkpoint-4\n")
    assert run.processes() == []


def test_one_rank_that_is_signalled_stops_them_all(mock_run):
    run = in_a_long_step(mock_run())
    run.signal("rank-1", signal.SIGUSR1)
    wait_for((run.attempt() / ".stop-request").exists)
    run.tell("go-on", True)
    assert run.check(128 + signal.SIGUSR1).output.endswith("out/checkpoint-4\n")


def test_a_run_that_saves_no_checkpoints_saves_none_now(mock_run):
    run = in_a_long_step(mock_run(), recipe={})
    run.launcher.terminate()
    says(run, "finishing this step, for")
    run.tell("go-on", True)
    assert run.check(128 + signal.SIGTERM).record().ranks[0].step == 4
    assert not (run.folder / "out/checkpoint-4").exists()


def test_a_run_in_its_last_step_finishes(mock_run):
    run = in_a_long_step(mock_run(), {**SAVING, "max_steps": 4})
    run.launcher.terminate()
    says(run, "finishing this step")
    run.tell("go-on", True)
    assert run.check(0).record().ending == "finished"


def test_a_step_that_outlasts_the_timeout_is_given_up(mock_run):
    run = in_a_long_step(mock_run(), {**SAVING, "launch": {"stop_timeout": 0.1}})
    run.launcher.terminate()
    assert [finding.code for finding in run.check(128 + signal.SIGTERM).record().findings] == ["stop-timeout"]
    assert run.output.endswith("out/checkpoint-3\n")
    assert run.processes() == []


@pytest.mark.parametrize(("second", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 143), (signal.SIGKILL, -9)])
def test_a_second_signal_does_not_wait_for_the_step(mock_run, second, status):
    run = in_a_long_step(mock_run())
    run.launcher.terminate()
    says(run, "finishing this step")
    time.sleep(1.1 if second == signal.SIGTERM else 0)  # one that comes sooner is a wrapper's copy of the first
    run.launcher.send_signal(second)
    run.check(status)
    wait_for(lambda: not run.processes())


def test_a_run_that_has_not_begun_to_train_is_not_waited_for(mock_run):
    run = mock_run()
    (run.folder / "train.py").write_text("import stage, time, trl; stage.tell('loads'); time.sleep(3600)")
    run.start(recipe={"launch": {"script": "train.py", "num_processes": 1}}).told("loads")
    run.launcher.terminate()
    assert run.check(128 + signal.SIGTERM).output.endswith("no checkpoint was saved\n")


def test_the_script_can_still_end_its_own_processes(mock_run):
    run = mock_run(gpus=1)
    sandbox = "multiprocessing.get_context('fork').Process(target=any, args=(itertools.repeat(0),))"
    run.tell("in-each-step", f"import itertools, multiprocessing; p = {sandbox}; p.start(); p.terminate(); p.join()")
    run.start(recipe={"max_steps": 3}).check(0)


@pytest.mark.parametrize("send", [lambda run, number: run.launcher.send_signal(number), signal_every_process])
def test_a_shell_script_around_the_ranks_does_not_go_on(mock_run, send):
    run = mock_run(gpus=1)
    run.tell("in-each-step", LONG_STEP)
    run.env["CUDA_VISIBLE_DEVICES"] = "0"
    (run.folder / "run.sh").write_text(f"{sys.executable} -m trl.scripts.grpo --config recipe.yaml && touch published")
    run.start(recipe=SAVING, command=("bash", "run.sh")).told("rank-0-in-the-step")
    send(run, signal.SIGTERM)
    says(run, "finishing this step")
    run.tell("go-on", True)
    assert run.check(128 + signal.SIGTERM).output.endswith("out/checkpoint-4\n")
    assert not (run.folder / "published").exists()


def test_a_slurm_job_saves_before_its_time_limit(mock_run):
    run = mock_run()
    squeue = run.folder / "bin/squeue"
    squeue.parent.mkdir()
    squeue.write_text(f"#!/bin/sh\ntest -e {run.stage}/saved-3 && echo 0:01 || echo 0:02")
    squeue.chmod(0o755)
    run.env |= {"SLURM_JOB_ID": "7", "PATH": f"{squeue.parent}:{run.env['PATH']}"}
    record = run.start(*ANY_DISK, recipe=SAVING).check(1).record()
    assert record.ending == "time-limit"
    assert run.output.endswith(f"out/checkpoint-{record.ranks[0].step}\n")


@pytest.mark.parametrize(("limit", "extension", "stops_at"), [(7200, 0, 6600), (600, 0, 450), (7200, 1000, 7600)])
def test_the_save_begins_a_stop_timeout_before_the_limit(monkeypatch, limit, extension, stops_at):
    now = 0
    monkeypatch.setattr(time_limit, "monotonic", lambda: now)
    monkeypatch.setattr(time_limit, "seconds_left", lambda _: limit - now + (extension if now else 0))
    watched = time_limit.TimeLimit(stop_timeout_seconds=600)
    while not watched.is_near() and now < 10**4:
        now += 10
    assert now == stops_at
