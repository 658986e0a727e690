from dataclasses import replace

import pytest

from grpo_launch.facts.text import Text, Token, Tokenizer
from grpo_launch.findings import Severity
from tests.planning import make_facts, plan_of, problems
from tests.text_builders import IDS, TEMPLATE, chat, enter_project, found, write, write_rows, write_tokenizer

OTHER_TURN_END = TEMPLATE.replace("<eos>", "<end>")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize("trl", ["0.21.0", "0.26.2", "1.9.2", "1.20.0"])
def test_a_healthy_recipe_with_a_padded_embedding_is_quiet(trl):
    assert not found(trl, vocab_size=64)


def test_a_prompt_with_an_id_past_the_embedding():
    write_rows([chat()] * 15 + [chat(word="rare")])
    finding = found(vocab_size=9)["tokenizer-exceeds-embedding"]
    assert finding.severity is Severity.ERROR
    assert "embeds only 9, and a prompt of the train split holds the id 9" in finding.message


def test_unused_tokens_past_the_embedding_refuse_nothing():
    assert found(vocab_size=9)["tokenizer-exceeds-embedding"].severity is Severity.WARNING
    write_tokenizer(added_tokens_decoder={"10": {"content": "<image>"}})
    assert found()["tokenizer-exceeds-embedding"].severity is Severity.NOTE


def test_a_new_pad_token_needs_an_embedding():
    write_tokenizer(pad_token="[PAD]")
    assert "the pad token has the id 10" in found()["tokenizer-exceeds-embedding"].message


@pytest.mark.parametrize(
    "arguments",
    [{"stop_token_ids": [2, 77]}, {"logit_bias": {"77": -1}}, {"bad_words_ids": [[77]]}, {"pad_token_id": 77}],
)
def test_token_ids_in_the_recipe(arguments):
    assert found(generation_kwargs=arguments)["token-id-out-of-vocabulary"].severity is Severity.ERROR
    assert found(generation_kwargs=arguments, vocab_size=78)["token-id-out-of-vocabulary"].severity is Severity.WARNING


def test_other_numbers_are_no_token_ids():
    assert not found(generation_kwargs={"stop_token_ids": [9], "min_tokens": 500, "logit_bias": {"9": 100}})


def test_a_missing_pad_token_matters_before_eos_stands_in():
    write_tokenizer(pad_token=None)
    assert "no-pad-token" in found("0.16.1")
    assert "no-pad-token" not in found("0.17.0")


def test_a_missing_eos_token_unless_the_class_may_have_one():
    write_tokenizer(eos_token=None)
    assert "no-eos-token" in found()
    write_tokenizer(eos_token=None, tokenizer_class="CustomTokenizer")
    assert not found()
    write_tokenizer(eos_token=None)
    write("model/special_tokens_map.json", '{"eos_token": {"content": "<eos>"}}')
    assert not found()


def test_two_bos_tokens_while_vllm_is_fed_text():
    write_tokenizer(adds_bos=True, chat_template="{{ bos_token }} " + TEMPLATE)
    assert list(found("0.24.0")) == ["double-bos"]
    assert not found("0.25.1")


def test_two_bos_tokens_in_a_plain_prompt():
    write_tokenizer(adds_bos=True)
    write_rows([{"prompt": "<bos> word"}] * 16)
    assert ["double-bos" in found(trl) for trl in ("1.20.0", "1.21.0")] == [True, False]


def test_a_turn_that_ends_on_no_eos_token():
    write_tokenizer(chat_template=OTHER_TURN_END)
    assert "<end>" in found("1.9.2")["turn-end-does-not-stop"].message
    assert not found("1.9.2", generation_kwargs={"stop_token_ids": [IDS["<end>"]]})
    assert not found("1.20.0")
    write_rows([{"prompt": "word"}] * 16)
    assert "turn-end-does-not-stop" not in found("1.9.2")


def test_a_turn_end_that_only_the_generation_config_lists():
    write_tokenizer(chat_template=OTHER_TURN_END, generation_eos=[IDS["<eos>"], IDS["<end>"]])
    assert not found("1.9.2")
    assert list(found("1.9.2", use_vllm=False)) == ["turn-end-does-not-stop"]
    assert list(found("1.9.2", mask_truncated_completions=True)) == ["finished-completions-masked"]
    assert not found("1.14.2", mask_truncated_completions=True, use_vllm=False)


def test_only_chats_need_a_template():
    write_tokenizer(chat_template=None)
    assert list(found()) == ["no-chat-template"]
    write_rows([{"prompt": "word"}] * 16)
    assert "no-chat-template" not in found()


def test_a_template_that_rejects_one_row():
    write_tokenizer(
        chat_template="{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        + TEMPLATE
    )
    assert not found()
    write_rows([chat()] * 300 + [{"prompt": [{"role": "system", "content": "word"}]}])
    assert (
        "1 prompt of the train split, first in row 301: TemplateError: No system role"
        in found()["chat-template-fails"].message
    )


@pytest.mark.parametrize(("eos_ids", "is_foreign"), [((151645, 200002), True), ((151645, 151643), False)])
def test_the_models_own_stop_ids(eos_ids, is_foreign):
    tokenizer = Tokenizer(151668, 151642, eos=Token("<eos>", 151645), generation_eos_ids=eos_ids)
    plan = plan_of(replace(make_facts(), text=Text(100, 100, tokenizer=tokenizer)))
    assert ("token-id-out-of-vocabulary" in problems(plan)) is is_foreign
