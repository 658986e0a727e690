import pytest

from grpo_launch.planner.fit import fit, largest_micro_batch, longest_completion
from grpo_launch.planner.gpu_count import fewest_gpus
from grpo_launch.planner.plan import Verdict
from tests.builders import make_job
from tests.planning import make_facts, plan_of, problems, stack_of

FACTS = make_facts("qwen3-1.7b", "1xA100-40GB")


def test_the_longest_completion_fits_and_one_token_more_does_not():
    tokens = longest_completion(plan_of(FACTS))

    def keeps_margin(tokens):
        return plan_of(
            FACTS, fix="none", max_completion_length=tokens, vllm_max_model_length=tokens + 100
        ).budget.keeps_margin

    assert keeps_margin(tokens)
    assert not keeps_margin(tokens + 1)


def test_the_longest_completion_stops_at_the_context():
    assert longest_completion(plan_of(make_facts("smollm2-135m"))) == 8192 - 100


def test_the_largest_micro_batch_fits_and_the_next_does_not():
    size = largest_micro_batch(plan_of(FACTS))

    def keeps_margin(size):
        return plan_of(FACTS, fix="none", per_device_train_batch_size=size).budget.keeps_margin

    assert keeps_margin(size)
    assert not keeps_margin(size + 2)  # 4 steps of an odd size are no whole groups of 8


@pytest.mark.parametrize(
    "keys",
    [
        {"num_generations": 7, "per_device_train_batch_size": 7},
        {"generation_batch_size": 96},
        {"use_vllm": False, "gradient_accumulation_steps": 16},
    ],
)
def test_the_largest_micro_batch_runs_as_it_is_written(keys):
    size = largest_micro_batch(plan_of(FACTS, **keys))
    assert not problems(plan_of(FACTS, fix="none", **{**keys, "per_device_train_batch_size": size}))


def test_nothing_fits_a_gpu_that_cannot_hold_the_model():
    plan = plan_of(make_facts("qwen2.5-32b", "1xL4"))
    assert (longest_completion(plan), largest_micro_batch(plan)) == (None, None)


def test_the_fewest_gpus_plan_without_offload_and_one_fewer_do_not():
    facts = make_facts("qwen3-8b", "1xA100-40GB")
    needed = fewest_gpus(make_job(), facts, facts.machine.gpus[0])

    def fits_without_offload(count):
        plan = plan_of(make_facts("qwen3-8b", f"{count}xA100-40GB"))
        return plan.verdict is not Verdict.REFUSED and plan.job.sharding.offload == "none"

    assert fits_without_offload(needed.count)
    assert not fits_without_offload(needed.count - 1)


def test_the_fewest_gpus_do_not_depend_on_the_gpus_that_were_planned_for():
    """On the small GPUs the plan takes ZeRO, whose master weights one large GPU could not hold."""
    large = make_facts("qwen2.5-7b", "1xB200")
    answers = [
        fit(plan_of(facts), large.machine.gpus).fewest_gpus["B200"].count
        for facts in (large, make_facts("qwen2.5-7b", "8xA100-40GB"))
    ]
    assert answers == [1, 1]


def test_the_fewest_gpus_count_on_a_shorter_engine_where_the_prompts_are_stated():
    facts = make_facts("llama-3.1-8b", "1xL40S", prompt_tokens=None)
    job = make_job(use_peft=True, vllm_max_model_length=None, launch={"max_prompt_tokens": 512})
    assert fewest_gpus(job, facts, facts.machine.gpus[0]).count == 1


@pytest.mark.parametrize(
    ("model", "trl", "keys"),
    [
        ("qwen2.5-7b", "0.19.1", {"max_completion_length": 4096}),  # FSDP2 would fit, but that release lacks it
        ("qwen3-0.6b", "1.20.0", {"vllm_mode": "server"}),  # one GPU, by colocating
        ("qwen3-0.6b", "1.20.0", {"vllm_mode": "server", "gradient_accumulation_steps": 4}),
        ("qwen3-8b", "1.20.0", {"attn_implementation": "flash_attention_2"}),  # on no number of T4s
    ],
)
def test_the_fewest_gpus_are_the_fewest_that_the_planner_accepts(model, trl, keys):
    keys = {"use_peft": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, **keys}

    def planned(gpus):
        return plan_of(make_facts(model, gpus), stack_of(trl=trl), vllm_max_model_length=None, **keys)

    def accepts(gpus):
        plan = planned(gpus)
        return plan.verdict is not Verdict.REFUSED and plan.job.sharding.offload == "none"

    gpus = {name: make_facts(gpus=f"1x{name}").machine.gpus[0] for name in ("T4", "RTX4090", "H100")}
    answers = fit(planned("1xH100"), gpus.values()).fewest_gpus
    for name, needed in zip(gpus, answers.values(), strict=True):
        counts = (count for count in (*range(1, 9), 16, 32, 64, 128, 256) if accepts(f"{count}x{name}"))
        assert (needed and needed.count) == next(counts, None)
