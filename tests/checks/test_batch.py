import pytest

from grpo_launch.planner.plan import Verdict
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

OLD_KEYS = {"use_vllm": None, "vllm_mode": None, "vllm_max_model_length": None, "dtype": None}


def test_a_healthy_recipe_has_no_warning():
    plan = plan_of()
    assert plan.verdict is Verdict.READY
    assert not problems(plan)


def test_an_indivisible_batch_is_refused_with_values_that_work():
    keys = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    plan = plan_of(make_facts(gpus="3xH100"), **keys)
    assert plan.verdict is Verdict.REFUSED
    assert (
        problems(plan)["batch-not-divisible"].help
        == "Set gradient_accumulation_steps: 8, or num_generations: 2 or 3 or 6."
    )


def test_fix_all_takes_the_suggestion_and_says_that_the_experiment_changed():
    plan = plan_of(fix="all", per_device_train_batch_size=3, gradient_accumulation_steps=1)
    assert corrections(plan) == {"gradient_accumulation_steps": 8}
    assert "changes the experiment" in plan.corrections[0].reason


@pytest.mark.parametrize(("trl", "fires"), [("0.14.0", False), ("0.15.2", True), ("0.16.1", True), ("0.17.0", False)])
def test_what_counts_towards_the_batch_follows_the_release(trl, fires):
    plan = plan_of(stack=stack_of(trl=trl, transformers="4.51.3"), per_device_train_batch_size=2, **OLD_KEYS)
    assert ("batch-not-divisible" in problems(plan)) == fires


def test_one_generation_is_refused():
    assert problems(plan_of(num_generations=1))["too-few-generations"].blocks


def test_both_generation_keys_are_fixed_only_when_they_agree():
    assert corrections(plan_of(generation_batch_size=16, steps_per_generation=4)) == {"steps_per_generation": None}
    assert problems(plan_of(generation_batch_size=32, steps_per_generation=4))["generation-batch-conflict"].blocks


def test_a_generation_batch_must_be_whole_micro_batches():
    assert "generation-batch-conflict" in problems(plan_of(generation_batch_size=16, per_device_train_batch_size=3))
    assert not problems(plan_of(generation_batch_size=64))


def test_the_evaluation_batch_is_corrected_only_when_the_run_evaluates():
    assert corrections(plan_of(eval_strategy="epoch", per_device_eval_batch_size=20)) == {
        "per_device_eval_batch_size": 16
    }
    assert not problems(plan_of(per_device_eval_batch_size=20))
    assert not problems(plan_of(eval_strategy="epoch", per_device_eval_batch_size=20, num_generations_eval=2))
