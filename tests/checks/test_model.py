from dataclasses import replace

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
