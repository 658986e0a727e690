"""What the launcher makes of a rehearsal's report. No torch is needed."""

import io
import os
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from grpo_launch.cli.arguments import parse_arguments
from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.errors import InputError
from grpo_launch.estimate.memory.counted import resting_usage
from grpo_launch.facts.text import Text
from grpo_launch.planner.basis import Basis
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.protocol import rehearsal as protocol
from grpo_launch.protocol.rehearsal import Input, Limit, Outcome, Phase, Place, Problem, ProblemKind, Report, Score
from grpo_launch.rehearsal.completions import read_completions
from grpo_launch.report.html import plan_page
from grpo_launch.report.json import plan_json
from grpo_launch.report.terminal import print_plan
from grpo_launch.run import outcome
from grpo_launch.stop_points.rehearsal import DEFAULT_TIMEOUT_SECONDS, Rehearse
from grpo_launch.units import GIB
from tests.builders import make_stack
from tests.planning import corrections, make_facts, plan_of, problems

CRASH = Problem(
    ProblemKind.EXCEPTION,
    "ZeroDivisionError: division by zero",
    True,
    Phase.REWARD,
    "brief",
    Place("train.py", 7, "return [1 / len(each) for each in completions]"),
    Input(3, "answer is None", {"answer": "None"}, "empty", ""),
    "Traceback",
)


@pytest.fixture
def after(tmp_path):
    def after(plan=None, *, stacks="", exit_status=0, **fields):
        report = Report(**{"outcome": Outcome.FINISHED, "steps_done": 2, **fields})
        (tmp_path / protocol.REPORT_NAME).write_bytes(TypeAdapter(Report).dump_json(report))
        (tmp_path / protocol.TIMED_OUT_NAME).write_text(stacks)
        os.utime(tmp_path / protocol.TIMED_OUT_NAME, (DEFAULT_TIMEOUT_SECONDS, DEFAULT_TIMEOUT_SECONDS))
        attempt = outcome.Report(tmp_path, exit_status, record=None, findings=(), check=None)
        return Rehearse().plan_after(plan or plan_of(), attempt)

    return after


def shown(plan):
    text = io.StringIO()
    print_plan(plan, None, text)
    return " ".join(text.getvalue().split())


def counted(plan, extra_bytes):
    """A count that is the formulas', but for the backward pass."""
    trainer = plan.budget.trainer
    peaks = {Phase.BACKWARD: sum(trainer.phases["backward"].values()) + extra_bytes}
    return {"peak_bytes": peaks, "resting_bytes": sum(resting_usage(trainer).values())}


def test_an_exception_is_shown_with_its_line_its_input_and_a_fix(after):
    text = shown(after(problems=[CRASH]))
    assert "error[reward-failed]: brief raised ZeroDivisionError: division by zero --> train.py:7 | return [1 /" in text
    assert "completion (empty): '' = note: row 3 (answer is None): answer=None = help: It got past this line" in text
    first = replace(CRASH, input=replace(CRASH.input, row_index=0))
    assert "help: Most likely a completion was empty" in shown(after(problems=[first]))


@pytest.mark.parametrize(
    ("kind", "is_fatal", "function", "code"),
    [
        (ProblemKind.TEXT_FOR_MESSAGES, True, "brief", "reward-needs-text"),
        (ProblemKind.WRONG_COUNT, True, "brief", "bad-rewards"),
        (ProblemKind.CONSTANT, False, "brief", "constant-reward"),
        (ProblemKind.TOOL_EXCEPTION, False, "look_up", "tool-failed"),
        (ProblemKind.NO_GRADIENT, True, None, "nothing-to-train"),
        (ProblemKind.EXCEPTION, True, None, "script-failed"),
    ],
)
def test_only_a_fatal_problem_refuses_and_the_user_can_overrule_it(after, kind, is_fatal, function, code):
    problem = replace(CRASH, kind=kind, is_fatal=is_fatal, function=function)
    assert problems(after(problems=[problem]))[code].blocks == is_fatal
    assert after(plan_of(ignore=[code]), problems=[problem]).verdict is not Verdict.REFUSED


def test_a_limit_refuses_nothing_and_what_it_cut_off_is_assumed(after):
    plan = after(outcome=Outcome.CUT_SHORT, steps_done=0, limits=[Limit(protocol.THE_REST, "it needs a GPU")])
    assert (plan.verdict, plan.basis) == (plan_of().verdict, Basis.ASSUMED)
    assert "not rehearsed: the rest of the run (it needs a GPU)" in shown(plan)


def test_a_script_that_gives_up_is_refused_unless_a_limit_may_be_why(after):
    early = {"outcome": Outcome.CUT_SHORT, "exit_status": 2}
    assert "script-failed" in problems(after(limits=[protocol.EARLY_EXIT], **early))
    assert not problems(after(limits=[Limit("a GPU", "there is none"), protocol.EARLY_EXIT], **early))


