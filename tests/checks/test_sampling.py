import pytest

from tests.checks.judging import COLOCATED, findings_for, job_on, only_finding
from tests.planning import stack_of

SERVED = {"use_vllm": True, "vllm_mode": "server"}


def test_truncated_sampling_biases_the_importance_ratio():
    assert only_finding(job_on("1.6", **COLOCATED, top_p=0.9), "importance-ratio-bias").keys[0] == "top_p"
    assert findings_for(job_on("1.6", **COLOCATED, top_p=0.9, vllm_importance_sampling_correction=False)) == []
    assert findings_for(job_on("1.6", **COLOCATED, temperature=0.7)) == []
    assert findings_for(job_on(**COLOCATED, top_k=50)) == []


def test_a_server_must_be_asked_for_what_each_token_was_sampled_from():
    assert "return_sampling_mask" in only_finding(job_on(**SERVED, top_k=50), "importance-ratio-bias").help
    assert findings_for(job_on(**SERVED, top_k=50, launch={"server": {"return_sampling_mask": True}})) == []
    assert findings_for(job_on(**SERVED, top_k=50, vllm_server_host="node7")) == []


@pytest.mark.parametrize("name", ["temperature", "top_p", "presence_penalty"])
def test_the_trainer_knows_nothing_of_generation_kwargs(name):
    finding = only_finding(job_on(**COLOCATED, generation_kwargs={name: 0.5}), "importance-ratio-bias")
    assert finding.keys[0] == f"generation_kwargs.{name}"
    assert findings_for(job_on(**COLOCATED, temperature=0.5, generation_kwargs={"temperature": 0.5})) == []


def test_a_grammar_needs_the_candidates():
    recipe = {**COLOCATED, "vllm_structured_outputs_regex": "a+", "top_k": 512}
    assert only_finding(job_on(stack=stack_of(trl="1.20.0", vllm="0.23.0"), **recipe), "importance-ratio-bias").blocks
    assert not only_finding(job_on("1.6", **recipe), "importance-ratio-bias").blocks
    assert findings_for(job_on(**recipe)) == []


@pytest.mark.parametrize(("recipe", "name"), [(COLOCATED, "max_tokens"), ({}, "max_new_tokens")])
def test_a_second_limit_on_completions(recipe, name):
    assert (
        only_finding(job_on(**recipe, generation_kwargs={name: 4096}), "completion-limit-overruled")
        .keys[0]
        .endswith(name)
    )
    assert findings_for(job_on(**recipe, generation_kwargs={name: 4096}, max_completion_length=4096)) == []
