"""A run's steps, seconds and cost."""

import io
import json
import random
from dataclasses import replace
from statistics import mean

import pytest

from grpo_launch.errors import InputError
from grpo_launch.estimate.time.constants import LENGTH_SIGMA
from grpo_launch.estimate.time.lengths import completion_lengths
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.facts.text import Data, Split, Text
from grpo_launch.facts.timings import TimedSteps, Timings
from grpo_launch.report.html import plan_page
from grpo_launch.report.json import plan_json
from grpo_launch.report.terminal import print_plan
from grpo_launch.system.machine import read_machine_file
from tests.planning import make_facts, plan_of, stack_of


def with_rows(facts, rows, prompts_by_tokens=None):
    train = Split("train", rows, ("prompt",), prompts_by_tokens=prompts_by_tokens or {100: rows})
    return replace(facts, text=Text.of(None, Data("data", "dataset_name", ("train",), train), None))


def phases(model="qwen3-8b", gpus="8xH100", stack=None, launch=None, **keys):
    launch = {"strategy": "zero3", **(launch or {})}
    plan = plan_of(make_facts(model, gpus), stack, fix="none", launch=launch, **keys)
    return plan.time.phases


def shown(plan):
    file = io.StringIO()
    print_plan(plan, None, file)
    return " ".join(file.getvalue().split())


@pytest.mark.parametrize(
    ("trl", "keys", "steps"),
    [
        ("1.20.0", {"num_train_epochs": 1}, 31),  # 32 prompts a step; the last 8 are dropped
        ("1.20.0", {"num_train_epochs": 0.5}, 16),
        ("1.20.0", {"num_train_epochs": 1, "num_iterations": 2}, 62),
        ("1.20.0", {"num_train_epochs": 1, "steps_per_generation": 32}, 28),  # 7 generations of 4 steps
        ("1.20.0", {"num_train_epochs": 1, "max_steps": 500}, 500),
        ("1.20.0", {}, 93),
        ("0.14.0", {"num_train_epochs": 1, "use_vllm": False}, 4),  # 256 prompts a step
    ],
)
def test_steps_follow_the_sampler(trl, keys, steps):
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, "num_generations": 8}
    plan = plan_of(with_rows(make_facts(gpus="8xH100"), 1000), stack_of(trl=trl), fix="none", **batch, **keys)
    assert plan.time.steps == steps


def test_the_steps_of_a_published_run():
    """huggingface/open-r1#251 shows 468."""
    plan = plan_of(
        with_rows(make_facts(gpus="8xH100"), 7500),
        stack_of(trl="0.15.0", transformers="4.49.0"),
        fix="none",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        num_generations=7,
        num_train_epochs=1,
    )
    assert plan.time.steps == 468


def test_steps_are_unknown_without_the_data_and_fewer_after_a_checkpoint(tmp_path):
    assert plan_of().time.steps is None
    assert plan_of().time.hours is None
    assert plan_of(make_facts(checkpoint=Checkpoint(tmp_path, step=30)), max_steps=100).time.steps == 70


