from dataclasses import replace

import pytest

from tests.checks.judging import AS_A_RANK, COLOCATED, corrected, findings_for, job_on, only_finding
from tests.planning import make_facts, plan_of, problems, stack_of


def with_model(**fields):
    facts = make_facts()
    return replace(facts, model=replace(facts.model, **fields))


def test_a_resized_embedding_with_a_stale_config_is_refused():
    assert "151,940 rows" in problems(plan_of(with_model(embedding_rows=151_940)))["embedding-mismatch"].message
    assert not problems(plan_of(with_model(embedding_rows=151_936)))


def test_an_adapter_is_not_a_model():
    assert problems(plan_of(with_model(adapter_of="org/base")))["adapter-as-model"].blocks


def test_a_model_that_is_newer_than_transformers():
    finding = problems(plan_of(stack=stack_of(trl="0.18.2", transformers="4.50.3")))["model-too-new"]
    assert (finding.blocks, finding.help) == (True, "pip install 'transformers>=4.51'")
    assert "model-too-new" not in problems(plan_of(stack=stack_of(trl="0.18.2", transformers="4.51.3")))


def test_an_architecture_that_vllm_lacks():
    unknown = {"architecture": "NovelForCausalLM"}
    finding = only_finding(job_on(**COLOCATED), "architecture-unsupported", **unknown)
    assert finding.blocks
    assert findings_for(job_on(**COLOCATED).changed(finding.suggestion), **unknown) == []
    assert not only_finding(job_on("0.18", **COLOCATED, **AS_A_RANK), "architecture-unsupported", **unknown).blocks
    assert findings_for(job_on(), **unknown) == []


def test_a_router_loss_needs_experts():
    assert corrected(job_on(router_aux_loss_coef=0.001), "rejected-settings") == {}
    assert not problems(
        plan_of(
            make_facts("qwen3-30b-a3b", "16xB200"),
            use_vllm=False,
            router_aux_loss_coef=0.001,
            launch={"strategy": "zero3"},
        )
    )


@pytest.mark.parametrize(
    ("model", "transformers", "is_rejected"),
    [("gemma-2-2b", "5.25.1", True), ("gemma-2-2b", "5.20.0", False), ("qwen3-0.6b", "5.25.1", False)],
)
def test_sdpa_is_rejected_for_a_model_with_soft_caps(model, transformers, is_rejected):
    plan = plan_of(make_facts(model), stack_of(transformers=transformers), attn_implementation="sdpa")
    assert ("rejected-settings" in problems(plan)) is is_rejected


@pytest.mark.parametrize(
    ("model", "keys", "is_rejected"),
    [
        ("gemma-3-4b", {"attn_implementation": "flash_attention_2"}, True),
        ("gemma-3-4b", {"use_transformers_continuous_batching": True}, True),
        ("gemma-3-4b", {}, False),
        (
            "gemma-3-1b",
            {"attn_implementation": "flash_attention_2", "use_transformers_continuous_batching": True},
            False,
        ),
    ],
)
def test_what_a_model_with_images_cannot_do(model, keys, is_rejected):
    assert ("rejected-settings" in problems(plan_of(make_facts(model, "1xH200"), **keys))) is is_rejected
