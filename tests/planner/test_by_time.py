"""Choosing, advising and comparing by time."""

from itertools import product

import pytest

from grpo_launch.planner.fit import fit
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.planner.search import WORTHWHILE_FACTOR
from grpo_launch.report import wording
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

SHARE = "vllm_gpu_memory_utilization"
LONG = {
    "max_completion_length": 16384,
    "vllm_max_model_length": 16640,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 32,
    "launch": {"strategy": "zero3"},
}
SERVED = {"vllm_mode": "server", "max_completion_length": 4096, "vllm_max_model_length": None}


def seconds(plan):
    return plan.time.seconds_per_step.expected


def finding(plan, code):
    return next((each for each in plan.findings if each.code == code), None)


def test_no_engine_that_fits_is_much_faster_than_the_one_chosen():
    facts = make_facts("qwen3-8b", "8xH100")
    chosen = plan_of(facts, **LONG, **{SHARE: None})
    assert (chosen.verdict, chosen.job.sharding.strategy) == (Verdict.CORRECTED, "zero3")
    assert "kv-cache-crawls" not in problems(chosen)
    others = [
        plan_of(facts, fix="none", **LONG, **{SHARE: share}, vllm_tensor_parallel_size=size, vllm_enable_sleep_mode=on)
        for share, size, on in product((0.3, 0.55, 0.7), (1, 4), (False, True))
    ]
    fitting = [seconds(plan) for plan in others if plan.budget.works]
    assert min(fitting) * WORTHWHILE_FACTOR > seconds(chosen) < max(fitting) / 1.5


def test_an_unset_share_is_chosen_without_touching_what_is_written():
    keys = {**LONG, "use_peft": True, SHARE: None, "vllm_tensor_parallel_size": 1, "vllm_enable_sleep_mode": False}
    facts = make_facts("qwen3-8b", "8xH100")
    default, chosen = plan_of(facts, fix="none", **keys), plan_of(facts, **keys)
    assert default.verdict is Verdict.READY
    assert list(corrections(chosen)) == [SHARE]
    assert seconds(chosen) < seconds(default) / 2


def test_a_written_share_that_crawls_is_kept_and_told_what_is_faster():
    plan = plan_of(make_facts("qwen3-8b", "8xH100"), **LONG, use_peft=True, **{SHARE: 0.3})
    assert plan.verdict is Verdict.READY
    assert "% less time with" in problems(plan)["kv-cache-crawls"].help


def test_a_slow_strategy_is_kept_while_the_share_is_corrected():
    plan = plan_of(make_facts("qwen3-1.7b", "4xRTX4090"), use_peft=True, launch={"strategy": "zero3"}, **{SHARE: 0.9})
    assert list(corrections(plan)) == [SHARE]
    assert "launch.strategy" in finding(plan, "faster-setting").keys


def test_the_saving_that_is_named_is_that_of_the_changed_plan():
    slow = plan_of(use_peft=True, per_device_train_batch_size=1, gradient_accumulation_steps=64)
    fast = plan_of(use_peft=True, per_device_train_batch_size=8, gradient_accumulation_steps=8)
    assert slow.verdict is Verdict.READY
    saving = f"{1 - seconds(fast) / seconds(slow):.0%} less time with per_device_train_batch_size: 8"
    assert saving in finding(slow, "faster-setting").message


@pytest.mark.parametrize(
    ("gpus", "keys"),
    [
        ("1xH100", {}),
        ("1xZ9000:80", {"use_vllm": False}),
        ("1xH100", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 64, "loss_type": "bnpo"}),
    ],
)
def test_nothing_is_advised_for_a_small_gain_an_unknown_gpu_or_another_experiment(gpus, keys):
    assert finding(plan_of(make_facts(gpus=gpus), **keys), "faster-setting") is None


def test_a_server_of_unstated_size_takes_the_idle_gpus():
    facts = make_facts("qwen3-8b", "8xH100")
    keys = {**SERVED, "launch": {"strategy": "zero3", "num_processes": 4}}
    narrow, wide = plan_of(facts, fix="none", **keys), plan_of(facts, **keys)
    assert "GPU 5-7 stand idle" in problems(narrow)["idle-gpus"].message
    assert (len(wide.placement.engine_gpus), finding(wide, "idle-gpus")) == (4, None)
    assert seconds(wide) < seconds(narrow)
    assert wide.job.batch == narrow.job.batch


def test_a_server_takes_no_gpu_against_the_users_word_and_none_that_is_in_use():
    launch = {"num_processes": 4, "server": {"tensor_parallel_size": 1}}
    stated = plan_of(make_facts(gpus="8xH100"), **SERVED, launch=launch)
    assert (stated.verdict, "idle-gpus" in problems(stated)) == (Verdict.READY, True)
    facts = make_facts(gpus="8xH100", free_gib={7: 20}, locked_gpus=frozenset({6}))
    assert [gpu.index for gpu in plan_of(facts, **SERVED, launch={"num_processes": 4}).placement.engine_gpus] == [4, 5]


def test_a_server_gets_no_replicas_that_its_release_cannot_run():
    stack = stack_of(trl="1.9.2", vllm="0.23.0")
    plan = plan_of(make_facts("qwen2.5-0.5b", "8xH100"), stack, **SERVED, launch={"num_processes": 4})
    assert plan.job.engine.arguments.data_parallel_size == 1
    assert "idle-gpus" in problems(plan)


def test_idle_gpus_are_noted_without_a_server_too():
    assert finding(plan_of(make_facts(gpus="4xH100"), launch={"num_processes": 3}), "idle-gpus").message == (
        "GPU 3 stands idle"
    )


def test_qlora_is_called_4_bit_and_its_near_miss_runs():
    facts, keys = make_facts("qwen2.5-7b", "1xL4"), {"use_peft": True, "load_in_4bit": True}
    refused = plan_of(facts, **keys)
    assert "in 4-bit, QLoRA" in dict(wording.summary(refused))["model"]
    advice = problems(refused)["kv-cache-too-small"].help
    taken = plan_of(facts, launch={"margin_gib": 0}, **keys)
    assert taken.verdict is Verdict.CORRECTED
    assert f"{SHARE}: {corrections(taken)[SHARE]}, launch.margin_gib: 0 (a near miss" in advice


@pytest.mark.parametrize("keys", [{}, {"steps_per_generation": 8}, {"generation_batch_size": 256}])
def test_gpus_are_compared_at_the_plans_batch(keys):
    plan = plan_of(make_facts("qwen3-8b", "8xH100"), max_steps=100, launch={"gpu_hour_price": 2}, **keys)
    gpus = [make_facts(gpus=f"1x{name}").machine.gpus[0] for name in ("A100-40GB", "H100")]
    answer = fit(plan, gpus)
    assert answer.fewest_gpus["H100"].completions_per_step < plan.job.batch.completions_per_step
    for gpu in gpus:
        other = answer.alternatives[gpu.name]
        assert other.job.batch.completions_per_step == plan.job.batch.completions_per_step
        assert other.job.batch.completions_per_generation == plan.job.batch.completions_per_generation
        assert other.time.cost.expected == pytest.approx(2 * other.time.gpu_count * other.time.hours.expected)
        facts = make_facts("qwen3-8b", f"{other.time.gpu_count}x{gpu.name}")
        again = make_plan(other.job, facts)
        assert (again.verdict, again.time.hours) == (Verdict.READY, other.time.hours)
