from dataclasses import replace

import pytest

from grpo_launch.recipe.script import Script
from tests.checks.judging import corrected, findings_for, job_on, only_finding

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


@pytest.mark.parametrize(("release", "recipe", "reentrant"), [("0.15", {}, False), ("1.6", ZERO3, True)])
def test_adapters_get_the_kind_of_checkpointing_that_works(release, recipe, reentrant):
    recipe = {**recipe, "use_peft": True, "gradient_checkpointing": True}
    result = corrected(job_on(release, **recipe), "adapter-checkpointing")
    assert result["gradient_checkpointing_kwargs"] == {"use_reentrant": reentrant}
    assert findings_for(job_on("1.20", **recipe)) == []


def test_no_correction_is_offered_where_neither_kind_works():
    job = job_on("0.15", use_peft=True, gradient_checkpointing=True, **ZERO3)
    assert only_finding(job, "adapter-checkpointing").correction is None


def test_an_adapter_on_the_head():
    recipe = {"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]}
    only_finding(job_on(**recipe), "adapter-on-head")
    assert findings_for(job_on("1.6", **recipe)) == []


def test_a_reward_model_under_zero3():
    recipe = {"reward_model_name_or_path": "judge", **ZERO3}
    assert corrected(job_on("0.16", **recipe), "sharded-reward-model")["launch"] == {"strategy": "zero2"}
    assert findings_for(job_on("0.18", **recipe)) == []


def test_adapters_with_a_tensor_parallel_engine():
    recipe = {**COLOCATED, "use_peft": True, "vllm_tensor_parallel_size": 2}
    only_finding(job_on("1.6", **recipe), "adapter-deadlock")
    assert findings_for(job_on(**recipe)) == []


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
