"""The same facts from a script's own objects: a transformers tokenizer or processor, datasets, reward callables."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import chain
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.data.prompts import (
    IMAGE_COLUMNS,
    SAMPLE_ROWS,
    Chat,
    Codec,
    Convention,
    Ending,
    Failure,
    Progress,
    Row,
    convention_of,
    scan_split,
)
from grpo_launch.data.rewards import Function, built_in_reward, reward_of
from grpo_launch.data.tokenizer import token_ids
from grpo_launch.data.turns import with_turns
from grpo_launch.facts.text import Data, Reward, Split, Text, Token, Tokenizer
from grpo_launch.findings import Place
from grpo_launch.upstream.trl_text import BUILT_IN_REWARDS


def live_text(
    job: Job,
    *,
    processing_class: Any,
    train_dataset: Any,
    eval_dataset: Any = None,
    reward_funcs: Any = None,
    eos_token_id: Any = None,
    progress: Progress | None = None,
) -> Text:
    """The arguments are GRPOTrainer's, and the model's `generation_config.eos_token_id`. None stands for not known."""
    convention = convention_of(job)
    codec = tokenizer = data = rewards = None
    if processing_class is not None:
        codec = live_codec(processing_class, convention)
        tokenizer = _facts(_tokenizer_in(processing_class), codec, eos_token_id)
    if train_dataset is not None:
        train = _scan("train", [train_dataset], codec, convention, progress)
        evaluation = None
        if eval_dataset is not None:
            datasets = list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
            evaluation = _scan("evaluation", datasets, codec, convention, progress)
        data = Data(
            "the script's dataset", None, (), train, evaluation, is_streamed=not isinstance(train_dataset, Sized)
        )
    if reward_funcs is not None:
        rewards = tuple(map(live_reward, reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]))
    return Text.of(tokenizer, data, rewards)


def live_codec(processing_class: Any, convention: Convention) -> Codec:
    tokenizer = _tokenizer_in(processing_class)
    renderer = tokenizer if tokenizer.chat_template else processing_class

    def encode(texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        ids: list[list[int]] = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        return ids

    def render(chat: Chat) -> str | Failure:
        ending = {
            "add_generation_prompt": chat.ending is Ending.OPEN,
            "continue_final_message": chat.ending is Ending.CONTINUE,
        }
        try:
            return str(
                renderer.apply_chat_template(chat.messages, tokenize=False, **ending, **convention.template_kwargs)
            )
        except Exception as error:  # a template can raise anything
            return Failure(f"{type(error).__name__}: {error}")

    def render_all(chats: Sequence[Chat]) -> list[str | Failure]:
        return [render(chat) for chat in chats]

    return Codec(encode, render_all if renderer.chat_template else None, tokenizer.bos_token_id)


def live_reward(function: Any) -> Reward:
    name = function if isinstance(function, str) else str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, str) or hasattr(function, "forward"):  # a reward model
        return Reward(name)
    if name in BUILT_IN_REWARDS and getattr(function, "__module__", "").startswith("trl."):
        return built_in_reward(name, is_here=True)
    try:
        # Not the signature of what a decorator wraps: TRL calls the wrapper, which may supply arguments itself.
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return Reward(name)
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    return _from_source(name, function) or Reward(
        name,
        required=tuple(one.name for one in named if one.default is one.empty),
        accepted=None if takes_any else tuple(one.name for one in named),
    )


def _from_source(name: str, function: Any) -> Reward | None:
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__") or name == "<lambda>":
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    place = Place(function.__code__.co_filename, function.__code__.co_firstlineno)
    return reward_of(name, definition, place) if isinstance(definition, Function) else None


def _tokenizer_in(processing_class: Any) -> Any:
    return processing_class if hasattr(processing_class, "get_added_vocab") else processing_class.tokenizer


def _facts(tokenizer: Any, codec: Codec, eos_token_id: Any) -> Tokenizer:
    def token(role: str) -> Token | None:
        number = getattr(tokenizer, f"{role}_token_id")
        return None if number is None else Token(str(getattr(tokenizer, f"{role}_token")), number)

    added = {number: text for text, number in tokenizer.get_added_vocab().items()}
    facts = Tokenizer(
        largest_id=max([tokenizer.vocab_size - 1, *added]),
        largest_ordinary_id=tokenizer.vocab_size - 1,
        pad=token("pad"),
        bos=token("bos"),
        eos=token("eos"),
        generation_eos_ids=token_ids(eos_token_id),
    )
    return with_turns(facts, codec, added)


def _scan(
    name: str, datasets: list[Any], codec: Codec | None, convention: Convention, progress: Progress | None
) -> Split:
    if all(map(_has_row_numbers, datasets)):
        return scan_split(name, chain.from_iterable(map(_rows, datasets)), codec, convention, progress=progress)
    # Nothing tells a stream that starts afresh from one that hands out each row once, so none is read.
    columns = tuple(getattr(datasets[0], "column_names", None) or ())
    has_images = convention.reads_images and not set(columns).isdisjoint(IMAGE_COLUMNS)
    return Split(name, rows=0, columns=columns, is_sample=True, has_images=has_images)


def _has_row_numbers(dataset: Any) -> bool:
    """torch's IterableDataset may have a length, and inherits a `__getitem__` that raises."""
    is_a_stream = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not is_a_stream


def _rows(dataset: Any) -> Iterable[Row]:
    """Only the prompts where it can: other columns may be images, which take long to decode."""
    columns = getattr(dataset, "column_names", None) or ()
    if "prompt" not in columns or getattr(dataset, "format", {}).get("type") is not None:
        return (dataset[number] for number in range(len(dataset)))  # as the sampler asks for them
    blank = {name: True if name in IMAGE_COLUMNS else None for name in columns}
    batches = dataset.select_columns(["prompt"]).iter(SAMPLE_ROWS)
    return ({**blank, "prompt": prompt} for batch in batches for prompt in batch["prompt"])
