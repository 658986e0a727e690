"""Plans that rest on a trial. The trials here go through the launcher's own code, from made-up readings."""

from dataclasses import replace
from datetime import datetime, timezone

import pytest

from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.findings import Change
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.planning import make_plan
from grpo_launch.protocol.trial import RankTrial
from grpo_launch.report.json import plan_json
from grpo_launch.run.outcome import Report
from grpo_launch.run.record import Ending, GpuRecord, Record
from grpo_launch.stop_points.trial import TrialRun
from grpo_launch.system.trials import read_trials
from grpo_launch.units import GIB
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

KEYS = {"use_vllm": False, "max_completion_length": 2048}


@pytest.fixture
def try_out(tmp_path, monkeypatch):
    """Keeps a trial of the plan. A peak of None ran out of memory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "trainer.log").touch()
    stop_point = TrialRun()

    def try_out(plan, peak_bytes, completion_tokens=2048):
        gpus = [
            GpuRecord(**vars(each.gpu), role=each.role, planned_peak_bytes=0, measured_peak_bytes=peak_bytes)
            for each in plan.budget.gpus
        ]
        ending, findings = (Ending.FINISHED, ()) if peak_bytes else (Ending.FAILED, (OUT_OF_MEMORY.found("full"),))
        record = Record(ending=ending, started_at=datetime.now(timezone.utc), host="", versions={}, gpus=gpus)
        RankTrial([12.0], {"generate": 9.0}, 100, completion_tokens, []).write(tmp_path, 0)
        report = Report(tmp_path, int(not peak_bytes), record, findings, None)
        stop_point.after_attempt(plan, report, None)
        return stop_point.plan_after(plan, report)

    return try_out


def later(plan, facts=None, fix="safe", **keys):
    job, facts = plan.written.changed(Change("", keys)), facts or plan.facts
    return make_plan(job, replace(facts, trials=read_trials(job, facts.machine), overrun=None), fix=fix)


def short_by(fraction):
    """A refusal, on a GPU that lacks this share of the planned peak."""
    peak_bytes = plan_of(**KEYS).budget.gpus[0].peak_bytes
    return plan_of(make_facts(free_gib={0: peak_bytes * (1 - fraction) / GIB}), fix="none", **KEYS)


@pytest.mark.parametrize(("fraction", "is_close"), [(0.05, True), (0.4, False)])
def test_only_a_refusal_within_the_known_error_offers_a_trial(fraction, is_close):
    assert ("too close to call: `--trial`" in problems(short_by(fraction))["out-of-memory"].help) == is_close


def test_a_refused_job_that_ran_in_a_trial_is_left_alone(try_out):
    refused = short_by(0.05)
    assert TrialRun().starts(refused)
    peak_bytes = refused.budget.gpus[0].gpu.free_bytes - GIB // 4
    assert try_out(refused, peak_bytes).verdict == "ready"
    plan = later(refused, output_dir="other", learning_rate=3e-6)
    assert (plan.verdict, plan.basis, plan.time.seconds_per_step.expected) == ("ready", "measured", 12)
    assert plan.budget.gpus[0].peak_bytes == pytest.approx(peak_bytes, abs=100)
    assert plan_json(plan)["trial"]["peak_bytes"]["trainer"]["planned"] == refused.budget.gpus[0].peak_bytes


def test_a_trial_speaks_only_for_its_job_hardware_and_releases(try_out):
    plan = plan_of(**KEYS)
    try_out(plan, 9 * GIB)
    assert later(plan).basis == "measured"
    others = [
        later(plan, max_completion_length=2049),
        later(plan, **{"launch.strategy": "zero2"}),
        later(plan, make_facts(prompt_tokens=101)),
        later(plan, make_facts(gpus="1xH200")),
        later(plan_of(stack=stack_of(trl="1.0.0"), **KEYS)),
    ]
    assert [other.trial for other in others] == [None] * 5


def test_a_measured_peak_above_the_plan_refuses_on_a_fuller_gpu(try_out):
    plan = plan_of(**KEYS)
    peak_gib = plan.budget.gpus[0].peak_bytes // GIB + 10
    try_out(plan, peak_gib * GIB)
    refused = later(plan, make_facts(free_gib={0: peak_gib - 1}), fix="none")
    assert (refused.verdict, refused.basis) == ("refused", "measured")
    assert "estimate" not in plan_json(refused)["findings"][0]["help"]


def test_after_running_out_later_plans_take_the_correction_that_ran(try_out):
    first = plan_of(**KEYS)
    assert try_out(first, None).verdict == "refused"
    assert later(first, fix="none").verdict == "refused"
    overruled = make_plan(first.written, later(first).facts, ignore=["out-of-memory", "ran-out-of-memory"])
    assert overruled.basis == "assumed"
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": first.job.batch.completions_per_step}
    assert corrections(later(first)) != split
    retried = make_plan(first.written, first.facts, options=PlanOptions(changes=(Change("", split),)))
    for plan in try_out(retried, 5 * GIB), later(first):
        assert (corrections(plan), plan.basis) == (split, "measured")
        assert "measured_excess" not in plan.budget.gpus[0].phases["save"]


def test_running_out_on_a_busy_gpu_says_nothing_about_an_idle_one(try_out):
    try_out(plan_of(make_facts(free_gib={0: 60}), **KEYS), None)
    plan = later(plan_of(**KEYS))
    assert (plan.verdict, plan.basis) == ("ready", "estimated")


def test_a_trial_whose_completions_ended_early_lifts_no_refusal(try_out):
    refused = short_by(0.05)
    assert try_out(refused, 5 * GIB, completion_tokens=30).verdict == "refused"
    plan = try_out(plan_of(**KEYS), 5 * GIB, completion_tokens=30)
    assert (plan.basis, plan.time.is_measured) == ("assumed", False)


def test_a_damaged_trial_is_passed_over(try_out, tmp_path):
    plan = plan_of(**KEYS)
    try_out(plan, 9 * GIB)
    next(tmp_path.glob("cache/**/*.json")).write_text("{")
    assert later(plan).basis == "estimated"