@pytest.mark.parametrize(("median", "limit", "count"), [(200, 100_000, 8), (300, 512, 8), (600, 16384, 256)])
def test_the_longest_completion_is_that_of_drawn_batches(median, limit, count):
    draw = random.Random(0).lognormvariate
    batches = [[min(limit, median * draw(0, LENGTH_SIGMA)) for _ in range(count)] for _ in range(60_000 // count)]
    lengths = completion_lengths(mean(map(mean, batches)), limit)
    assert lengths.longest_of(count) == pytest.approx(mean(map(max, batches)), rel=0.05)


@pytest.mark.parametrize("tokens", [1, 300, 512])
def test_the_lengths_have_the_stated_mean(tokens):
    assert completion_lengths(tokens, 512).mean == pytest.approx(tokens, rel=0.01)


def test_without_vllm_a_token_takes_as_long_for_a_larger_model():
    """Qwen's benchmark has 0.9 ms a layer on an A100, whatever the width."""
    keys = {"use_vllm": False, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    launch = {"strategy": "ddp", "mean_completion_tokens": 512}
    for model, layers in ("qwen3-0.6b", 28), ("qwen3-8b", 36):
        seconds = phases(model, "1xA100-80GB", launch=launch, max_completion_length=512, **keys)["generate"]
        assert seconds / 512 / layers == pytest.approx(0.9e-3, rel=0.05)


def test_training_reaches_a_usual_part_of_the_gpus_peak():
    plan = plan_of(make_facts("qwen3-8b", "8xH100"), launch={"strategy": "zero3", "mean_completion_tokens": 10**6})
    tokens = plan.job.batch.completions_per_step / 8 * plan.budget.lengths.request_tokens
    assert 0.15 < 6 * plan.facts.model.parameters * tokens / plan.time.phases["backward"] / 989e12 < 0.45


@pytest.mark.parametrize(
    ("phase", "slower"),
    [
        ("generate", {"vllm_gpu_memory_utilization": 0.23}),
        ("generate", {"vllm_enable_sleep_mode": True}),
        ("generate", {"use_vllm": False}),
        ("generate", {"launch": {"mean_completion_tokens": 4000}}),
        ("generate", {"gpus": "8xA100-80GB"}),
        ("score", {"beta": 0.04}),
        ("backward", {"gpus": "8xH100-PCIe"}),
        ("backward", {"launch": {"offload": "all"}}),
        ("backward", {"launch": {"num_machines": 2}}),
        ("optimizer_step", {"launch": {"offload": "optimizer"}}),
    ],
)
def test_what_slows_a_phase(phase, slower):
    base = {"max_completion_length": 4096, "vllm_max_model_length": 4608, "vllm_gpu_memory_utilization": 0.5}
    assert phases(**base | slower)[phase] > phases(**base).get(phase, 0)


def test_a_generation_that_serves_two_steps_is_shared_between_them():
    assert phases(num_iterations=2)["generate"] == pytest.approx(phases()["generate"] / 2)


def test_the_time_is_in_every_form_of_the_plan():
    launch = {"gpu_hour_price": 2.5, "mean_completion_tokens": 200}
    plan = plan_of(make_facts(gpus="4xH100"), max_steps=360, vllm_mode="server", launch=launch)
    time = json.loads(json.dumps(plan_json(plan)))["time"]
    seconds = time["seconds_per_step"]
    assert seconds["low"] < seconds["expected"] == pytest.approx(sum(time["phases"].values()))
    assert seconds["expected"] < seconds["high"] < 4 * seconds["low"]
    assert time["cost"]["expected"] == pytest.approx(seconds["expected"] / 10 * 4 * 2.5)
    for text in shown(plan), plan_page(plan):
        assert "mean completion 200 tokens, rewards not counted" in text
        assert "360 steps in" in text


def test_an_assumed_length_is_named_and_widens_the_range():
    assumed = plan_of(max_completion_length=512)
    stated = plan_of(max_completion_length=512, launch={"mean_completion_tokens": 256}).time.seconds_per_step
    assert "mean completion 256 tokens (assumed)" in shown(assumed)
    assert assumed.time.seconds_per_step.expected == stated.expected
    assert assumed.time.seconds_per_step.high > stated.high


def test_a_gpu_outside_the_catalogue_gets_no_figure():
    plan = plan_of(make_facts(gpus="1xZ9000:80"), max_steps=10)
    assert (plan.time.steps, plan.time.seconds_per_step, plan.time.cost) == (10, None, None)
    assert "10 steps; not estimated, as the speed of Z9000 is not known" in shown(plan)


def test_a_machine_file_may_state_a_speed(tmp_path):
    speed = {"half_tflops": 400, "float32_tflops": 50, "memory_gb_per_second": 2000, "pcie_gb_per_second": 32}
    path = tmp_path / "machine.json"
    path.write_text(json.dumps({"gpus": [{"name": "Z9000", "total_bytes": 80 * 2**30, "speed": speed}]}))
    assert plan_of(replace(make_facts(), machine=read_machine_file(path))).time.seconds_per_step
    path.write_text(json.dumps({"gpus": [{"name": "H100", "speed": {**speed, "half_tflops": 0}}]}))
    with pytest.raises(InputError, match=r"speed\.half_tflops"):
        read_machine_file(path)


def test_timed_rewards_are_added():
    untimed = plan_of()
    timed = plan_of(make_facts(timings=Timings(reward_seconds_per_completion=0.5)))
    added = 0.5 * untimed.job.batch.completions_per_step
    assert timed.time.phases["reward"] == added
    assert timed.time.seconds_per_step.expected == pytest.approx(untimed.time.seconds_per_step.expected + added)
    assert "rewards not counted" not in shown(timed)


def test_timed_steps_replace_the_estimate_on_any_gpu():
    timings = Timings(TimedSteps((10, 14), {"generate": 9}, mean_completion_tokens=512))
    plan = plan_of(make_facts(gpus="1xZ9000:80", timings=timings), max_steps=300)
    assert plan.time.hours.expected == 1
    assert "12 s (10 s to 14 s), generate 75%; measured, mean completion 512 tokens" in shown(plan)
