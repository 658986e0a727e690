"""The real launcher over mock ranks, which report the metrics that a test asks for."""

import signal

import pytest

from grpo_launch.run.status import read_status
from tests.learning.trainings import EMPTY, GOOD
from tests.mock_run import MockRun, wait_for

REPORTS = """
import os, pathlib, time
from grpo_launch.protocol.metrics import *
folder = pathlib.Path(os.environ["GRPO_LAUNCH_ATTEMPT"])
if rank == step == 0:
    append(folder, Begun(0, time.time(), args.max_steps))
if rank == 0:
    append(folder, Stepped(step + 1, time.time(), 256, {metrics}))
"""
DIVERGES = """
if step == 4:
    report_divergence(folder, Diverged(5, "lm_head.weight"))
    raise SystemExit(0)
"""


@pytest.fixture
def run(tmp_path):
    with MockRun(tmp_path) as run:
        yield run


def test_a_warning_reaches_the_record_as_the_run_goes_and_a_killed_launcher_is_lost(run):
    run.tell("in-each-step", REPORTS.format(metrics=EMPTY))
    run.start().reach_step(5)
    wait_for(lambda: run.record().findings)
    status = read_status(run.attempt())
    assert (status.state, status.time_left.basis) == ("running", "measured")
    assert [(each.code, each.severity) for each in status.record.findings] == [("rewards-never-differ", "warning")]
    assert run.output.count("warning[rewards-never-differ]") == 1

    run.launcher.kill()
    run.check(-signal.SIGKILL)
    assert read_status(run.attempt()).state == "lost"


def test_a_run_that_ends_for_another_reason_is_reminded_of_its_warning(run):
    run.tell("in-each-step", REPORTS.format(metrics=EMPTY))
    run.start().reach_step(5)
    wait_for(lambda: run.record().findings)
    run.launcher.terminate()
    run.check(128 + signal.SIGTERM)
    assert run.output.count("grpo-launch: warned (") == 1
    assert "grpo-launch: warned (rewards-never-differ): no signal" in run.output


def test_under_stop_a_run_that_learns_nothing_saves_and_ends_with_its_summary(run):
    run.tell("in-each-step", REPORTS.format(metrics=EMPTY))
    run.start("--launch.on_no_learning", "stop", recipe={"save_strategy": "steps", "save_steps": 10**6}).check(1)
    record = run.record()
    assert (record.ending, [each.code for each in record.findings]) == ("no-learning", ["rewards-never-differ"])
    assert run.output.endswith(f"--resume goes on from out/checkpoint-{record.training.step}\n")
    assert "grpo-launch: reward: from 0 to 0\n" in run.output


def test_ranks_that_end_on_nan_weights_have_not_finished(run):
    run.tell("in-each-step", REPORTS.format(metrics=GOOD) + DIVERGES)
    run.start().check(1)
    assert (run.record().ending, run.record().findings[0].code) == ("diverged", "diverged")
    assert run.output.endswith("--resume goes on from out/checkpoint-3\n")
