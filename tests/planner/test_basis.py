"""A verdict says what it rests on, and a guess is never taken for a fact."""

import io
from dataclasses import replace

import pytest

import grpo_launch
from grpo_launch.config.script import Script
from grpo_launch.facts.model import Role, Tensor
from grpo_launch.facts.text import Data, Split, Text
from grpo_launch.findings import Dependency
from grpo_launch.planner.planning import make_plan
from grpo_launch.report.html import plan_page
from grpo_launch.report.json import plan_json
from grpo_launch.report.terminal import print_plan
from tests.builders import make_job
from tests.planning import corrections, make_facts, plan_of, problems, write_project

LENGTH = "vllm_max_model_length"
UNREAD = make_facts("llama-3.1-8b", prompt_tokens=None)
WIDE = {"use_peft": True, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, LENGTH: None}


def with_images(facts, text_tokens):
    facts = replace(
        facts, model=replace(facts.model, tensors=(*facts.model.tensors, Tensor("tower", (8,), Role.VISION)))
    )
    split = Split("train", 64, ("prompt", "image"), has_images=True, prompts_by_tokens={text_tokens: 64})
    return replace(facts, text=Text.of(None, Data("data", "dataset_name", ("train",), split), None))


def script_plan(facts, *depends_on, has_built_its_trainer=False, **keys):
    overrides = dict.fromkeys(depends_on, "train.py:3 does it")
    script = Script("train.py", is_module=False, overrides=overrides, has_built_its_trainer=has_built_its_trainer)
    return make_plan(replace(make_job(**keys), script=script), facts)


def printed(plan):
    text = io.StringIO()
    print_plan(plan, None, text)
    return " ".join(text.getvalue().split())


@pytest.mark.parametrize(
    ("keys", "tokens", "basis"),
    [
        ({}, 512, "assumed"),
        ({"max_prompt_length": 8192}, 8192, "assumed"),  # this release cuts no prompt, so it is no bound
        ({LENGTH: 4096}, 4096 - 256, "assumed"),
        ({LENGTH: 131_072}, 512, "assumed"),  # the whole context
        ({"launch": {"max_prompt_tokens": 3000}}, 3000, "estimated"),
        ({"launch": {"max_prompt_tokens": 200}, LENGTH: 4096}, 200, "estimated"),
    ],
)
@pytest.mark.parametrize("fix", ["none", "safe"])
def test_every_stated_length_is_budgeted(keys, tokens, basis, fix):
    plan = plan_of(UNREAD, fix=fix, **WIDE | keys)
    assert (plan.budget.lengths.prompt_tokens, plan.basis) == (tokens, basis)


def test_measured_prompts_outrank_stated_ones():
    plan = plan_of(launch={"max_prompt_tokens": 9000})
    assert (plan.budget.lengths.prompt_tokens, plan.basis, plan.verdict) == (100, "estimated", "ready")
    assert "it runs as written" in printed(plan)


def test_prompts_with_images_are_at_least_as_long_as_their_text():
    lengths = plan_of(with_images(make_facts(), 2000), **{LENGTH: None}).budget.lengths
    assert (lengths.prompt_tokens, lengths.prompt_is_assumed) == (2000, True)


def test_an_overflow_refuses_on_the_users_word_but_not_on_a_guess():
    keys = WIDE | {"use_vllm": False, "per_device_train_batch_size": 64}
    guessed = plan_of(UNREAD, fix="none", max_prompt_length=30_000, **keys)
    stated = plan_of(UNREAD, fix="none", launch={"max_prompt_tokens": 30_000}, **keys)
    assert [problems(plan)["out-of-memory"].blocks for plan in (guessed, stated)] == [False, True]


@pytest.mark.parametrize("gpus", ["1xH100", "1xL40S"])
def test_the_engine_is_never_shortened_on_a_guess(gpus):
    measured = make_facts("llama-3.1-8b", gpus)
    unread = replace(measured, text=Text())
    keys = {"use_peft": True, LENGTH: None}
    guesses = [
        plan_of(unread, **keys),
        plan_of(unread, max_prompt_length=512, **keys),
        plan_of(with_images(measured, 100), **keys),
        script_plan(
            measured, Dependency.DATA, has_built_its_trainer=True, **keys
        ),  # as with tools, or a subclass's own prompts
    ]
    for plan in guesses:
        assert LENGTH not in corrections(plan)
        assert "launch.max_prompt_tokens" in " ".join(problems(plan)["kv-cache-too-small"].notes)
    assert corrections(plan_of(measured, **keys))[LENGTH] == 384
    assert corrections(plan_of(unread, launch={"max_prompt_tokens": 768}, **keys))[LENGTH] == 1024


def test_a_length_that_the_trainer_check_can_lower_waits_for_it():
    plan = script_plan(UNREAD, Dependency.DATA, **WIDE)
    assert (plan.verdict, problems(plan)["kv-cache-too-small"].blocks) == ("ready", False)


def test_a_stated_length_raises_an_engine_that_is_too_short():
    plan = plan_of(make_facts(prompt_tokens=None), launch={"max_prompt_tokens": 2048})
    assert corrections(plan) == {LENGTH: 2304}


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: plan_of(make_facts(prompt_tokens=None)), "launch.max_prompt_tokens"),
        (lambda: plan_of(with_images(make_facts(), 9), launch={"max_prompt_tokens": 700}), "launch.reserve_gib"),
        (lambda: plan_of(replace(make_facts(), model=None)), "config.json"),
        (lambda: plan_of(temperature=0, ignore=["out-of-range"]), "out-of-range does not apply"),
        (lambda: script_plan(make_facts(), *Dependency, launch={"max_prompt_tokens": 100}), "--inspect"),
        (lambda: script_plan(make_facts(), Dependency.SETTINGS, has_built_its_trainer=True), "although train.py:3"),
    ],
)
def test_no_output_says_that_a_guess_runs(make, advice):
    plan = make()
    document = plan_json(plan)
    assert (document["verdict"], document["basis"]) == ("ready", "assumed")
    for shown in (printed(plan), plan_page(plan), str(document["assumptions"])):
        assert advice in shown
        assert "it runs" not in shown.lower()


def test_the_basis_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path, launch={"max_prompt_tokens": 100})
    assert grpo_launch.plan("recipe.yaml", gpus="1xH100").basis is grpo_launch.Basis.ESTIMATED
