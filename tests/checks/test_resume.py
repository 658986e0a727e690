from dataclasses import replace
from pathlib import Path

import pytest

from grpo_launch.checks.registry import CheckContext
from grpo_launch.checks.resume import checkpoint_is_usable, run_matches_its_checkpoint
from grpo_launch.config.sharding import Strategy
from grpo_launch.facts import Facts
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.findings import Skipped
from tests.builders import codes_of, make_job, make_machine
from tests.planning import stack_of

PATH = Path("out/checkpoint-5")
ZERO2 = Checkpoint(PATH, 5, strategies=(Strategy.ZERO2, Strategy.ZERO1), ranks=4)
HALF_WRITTEN = Checkpoint(Path("out/checkpoint-6"), defect="optimizer.pt is cut short")


def outcomes(checkpoint, job=None, *, is_here=True, **launch):
    job = job or make_job(launch={"strategy": "zero2", "num_processes": 4, **launch})
    context = CheckContext(job, Facts(make_machine(4, is_here=is_here), checkpoint=checkpoint))
    return [*checkpoint_is_usable(context), *run_matches_its_checkpoint(context)]


@pytest.mark.parametrize(("checkpoint", "strategy"), [(None, "ddp"), (ZERO2, "zero2"), (ZERO2, "zero1")])
def test_a_run_that_can_load_its_checkpoint_gets_no_finding(checkpoint, strategy):
    assert outcomes(checkpoint, strategy=strategy) == []


def test_strategy_and_ranks_are_corrected_to_the_checkpoints():
    job = make_job(launch={"strategy": "zero3", "num_processes": 2})
    findings = outcomes(ZERO2, job)
    assert codes_of(findings) == ["checkpoint-strategy-differs", "checkpoint-ranks-differ"]
    assert outcomes(ZERO2, job.changed(*(finding.correction for finding in findings))) == []


def test_one_machines_part_of_a_checkpoint_does_not_tell_the_ranks():
    assert [type(outcome) for outcome in outcomes(ZERO2, num_processes=8, num_machines=2)] == [Skipped]


@pytest.mark.parametrize(("deepspeed", "codes"), [("0.19.6", []), ("0.20.3", ["unusable-checkpoint"])])
def test_newer_deepspeed_cannot_resume_from_one_machines_shards(deepspeed, codes):
    job = make_job(stack_of(deepspeed=deepspeed), launch={"strategy": "zero2", "num_processes": 4, "num_machines": 2})
    assert codes_of(outcomes(replace(ZERO2, zero_shards=2), job)) == codes


def test_a_named_checkpoint_must_be_whole_but_need_not_be_on_the_planning_machine():
    assert codes_of(outcomes(HALF_WRITTEN)) == ["unusable-checkpoint"]
    assert [type(outcome) for outcome in outcomes(HALF_WRITTEN, is_here=False)] == [Skipped]


def test_what_is_lost_by_resuming_is_said():
    weights_only = Checkpoint(PATH, 5, passed_over=(HALF_WRITTEN,))
    assert codes_of(outcomes(weights_only)) == ["checkpoint-passed-over", "checkpoint-without-optimizer"]
