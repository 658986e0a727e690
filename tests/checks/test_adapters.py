import pytest

from grpo_launch.models.families import FAMILIES
from tests.builders import make_stack
from tests.checks.judging import STACKS, corrected, findings_for, job_on, only_finding
from tests.planning import make_facts, plan_of, problems, stack_of

COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
ZERO3 = {"launch": {"strategy": "zero3"}}
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def about_targets(model, targets=None, **versions):
    facts, stack = make_facts(model, "8xH200"), make_stack(**versions)
    plan = plan_of(facts, stack, fix="none", use_peft=True, lora_target_modules=targets, use_vllm=False, **ZERO3)
    return problems(plan).get("adapter-targets")


def test_a_model_for_which_peft_has_no_default():
    assert "qkv_proj" in about_targets("phi-4", peft="0.22.0").help
    assert about_targets("phi-4", peft="0.22.0").blocks
    assert not about_targets("phi-4").blocks
    assert about_targets("qwen3-0.6b", peft="0.15.2").blocks
    assert about_targets("qwen3-0.6b", peft="0.22.0") is about_targets("phi-4", "all-linear") is None


def test_targets_that_the_model_lacks():
    assert about_targets("qwen3-0.6b", ["query_key_value", "dense"]).blocks
    assert about_targets("qwen3-0.6b", "q_proj,v_proj").blocks
    assert not about_targets("phi-4", USUAL).blocks


@pytest.mark.parametrize("targets", [USUAL, ["q_proj"], r".*\.(q|v)_proj", ["embed_tokens", "self_attn.q_proj"]])
@pytest.mark.parametrize("model", ["qwen3-0.6b", "qwen3-30b-a3b", "gemma-3-4b"])
def test_targets_that_it_has(model, targets):
    assert about_targets(model, targets) is None


@pytest.mark.parametrize(
    ("model", "keys", "peft", "is_refused"),
    [
        ("qwen3-30b-a3b", {"lora_target_modules": USUAL}, "0.22.0", True),  # TRL's default dropout is 0.05
        ("qwen3-30b-a3b", {"lora_target_modules": USUAL}, "0.18.1", False),
        ("qwen3-30b-a3b", {"lora_target_modules": USUAL, "lora_dropout": 0.0}, "0.22.0", False),
        ("qwen3-30b-a3b", {"lora_target_modules": USUAL, "lora_dropout": 0.0, "use_dora": True}, "0.22.0", True),
        ("qwen3-30b-a3b", {"lora_target_modules": USUAL[:4]}, "0.22.0", False),
        ("mixtral-8x7b", {"lora_target_modules": USUAL}, "0.22.0", False),  # its experts are w1, w2 and w3
        ("mixtral-8x7b", {"lora_target_modules": "all-linear"}, "0.22.0", True),
    ],
)
def test_what_peft_rejects_on_stacked_experts(model, keys, peft, is_refused):
    plan = plan_of(make_facts(model, "8xH200"), make_stack(peft=peft), fix="none", use_peft=True, **keys, **ZERO3)
    assert [each.blocks for each in plan.findings if each.code == "adapter-on-experts"] == [True] * is_refused


def test_a_lone_target_becomes_the_pattern_that_old_releases_take_it_for():
    job = job_on("1.6", use_peft=True, lora_target_modules=["q_proj"])
    assert corrected(job, "adapter-targets")["lora_target_modules"] == r".*\.q_proj"


@pytest.mark.stack
def test_the_default_targets_are_pefts():
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults  # noqa: N811

    assert FAMILIES.keys() & defaults.keys() == {name for name, family in FAMILIES.items() if family.lora_targets_since}


@pytest.mark.parametrize(("release", "recipe", "reentrant"), [("0.15", {}, False), ("1.6", ZERO3, True)])
def test_adapters_get_the_kind_of_checkpointing_that_works(release, recipe, reentrant):
    recipe = {**recipe, "use_peft": True, "gradient_checkpointing": True}
    stack = make_stack(**{**STACKS[release], **({"transformers": "5.6.0"} if release == "1.6" else {})})
    result = corrected(job_on(stack=stack, **recipe), "adapter-checkpointing")
    assert result["gradient_checkpointing_kwargs"] == {"use_reentrant": reentrant}
    assert findings_for(job_on("1.20", **recipe)) == []


def test_no_correction_is_offered_where_neither_kind_works():
    job = job_on("0.15", use_peft=True, gradient_checkpointing=True, **ZERO3)
    assert only_finding(job, "adapter-checkpointing").correction is None


def test_an_adapter_on_the_head():
    recipe = {"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]}
    only_finding(job_on(**recipe), "adapter-on-head")
    assert findings_for(job_on("1.6", **recipe)) == []


def test_adapters_with_a_tensor_parallel_engine():
    recipe = {**COLOCATED, "use_peft": True, "vllm_tensor_parallel_size": 2}
    only_finding(job_on("1.6", **recipe), "adapter-deadlock")
    assert findings_for(job_on(**recipe)) == []


def test_a_copy_of_a_tied_embedding_cannot_reach_vllm():
    recipe = {"use_peft": True, "lora_modules_to_save": ["lm_head"]}
    assert problems(plan_of(**recipe))["adapter-unties-embeddings"].blocks
    assert not problems(plan_of(stack=stack_of(trl="1.9.2"), **recipe))["adapter-unties-embeddings"].blocks
    assert not problems(plan_of(use_vllm=False, **recipe))
    assert not problems(plan_of(make_facts("qwen3-8b", "1xH200"), **recipe))


@pytest.mark.parametrize(
    ("trl", "deepspeed", "fails"), [("1.6.0", "0.19.2", True), ("1.7.0", "0.19.2", False), ("1.6.0", "0.19.3", False)]
)
def test_float32_adapters_under_zero3(trl, deepspeed, fails):
    stack = stack_of(trl=trl, deepspeed=deepspeed)
    plan = plan_of(make_facts(gpus="2xH100"), stack, use_peft=True, launch={"strategy": "zero3"})
    assert ("adapter-precision" in problems(plan)) is fails


def test_adapters_under_ddp_cannot_have_reentrant_checkpointing():
    recipe = {"use_peft": True, "launch": {"num_processes": 2}}
    fixed = corrected(job_on("0.23", **recipe, **COLOCATED), "adapter-checkpointing")
    assert fixed["gradient_checkpointing_kwargs"] == {"use_reentrant": False}
    assert findings_for(job_on("0.23", **recipe, ddp_find_unused_parameters=False)) == []
    assert findings_for(job_on("0.23", use_peft=True)) == findings_for(job_on(**recipe)) == []
