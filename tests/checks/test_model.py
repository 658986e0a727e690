from dataclasses import replace

from tests.planning import make_facts, plan_of, problems


def with_model(**fields):
    facts = make_facts()
    return replace(facts, model=replace(facts.model, **fields))


def test_a_resized_embedding_with_a_stale_config_is_refused():
    assert "151,940 rows" in problems(plan_of(with_model(embedding_rows=151_940)))["embedding-mismatch"].message
    assert not problems(plan_of(with_model(embedding_rows=151_936)))


def test_an_adapter_is_not_a_model():
    assert problems(plan_of(with_model(adapter_of="org/base")))["adapter-as-model"].blocks
