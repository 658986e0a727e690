import functools
import itertools
from dataclasses import replace

import pytest

from grpo_launch.data.live import live_reward, live_text
from tests.text_builders import chat, text_findings, text_job, text_of, write_rows


def needs_answer(completions, answer, scale=1, **kwargs):
    return [completion[0]["content"] == one for completion, one in zip(completions, answer, strict=True)]


@functools.wraps(needs_answer)
def supplies_answer(**kwargs):
    return needs_answer(answer=["4"], **kwargs)


class Grader:
    def __call__(self, prompts, completions):
        return [0] * len(prompts + completions)


@pytest.mark.parametrize(
    ("function", "required", "accepted"),
    [
        (needs_answer, ("completions", "answer"), None),
        (functools.partial(needs_answer, answer=["4"]), ("completions",), None),
        (supplies_answer, (), None),
        (lambda completions, **kwargs: completions, ("completions",), None),
        (Grader(), ("prompts", "completions"), ("prompts", "completions")),
        ("owner/reward-model", (), None),
    ],
)
def test_the_arguments_of_any_callable(function, required, accepted):
    reward = live_reward(function)
    assert (reward.required, reward.accepted) == (required, accepted)


def test_a_stream_is_judged_by_the_columns_that_it_declares():
    stream = type("Stream", (itertools.repeat,), {"column_names": ["prompt"]})(chat())
    text = live_text(text_job(), processing_class=None, train_dataset=stream, reward_funcs=needs_answer)
    assert set(text_findings(text_job(), text)) == {"streaming-without-max-steps", "reward-column-missing"}


@pytest.mark.stack
def test_live_objects_give_what_their_files_give():
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.rewards import think_format_reward

    rows = [chat(number, solution="4") for number in range(1, 30)]
    write_rows(rows)
    live = live_text(
        text_job(),
        processing_class=AutoTokenizer.from_pretrained("model"),
        train_dataset=Dataset.from_list(rows),
        reward_funcs=[think_format_reward],
        eos_token_id=2,
    )
    read = text_of()
    assert live.data.train == read.data.train
    assert replace(live, data=None) == replace(read, data=None)
