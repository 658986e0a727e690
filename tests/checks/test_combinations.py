from dataclasses import replace

import pytest

from grpo_launch.recipe.script import Script
from tests.checks.judging import corrected, findings_for, job_on, only_finding
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
ZERO3 = {"launch": {"strategy": "zero3"}}
QLORA = {"use_peft": True, "load_in_4bit": True}


def test_fsdp2_gives_way_to_zero3_where_its_weights_cannot_be_sent():
    recipe = {**COLOCATED, "launch": {"strategy": "fsdp2"}}
    assert corrected(job_on("0.18", **recipe), "fsdp-unsupported")["launch"] == {"strategy": "zero3"}
    assert findings_for(job_on("0.22", **recipe)) == []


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
    only_finding(job_on("0.18", **QLORA, **COLOCATED), "ignored-key")
    only_finding(replace(job_on("0.18", **QLORA, **COLOCATED), script=Script("a.py", False)), "quantized-policy")


def test_a_reward_model_under_zero3():
    recipe = {"reward_model_name_or_path": "judge", **ZERO3}
    assert corrected(job_on("0.16", **recipe), "sharded-reward-model")["launch"] == {"strategy": "zero2"}
    assert findings_for(job_on("0.18", **recipe)) == []


def test_truncated_sampling_biases_the_importance_ratio():
    assert only_finding(job_on("1.6", **COLOCATED, top_p=0.9), "importance-ratio-bias").keys[0] == "top_p"
    assert findings_for(job_on("1.6", **COLOCATED, top_p=0.9, vllm_importance_sampling_correction=False)) == []
    assert findings_for(job_on("1.6", **COLOCATED, temperature=0.7)) == []
    assert findings_for(job_on(**COLOCATED, top_k=50)) == []


def test_an_architecture_that_vllm_lacks():
    unknown = {"architecture": "NovelForCausalLM"}
    finding = only_finding(job_on(**COLOCATED), "architecture-unsupported", **unknown)
    assert finding.blocks
    assert findings_for(job_on(**COLOCATED).changed(finding.suggestion), **unknown) == []
    assert not only_finding(job_on("0.18", **COLOCATED), "architecture-unsupported", **unknown).blocks
    assert findings_for(job_on(), **unknown) == []


def test_a_quantized_checkpoint():
    facts = make_facts("qwen3-8b-fp8", "8xH200")
    assert problems(plan_of(facts, stack_of(trl="1.6.0"), **ZERO3))["quantized-policy"].blocks
    assert not problems(plan_of(facts, **ZERO3))["quantized-policy"].blocks
    assert not problems(plan_of(facts, use_vllm=False, **ZERO3))


def test_float16_weights_get_master_weights():
    plan = plan_of(fp16=True, dtype="float16")
    assert list(problems(plan)) == ["float16-gradients"]
    assert corrections(plan) == {"launch.strategy": "zero2"}
    assert not problems(plan_of(fp16=True, dtype="float32"))
    assert not problems(plan_of(fp16=True, dtype="float16", use_peft=True))


@pytest.mark.parametrize(
    ("trl", "vllm", "fails"), [("1.5.1", "0.17.1", True), ("1.5.1", "0.13.0", False), ("1.20.0", "0.35.0", False)]
)
def test_server_replicas_of_a_dense_model(trl, vllm, fails):
    launch = {"server": {"data_parallel_size": 2}}
    plan = plan_of(make_facts(gpus="4xH100"), stack_of(trl=trl, vllm=vllm), vllm_mode="server", launch=launch)
    assert ("server-replicas-unsupported" in problems(plan)) is fails
