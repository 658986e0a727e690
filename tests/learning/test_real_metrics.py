"""What real trainers report, on the newest TRL and on 0.24."""

import sys
from pathlib import Path

import pytest

from grpo_launch.explain import explain_log
from grpo_launch.run.learning import LearningWatch


@pytest.fixture(scope="module", params=["newest", pytest.param("2025", marks=pytest.mark.slow)])
def folder(request, make_workspace):
    workspace = make_workspace(overlay=request.getfixturevalue("stack_2025") if request.param == "2025" else None)
    run = workspace.run(sys.executable, Path(__file__).with_name("scenarios.py")).check()
    assert "grpo-launch: warning" not in run.output
    return workspace.folder


def watched(folder):
    watch = LearningWatch(folder)
    return watch, watch.new_findings()


@pytest.mark.parametrize(
    ("scenario", "code", "named"),
    [
        ("constant", "rewards-never-differ", "the reward constant"),
        ("by-prompt", "rewards-never-differ", "the reward by_prompt"),
        ("nan-reward", "reward-not-finite", "the reward broken"),
        ("masked", "all-completions-masked", "mask_truncated_completions"),
        ("no-gradient", "no-update", "the gradient was 0"),
        ("no-rate", "no-update", "the learning rate was 0"),
    ],
)
def test_a_run_that_learns_nothing_is_named_and_so_is_its_log(folder, scenario, code, named):
    watch, findings = watched(folder / scenario)
    for [finding] in (findings, explain_log(folder / scenario / "log")):
        assert finding.code == code
        assert named in finding.message
        assert scenario == "masked" or "max_completion_length" not in repr((finding.help, finding.notes))
    assert watch.divergence() is None


def test_the_rounding_of_a_groups_mean_is_no_signal(folder):
    watch, [finding] = watched(folder / "rounded")
    assert (finding.code, watch.training.signal_steps) == ("rewards-never-differ", 0)


@pytest.mark.parametrize(("scenario", "signal_steps"), [("healthy", 4), ("sparse", 1), ("seldom-logged", 4)])
def test_a_healthy_run_draws_no_warning(folder, scenario, signal_steps):
    watch, findings = watched(folder / scenario)
    assert findings == explain_log(folder / scenario / "log") == []
    assert (watch.training.signal_steps, watch.divergence()) == (signal_steps, None)


def test_each_step_has_its_own_metrics_however_seldom_they_are_logged(folder):
    curves = watched(folder / "seldom-logged")[0].training.curves
    assert curves["rewards/by_prompt"] == [(step, pytest.approx((step - 1) / 3, abs=1e-4)) for step in (1, 3, 5, 7)]
    assert [step for step, _ in curves["grad_norm"]] == list(range(1, 9))
    assert {"reward", "alike_share", "cut_off_share", "completion_tokens", "entropy", "learning_rate"} <= set(curves)


def test_weights_that_become_nan_end_the_run_and_leave_the_last_good_checkpoint(folder):
    assert [path.name for path in folder.glob("nan-weights/checkpoint-*")] == ["checkpoint-2"]
    assert "step 3 left NaN" in watched(folder / "nan-weights")[0].divergence().message
    assert [finding.code for finding in explain_log(folder / "nan-weights/log")] == ["no-failure-shown"]
