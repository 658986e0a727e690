"""The same facts from a script's own objects: a transformers tokenizer or processor, datasets, reward callables."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.data.errors import UnreadError
from grpo_launch.data.image_headers import IMAGE_COLUMNS, with_headers
from grpo_launch.data.images import image_parts, image_processor_of
from grpo_launch.data.prompts import (
    SAMPLE_ROWS,
    Chat,
    Codec,
    Convention,
    Ending,
    Failure,
    Row,
    convention_of,
    scan_split,
)
from grpo_launch.data.rewards import Function, built_in_reward, reward_of
from grpo_launch.data.tokenizer import find_tokenizer, open_image_processor, token_ids
from grpo_launch.data.turns import with_turns
from grpo_launch.errors import InputError
from grpo_launch.facts.model import Model
from grpo_launch.facts.text import Data, Reward, Split, Text, Token, Tokenizer
from grpo_launch.findings import Place
from grpo_launch.models.hub import Repository
from grpo_launch.models.image_processors import ImageProcessor
from grpo_launch.upstream.trl import BUILT_IN_REWARDS


def live_text(
    job: Job,
    *,
    processing_class: Any,
    train_dataset: Any,
    eval_dataset: Any = None,
    reward_funcs: Any = None,
    eos_token_id: Any = None,
    model: Model | None = None,
    convention: Convention | None = None,
) -> Text:
    """The arguments are the trainer's, and the model's `generation_config.eos_token_id`. None stands for not known."""
    convention = convention or convention_of(job)
    codec = tokenizer = data = rewards = None
    if processing_class is not None:
        codec = live_codec(processing_class, convention)
        if model and model.has_vision:
            codec = _with_images(codec, job, model, processing_class)
        tokenizer = _facts(tokenizer_in(processing_class), codec, eos_token_id)
    if train_dataset is not None:
        train = _scan("train", [train_dataset], codec, convention)
        evaluation = None
        if eval_dataset is not None:
            datasets = list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
            evaluation = _scan("evaluation", datasets, codec, convention)
        data = Data(
            "the script's dataset", None, (), train, evaluation, is_streamed=not isinstance(train_dataset, Sized)
        )
    if reward_funcs is not None:
        rewards = tuple(map(live_reward, reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]))
    return Text.of(tokenizer, data, rewards)


def live_codec(processing_class: Any, convention: Convention) -> Codec:
    tokenizer = tokenizer_in(processing_class)
    of_text = tokenizer if tokenizer.chat_template else processing_class
    of_images = processing_class if processing_class.chat_template else tokenizer

    def encode(texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        ids: list[list[int]] = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        return ids

    def render(chat: Chat) -> str | Failure:
        ending = {
            "add_generation_prompt": chat.ending is Ending.OPEN,
            "continue_final_message": chat.ending is Ending.CONTINUE,
        }
        renderer = of_images if image_parts(chat.messages) else of_text
        try:
            return str(
                renderer.apply_chat_template(chat.messages, tokenize=False, **ending, **convention.template_kwargs)
            )
        except Exception as error:  # a template can raise anything
            return Failure(f"{type(error).__name__}: {error}")

    def render_all(chats: Sequence[Chat]) -> list[str | Failure]:
        return [render(chat) for chat in chats]

    return Codec(encode, render_all if of_text.chat_template else None, tokenizer.bos_token_id)


def _with_images(codec: Codec, job: Job, model: Model, processor: Any) -> Codec:
    if not hasattr(processor, "image_processor"):
        return codec
    own = image_processor_of(model.model_type, vars(processor), processor.image_processor.to_dict())
    return replace(codec, images=own, engine_images=_in_the_files(model) if job.engine else None)


def _in_the_files(model: Model) -> ImageProcessor | None:
    with suppress(InputError, UnreadError, OSError):
        return open_image_processor(find_tokenizer(Repository(model.name, None)))
    return None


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
    if name == "<lambda>" or not (definition := syntax_tree_of(function)):
        return None
    return reward_of(name, definition, Place(function.__code__.co_filename, function.__code__.co_firstlineno))


def tokenizer_in(processing_class: Any) -> Any:
    return processing_class if hasattr(processing_class, "get_added_vocab") else processing_class.tokenizer


def syntax_tree_of(function: Any) -> Function | None:
    """None unless its source is at hand, and is what runs when it is called."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, ValueError):
        return None
    return definition if isinstance(definition, Function) else None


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


def _scan(name: str, datasets: list[Any], codec: Codec | None, convention: Convention) -> Split:
    if all(map(has_row_numbers, datasets)):
        return scan_split(name, chain.from_iterable(map(_rows, datasets)), codec, convention)
    # Nothing tells a stream that starts afresh from one that hands out each row once, so none is read.
    columns = tuple(getattr(datasets[0], "column_names", None) or ())
    has_images = convention.reads_images and not set(columns).isdisjoint(IMAGE_COLUMNS)
    return Split(name, rows=0, columns=columns, is_sample=True, has_images=has_images)


def has_row_numbers(dataset: Any) -> bool:
    """torch's IterableDataset may have a length, and inherits a `__getitem__` that raises."""
    is_a_stream = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not is_a_stream


def _rows(dataset: Any) -> Iterable[Row]:
    """Only the prompts and the images' headers where it can: decoding takes long."""
    columns = getattr(dataset, "column_names", None) or ()
    if "prompt" not in columns or getattr(dataset, "format", {}).get("type") is not None:
        return (with_headers(dataset[number]) for number in range(len(dataset)))  # as the sampler asks for them
    batches = dataset.select_columns(["prompt"]).iter(SAMPLE_ROWS)
    values: dict[str, Iterator[Any]] = {"prompt": (prompt for batch in batches for prompt in batch["prompt"])}
    values |= {name: _encoded_images(dataset, name) for name in IMAGE_COLUMNS if name in columns}
    blank = dict.fromkeys(columns)
    return (with_headers(blank | dict(zip(values, row, strict=True))) for row in zip(*values.values(), strict=True))


def _encoded_images(dataset: Any, column: str) -> Iterator[Any]:
    """Their bytes stay in the mapped file, of which only the pages with headers are then read."""
    import pyarrow

    def opened(value: Any) -> Any:
        if not value.is_valid:
            return None
        if isinstance(value, pyarrow.ListScalar):
            return [opened(image) for image in value.values]
        if isinstance(value, pyarrow.StructScalar):
            return {name: opened(inner) for name, inner in value.items()}
        is_bytes = pyarrow.types.is_binary(value.type) or pyarrow.types.is_large_binary(value.type)
        return pyarrow.BufferReader(value.as_buffer()) if is_bytes else value.as_py()

    for table in dataset.select_columns([column]).with_format("arrow").iter(SAMPLE_ROWS):
        yield from map(opened, table[column])
