import pytest

from tests.planning import corrections, make_facts, plan_of, problems, stack_of

MID_2025 = {"transformers": "4.56.2", "vllm": "0.10.2", "torch": "2.8.0"}


@pytest.mark.parametrize(
    ("prompt_tokens", "code", "length"),
    [(768, None, None), (769, "completions-cut-short", 1088), (1024, "prompt-too-long", 1280)],
)
def test_the_engine_is_lengthened_from_the_first_token_too_many(prompt_tokens, code, length):
    plan = plan_of(make_facts(prompt_tokens=prompt_tokens))
    assert list(problems(plan)) == ([code] if code else [])
    assert corrections(plan).get("vllm_max_model_length") == length


def test_unread_prompts_are_skipped_but_a_certain_cut_is_still_caught():
    unread = make_facts(prompt_tokens=None)
    assert "prompt lengths" in [each.check for each in plan_of(unread, vllm_max_model_length=300).skipped]
    assert not problems(plan_of(unread, vllm_max_model_length=300))
    assert "completions-cut-short" in problems(plan_of(unread, vllm_max_model_length=256))


def test_a_length_past_the_context_is_lowered_unless_vllm_is_told_to_allow_it():
    assert corrections(plan_of(vllm_max_model_length=50_000)) == {"vllm_max_model_length": 40_960}
    assert not problems(plan_of(vllm_max_model_length=50_000, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}))


def test_a_prompt_past_the_context_cannot_be_corrected():
    assert problems(plan_of(make_facts("smollm2-135m", prompt_tokens=9000)))["prompt-too-long"].blocks


def test_completions_that_only_the_context_cuts_are_a_warning():
    plan = plan_of(make_facts("smollm2-135m"), max_completion_length=8192, vllm_max_model_length=None)
    assert not problems(plan)["length-exceeds-context"].blocks


@pytest.mark.parametrize(("trl", "fires"), [("0.18.2", True), ("0.24.0", False)])
def test_early_releases_send_the_engine_untruncated_prompts(trl, fires):
    plan = plan_of(make_facts(prompt_tokens=900), stack_of(trl=trl, **MID_2025), vllm_max_model_length=None, dtype=None)
    assert ("prompt-too-long" in problems(plan)) == fires


def test_the_engine_takes_no_more_sequences_than_tokens():
    assert problems(plan_of(gradient_accumulation_steps=2048))["engine-batch-limit"].blocks


@pytest.mark.parametrize(("use_v1", "fires"), [("0", True), ("1", False)])
def test_the_v0_engine_must_take_a_request_in_one_pass(use_v1, fires):
    keys = {"vllm_max_model_length": None, "dtype": None, "max_completion_length": 4096, "env": {"VLLM_USE_V1": use_v1}}
    assert ("engine-batch-limit" in problems(plan_of(stack=stack_of(trl="0.24.0", **MID_2025), **keys))) == fires


@pytest.mark.parametrize(("trl", "fires"), [("1.17.1", True), ("1.20.0", False)])
def test_a_batch_smaller_than_the_warm_up_is_a_risk_where_trl_does_not_guard_it(trl, fires):
    keys = {"gradient_accumulation_steps": 2, "vllm_max_model_length": 384}
    assert ("engine-batch-limit" in problems(plan_of(stack=stack_of(trl=trl, vllm="0.32.0"), **keys))) == fires


@pytest.mark.parametrize("length", [1024, None])
def test_the_length_is_long_enough_for_the_warm_up(length):
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "num_generations": 2}
    facts, stack = make_facts("llama-3.1-8b"), stack_of(trl="1.9.2", vllm="0.23.0")
    plan = plan_of(facts, stack, use_peft=True, vllm_max_model_length=length, **batch)
    assert corrections(plan) == {"vllm_max_model_length": 2048}