def test_only_a_call_that_took_most_of_the_time_limit_is_taken_to_hang(after):
    stacks = '  File "/usr/lib/python3.11/re.py", line 9 in match\n  File "train.py", line 4 in brief\n'
    stuck = {"outcome": Outcome.RUNNING, "function": "brief", "stacks": stacks}
    assert str(problems(after(**stuck, entered_at=10))["reward-hangs"].place) == "train.py:4"
    assert not problems(after(**stuck, entered_at=DEFAULT_TIMEOUT_SECONDS - 1))


def test_the_table_of_rewards_is_in_every_output(after):
    scores = [Score("<b>", "prose", (0.0, 0.5, None), 0, 0.002), Score("<b>", "empty", (), 3, 0.004)]
    plan = after(scores=scores)
    assert "completion <b> prose 0..0.5, None empty fails ms each 3.00" in shown(plan)
    assert ">&lt;b&gt;</td>" in plan_page(plan)
    assert plan_json(plan)["basis"] == "rehearsed"
    assert plan_json(plan)["rehearsal"]["rewards"][0]["values"] == [0.0, 0.5, None]


def test_the_rewards_seconds_go_into_the_time(after):
    plan = after(reward_seconds_per_completion=0.5)
    assert plan.time.phases["reward"] == 0.5 * plan.job.batch.sequences_per_rank


@pytest.mark.parametrize(("share", "is_shown"), [(0.01, False), (-0.04, False), (-0.06, True)])
def test_where_the_formulas_stand_a_count_that_differs_is_shown_beside_them(after, share, is_shown):
    before = plan_of()
    plan = after(before, **counted(before, int(share * sum(before.budget.trainer.phases["backward"].values()))))
    assert ("counted-memory" in [each.code for each in plan.findings]) == is_shown
    assert plan.budget == before.budget


@pytest.mark.parametrize("excess_gib", [1, 100])
def test_a_count_above_the_formulas_replaces_them(after, excess_gib):
    before = plan_of()
    plan = after(before, **counted(before, excess_gib * GIB))
    assert plan.facts.counted_memory.peak.excess_bytes == excess_gib * GIB
    assert (plan.verdict is before.verdict and not corrections(plan)) == (excess_gib == 1)


def test_with_unmeasured_images_the_count_replaces_the_formulas_and_the_batch_is_split(after):
    facts = make_facts()
    before = plan_of(replace(facts, text=replace(facts.text, has_images=True)), per_device_train_batch_size=8)
    assert (before.basis, corrections(before)) == (Basis.ASSUMED, {})

    plan = after(before, **counted(before, 100 * GIB))
    assert corrections(plan)["per_device_train_batch_size"] <= 4
    assert plan.basis is Basis.REHEARSED
    images_bytes = 100 * GIB * plan.job.batch.micro_sequences / 8
    assert images_bytes < plan.budget.trainer.peak_bytes < images_bytes + before.budget.trainer.peak_bytes


def test_a_prompt_that_only_the_rehearsal_could_measure_sizes_the_run(after):
    facts = make_facts()
    before = plan_of(replace(facts, text=Text(has_images=True)), vllm_max_model_length=2048)
    assert before.budget.lengths.prompt_tokens < 2048

    plan = after(before, prompt_tokens=3000)
    assert (plan.budget.lengths.prompt_tokens, plan.basis) == (3000, Basis.ASSUMED)
    assert "3,000" in problems(plan)["prompt-too-long"].message
    assert "max_prompt_tokens 3000" in problems(plan)["prompt-past-the-assumed"].help
    assert "prompt-past-the-assumed" not in problems(after(before, prompt_tokens=100))
    assert plan.job.settings.vllm_max_model_length >= 3000 + plan.job.settings.max_completion_length


def test_completions_are_json_lines(tmp_path):
    (file := tmp_path / "mine.jsonl").write_text('"a\\nb\u2028"\n\n{"completion": ""}\n')
    assert read_completions(str(file)) == ("a\nb\u2028", "")
    file.write_text('"fine"\nplain text\n')
    with pytest.raises(InputError) as raised:
        read_completions(str(file))
    assert raised.value.finding.place.line == 2


def test_the_flag_implies_a_dry_run_and_completions_need_it():
    assert parse_arguments(["--rehearse", "train.py"]).dry_run
    with pytest.raises(InputError, match="for a rehearsal"):
        parse_arguments(["--completions", "mine.jsonl", "train.py"])


def test_a_librarys_failure_counts_once_the_plan_has_warned_of_it(after):
    traceback = (
        "Traceback (most recent call last):\n"
        '  File "/site-packages/trl/trainer/grpo_trainer.py", line 1139, in _cast_lm_head_to_fp32\n'
        "AttributeError: 'Qwen2_5_VLModel' object has no attribute 'embed_tokens'\n"
    )
    ending = {"outcome": Outcome.CUT_SHORT, "limits": [Limit(protocol.THE_REST, "a library failed", None, traceback)]}
    job = Job(plan_of(cast_lm_head_to_fp32=True).written.recipe, make_stack(), Script("train.py", False))
    warned = make_plan(job, make_facts("qwen2.5-vl-3b"))
    assert not problems(warned)["known-crash"].blocks
    assert after(warned, **ending).verdict is Verdict.REFUSED
    assert after(**ending).verdict is not Verdict.REFUSED
