import math
import random

import pytest

from grpo_launch.learning.history import MOST_POINTS, History
from grpo_launch.learning.step import Step
from grpo_launch.learning.summary import summary
from grpo_launch.protocol.metrics import METRICS_NAME
from tests.learning.trainings import EMPTY, GOOD, logged, watched

MASKED, REUSED = logged(cut_off=1.0, grad_norm=0.0), {"grad_norm": 0.0}
MASKS = {"mask_truncated_completions": True}


@pytest.mark.parametrize(
    ("step", "options", "code", "steps", "said"),
    [
        (EMPTY, {}, "rewards-never-differ", 64, "the reward accuracy"),
        (EMPTY, {"prompts": 64}, "rewards-never-differ", 8, "the reward accuracy"),
        (EMPTY, {"prompts": 1024}, "rewards-never-differ", 3, "the reward accuracy"),
        (EMPTY, {"reward_weights": [0.0]}, "rewards-never-differ", 10, "reward_weights"),
        (logged(0.7, 6e-8, frac_reward_zero_std=0.0), {}, "rewards-never-differ", 64, "alike"),
        ({"reward": 1.0, "reward_std": 0.0, "rewards/old": 1.0}, {}, "rewards-never-differ", 64, "the reward old"),
        (logged(math.nan, math.nan), {}, "reward-not-finite", 10, "the reward accuracy"),
        (logged(math.inf, math.nan), {}, "reward-not-finite", 10, "the reward accuracy"),
        (MASKED, {**MASKS, "max_completion_length": 64}, "all-completions-masked", 10, "max_completion_length (64)"),
        (logged(grad_norm=0.0), {}, "no-update", 10, "the gradient was 0"),
        (logged(grad_norm=0.0), {"scale_rewards": "batch"}, "no-update", 64, "the gradient was 0"),
        (logged(learning_rate=0.0), {}, "no-update", 10, "the learning rate"),
        (logged(grad_norm=math.inf), {}, "diverged", 10, "grad_norm"),
        (logged(grad_norm=math.nan, learning_rate=0.0), {"fp16": True}, "diverged", 40, "grad_norm"),
    ],
)
def test_a_run_without_a_signal_is_named_once_and_early(tmp_path, step, options, code, steps, said):
    watch, [finding] = watched(tmp_path, [step] * 70, **options)
    assert finding.code == watch.reason_to_stop.code == code
    assert f"the last {steps} steps" in finding.message
    assert said in finding.message


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([EMPTY] * 55 + [GOOD] * 5, {"prompts": 8, "max_steps": 60}),
        ([GOOD] * 5 + [EMPTY] * 200, {"max_steps": 205}),
        ([EMPTY, REUSED, REUSED, REUSED] * 20, {}),
        ([EMPTY] * 70, {"first": 100, "max_steps": 170}),
        ([logged(cut_off=1.0, loss=0.0)] * 70, {"max_steps": 70}),
        ([MASKED] * 9 + [GOOD] + [MASKED] * 30, MASKS),
        ([logged(grad_norm=math.inf, learning_rate=0.0)] * 16 + [GOOD], {"fp16": True}),
        ([logged(learning_rate=0.0)], {"max_steps": 1}),
        ([logged(**{"rewards/code/mean": math.nan})] * 50 + [logged(**{"rewards/code/mean": 1.0})], {}),
    ],
)
def test_what_healthy_runs_show_draws_no_warning(tmp_path, steps, options):
    watch, findings = watched(tmp_path, steps, **options)
    assert (findings, watch.reason_to_stop) == ([], None)


def test_sparse_rewards_seldom_draw_a_warning(tmp_path):
    draws = random.Random(0)
    for _ in range(20):
        (tmp_path / METRICS_NAME).unlink(missing_ok=True)
        assert watched(tmp_path, [GOOD if draws.random() < 5 / 60 else EMPTY for _ in range(150)])[1] == []


def test_a_signal_that_has_dried_up_is_named_later(tmp_path):
    [finding] = watched(tmp_path, [GOOD] + [EMPTY] * 70, prompts=32)[1]
    assert "the last 64 steps" in finding.message


def test_a_short_run_without_any_signal_is_named_at_its_end_and_not_stopped(tmp_path):
    watch, [finding] = watched(tmp_path, [logged(0.0, 0.0, cut_off=1.0)] * 4, max_steps=4)
    assert (finding.code, watch.reason_to_stop) == ("rewards-never-differ", None)
    assert finding.notes[0] == "the mean of accuracy was 0 in each of them"
    assert "cut off" in finding.notes[1]


def test_one_idle_reward_of_several_is_named_and_stops_nothing(tmp_path):
    watch, [finding] = watched(tmp_path, [logged(**{"rewards/org/judge/mean": math.nan})] * 70)
    assert "the reward org/judge " in finding.message
    assert watch.reason_to_stop is None


def test_a_line_is_read_once_it_is_whole_and_a_spoilt_one_is_passed_over(tmp_path):
    watch, _ = watched(tmp_path, [GOOD])
    with (tmp_path / METRICS_NAME).open("ab", buffering=0) as file:
        for part, step in [(b'{"st\x00\n7\n{"step": 2, "time": 9, ', 1), (b'"prompts": 0, "metrics": {}}\n', 2)]:
            file.write(part)
            watch.new_findings()
            assert watch.training.step == step


def test_a_long_run_is_kept_in_a_bounded_space_and_summed_up():
    history = History(0, 10_000, 0.0)
    for number in range(1, 5001):
        history.add(Step.of(number, logged(number / 5000, 0.3 * (number % 2), cut_off=0.25)), 30.0 * number)
    training = history.training()
    assert all(MOST_POINTS / 2 <= len(points) <= MOST_POINTS for points in training.curves.values())
    assert (training.first_reward, training.last_reward) == pytest.approx((0.05, 0.95), abs=0.005)
    rows = dict(summary(training, {"generate": 450.0, "optimizer_step": 149.0, "save": 1.0}))
    assert rows.pop("reward") == f"from {training.first_reward:.4g} to {training.last_reward:.4g}"
    assert rows == {
        "steps": "5,000 of 10,000, 30 s each",
        "signal": "in 2,500 of 5,000 steps that generated",
        "cut off": "25% of completions",
        "time": "10 min: generate 75%, optimizer step 25%",
    }


def test_a_steps_time_leaves_out_the_warm_up_and_spans_whole_generations():
    history, now = History(0, 100, 0.0), 0.0
    for number, seconds in enumerate([300, 2, 2, 20, 2, 2, 20, 2], 1):
        history.add(Step.of(number, GOOD if seconds > 2 else REUSED), now := now + seconds)
    assert history.training().seconds_per_step == 8
