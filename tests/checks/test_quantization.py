from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.estimate.memory.training.loading import loading_of
from tests.checks.judging import AS_A_RANK, COLOCATED, findings_for, job_on, only_finding
from tests.planning import make_facts, plan_of, problems, stack_of

ZERO3 = {"launch": {"strategy": "zero3"}}
QLORA = {"use_peft": True, "load_in_4bit": True}


@pytest.mark.parametrize(
    ("release", "recipe", "blocks"),
    [
        ("1.20", {"load_in_4bit": True}, True),
        ("1.20", {**COLOCATED, "use_peft": True, "load_in_8bit": True}, True),
        ("1.6", {**QLORA, "use_vllm": True, "vllm_mode": "server"}, True),
        ("1.6", {**QLORA, **COLOCATED}, False),
    ],
)
def test_a_quantized_policy(release, recipe, blocks):
    assert only_finding(job_on(release, **recipe), "quantized-policy").blocks is blocks


def test_qlora_where_it_works_or_is_never_applied():
    assert findings_for(job_on(**QLORA, **COLOCATED)) == findings_for(job_on("1.6", **QLORA)) == []
    only_finding(job_on("0.18", **QLORA, **COLOCATED, **AS_A_RANK), "ignored-key")
    only_finding(
        replace(job_on("0.18", **QLORA, **COLOCATED, **AS_A_RANK), script=Script("a.py", False)), "quantized-policy"
    )


def test_a_quantized_checkpoint():
    facts = make_facts("qwen3-8b-fp8", "8xH200")
    assert problems(plan_of(facts, stack_of(trl="1.6.0"), **ZERO3))["quantized-policy"].blocks
    assert not problems(plan_of(facts, **ZERO3))["quantized-policy"].blocks
    assert not problems(plan_of(facts, use_vllm=False, **ZERO3))


@pytest.mark.parametrize(
    ("model", "keys", "is_refused"),
    [
        ("qwen3-8b-fp8", {}, True),
        ("qwen3-8b-fp8", {"use_vllm": False}, False),
        ("qwen3-8b-fp8", {"vllm_mode": "server"}, True),
        ("qwen3-8b-fp8", {"vllm_mode": "server", "launch": {"server": {"enable_lora": True}}}, False),
        ("qwen3-8b", {"vllm_mode": "server", "launch": {"server": {"quantization": "fp8"}}}, True),
        ("qwen3-8b", {"load_in_4bit": True}, False),
    ],
)
def test_trl_1_21_sends_no_weights_to_a_quantized_engine(model, keys, is_refused):
    plan = plan_of(make_facts(model, "2xH200"), stack_of(trl="1.21.0"), use_peft=True, **keys)
    assert [finding.blocks for finding in plan.findings if finding.code == "quantized-policy"] == [True] * is_refused


def test_a_quantization_config_that_is_written_out_is_budgeted():
    flat, nested = {"load_in_4bit": True}, {"quantization_config": {"load_in_4bit": True}}
    jobs = (job_on(stack=stack_of(trl="0.24.0"), use_peft=True, model_init_kwargs=each) for each in (flat, nested, {}))
    assert [loading_of(job, make_facts().model).bnb_bits for job in jobs] == [4, 4, None]
