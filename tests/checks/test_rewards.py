import ast
import inspect
import sys
from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.data import probe_text
from grpo_launch.data.rewards import reward_of
from grpo_launch.upstream.trl import BUILT_IN_REWARDS
from tests.text_builders import (
    TEMPLATE,
    chat,
    enter_project,
    found,
    text_findings,
    text_job,
    write,
    write_rows,
    write_tokenizer,
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


def found_for(source, trl="1.20.0", **keys):
    write("mine/rewards.py", f"raise SystemExit('planning must not run this')\n{source}")
    return found(trl, reward_funcs=["mine.rewards.score"], **keys)


def test_no_reward_at_all():
    assert list(found(reward_funcs=None)) == ["no-reward"]
    assert not found(reward_funcs=None, reward_model_name_or_path="judge")


def test_the_releases_whose_script_drops_reward_functions():
    assert list(found("0.19.1")) == ["reward-funcs-ignored"]
    assert not found("0.20.0")


@pytest.mark.parametrize(
    ("trl", "name", "says"),
    [
        ("1.20.0", "accuracy", "did you mean accuracy_reward?"),
        ("0.23.1", "accuracy_reward", "arrived in trl 0.24"),
        ("1.20.0", "nowhere.score", "no module nowhere"),
        ("1.20.0", "mine.rewards.scor", "did you mean score?"),
        ("1.20.0", "broken.score", "broken.py:1 is not valid Python"),
        ("1.20.0", ".score", "has only"),
    ],
)
def test_a_reward_that_cannot_be_loaded(trl, name, says):
    write("mine/rewards.py", "def score(**kwargs): ...")
    write("broken.py", "def score(:")
    assert says in found(trl, reward_funcs=[name])["reward-not-found"].message


def test_what_is_not_known_is_skipped():
    text, skipped = probe_text(text_job(reward_funcs=["nowhere.score"]), is_here=False)
    assert (text.rewards[0].problem, skipped[0].check) == (None, "rewards")
    assert not text_findings(replace(text_job(reward_funcs=["accuracy"]), script=Script("train.py", False)))


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions, solution, scale=1, **kwargs): ...",
        "async def score(prompts, completion_ids, *, trainer_state, **kwargs): ...",
        "def score(completions, **kwargs): return kwargs.get('answer')",
        "def score(completions, **kwargs): return kwargs['answer'] if 'answer' in kwargs else 0",
        "@supply\ndef score(answer): ...",
        "score = make()",
        "from other import *",
    ],
)
def test_a_sound_or_opaque_function_is_quiet(source):
    assert not found_for(source)


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions, answer, **kwargs): ...",
        "def score(*, answer, **kwargs): ...",
        "def score(completions, **kwargs): return kwargs['answer']",
    ],
)
def test_an_argument_that_no_column_supplies(source):
    finding = found_for(source)["reward-column-missing"]
    assert "needs answer" in finding.message
    assert str(finding.place) == "mine/rewards.py:2"


def test_the_columns_of_a_built_in_reward():
    assert "reward-column-missing" not in found(reward_funcs=["accuracy_reward"])
    assert (
        "remove_unused_columns"
        in found(reward_funcs=["accuracy_reward"], remove_unused_columns=True)["reward-column-missing"].keys
    )
    write_rows([chat(answer="4")] * 16)
    assert "needs solution" in found(reward_funcs=["trl.rewards.accuracy_reward"])["reward-column-missing"].message


def test_a_function_without_kwargs_breaks_on_a_later_release():
    source = "def score(prompts, completions, completion_ids, trainer_state, solution): ..."
    assert not found_for(source, "0.29.1")
    assert "log_extra, log_metric" in found_for(source)["reward-rejects-arguments"].message


def test_plain_prompts_give_plain_completions():
    reads_messages = "def score(completions, **kwargs): return [len(c[0]['content']) for c in completions]"
    assert not found_for(reads_messages)
    write_rows([{"prompt": "word"}] * 16)
    assert list(found()) == list(found_for(reads_messages)) == ["reward-needs-messages"]
    assert not found_for(reads_messages.replace("c[0]['content']", "c if isinstance(c, str) else c[0]['content']"))
    assert not found(reward_funcs=["get_soft_overlong_punishment"])


def test_a_missing_package_counts_only_where_the_run_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    job = text_job(reward_funcs=["accuracy_reward"])
    assert text_findings(job)["reward-needs-package"].help == "pip install math-verify"
    assert not text_findings(job, probe_text(job, is_here=False)[0])


def test_a_reward_model_needs_a_weight_too():
    assert not found(reward_weights=[1.0])
    assert list(found(reward_weights=[1.0], reward_model_name_or_path="judge")) == ["reward-weights-mismatch"]


def test_a_template_that_opens_the_thinking():
    pattern = "def score(completions, **kwargs): return [re.match('^<think>.*</think>', TEXT) for c in completions]"
    assert not found_for(pattern)
    write_tokenizer(chat_template=TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}")
    assert list(found()) == list(found_for(pattern)) == ["template-prefills-think"]
    assert not found_for(pattern.replace("TEXT", "'<think>' + c"))
    assert not found(reward_funcs=["get_soft_overlong_punishment"])


@pytest.mark.parametrize(("switches", "thinks"), [({}, True), ({"enable_thinking": False}, False)])
def test_a_model_that_writes_the_tag_itself_thinks_unless_it_is_told_not_to(switches, thinks):
    empty_thought = "{% if not add_generation_prompt or enable_thinking is false %}<think> </think>{% endif %}"
    write_tokenizer(chat_template=TEMPLATE + empty_thought)
    keys = {"chat_template_kwargs": switches, "reward_funcs": ["get_soft_overlong_punishment"]}
    assert probe_text(text_job(**keys), is_here=True)[0].tokenizer.thinks == thinks
    assert not found(max_completion_length=64, **keys)


def test_too_few_tokens_to_reason_in():
    assert list(found(max_completion_length=64)) == ["reasoning-cut-short"]
    assert not found(max_completion_length=64, reward_funcs=["get_soft_overlong_punishment"])


@pytest.mark.stack
@pytest.mark.parametrize("name", ["think_format_reward", "accuracy_reward", "reasoning_accuracy_reward"])
def test_the_table_agrees_with_the_installed_source(name):
    import trl.rewards

    read = reward_of(name, ast.parse(inspect.getsource(getattr(trl.rewards, name))).body[0])
    known = BUILT_IN_REWARDS[name]
    assert set(read.required) == {"completions", *known.required}
    assert (read.reads_messages, read.expects_think_tag) == (known.reads_messages, known.expects_think_tag)
