"""From rows to a `Split`: what its prompts are, and how long TRL would make them. It keeps no row."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.data.counting import Count, Encode, count_whole_texts
from grpo_launch.data.image_headers import IMAGE_COLUMNS, Header
from grpo_launch.data.images import ImageTally, column_images, image_parts, mismatch, with_placeholders
from grpo_launch.data.words import WordByWord
from grpo_launch.facts.images import Image
from grpo_launch.facts.text import Flaw, FlawedRows, Split
from grpo_launch.models.image_processors import ImageProcessor
from grpo_launch.upstream import trl

Row = Mapping[str, Any]
Progress = Callable[[int], None]  # told how many rows have been read so far

BATCH_ROWS = 256
BATCH_CHARACTERS = 250_000  # a tokenizer needs about a hundred bytes for each token that it holds
SAMPLE_ROWS = 1000  # enough to learn the columns and the format of data that cannot be read to its end

_ROLES = ("system", "user", "assistant")
_SPELLED_OUT_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class Ending(str, Enum):
    OPEN = "open"  # add_generation_prompt
    CONTINUE = "continue"  # continue_final_message
    CLOSED = "closed"


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    ending: Ending


class Failure(NamedTuple):
    reason: str


@dataclass(frozen=True)
class Codec:
    """A tokenizer, whether read from files or alive in a script."""

    encode: Encode
    render: Callable[[Sequence[Chat]], Sequence[str | Failure]] | None  # None: it has no chat template
    bos_id: int | None = None
    is_thread_safe: bool = False
    words_stand_alone: bool = False
    images: ImageProcessor | None = None
    engine_images: ImageProcessor | None = None  # that of the model's files, where `images` is a script's own


@dataclass(frozen=True)
class Convention:
    """What this release, with these settings, does to a prompt on its way to the engine."""

    last_role_decides: bool = False
    chats_get_special_tokens: bool = False
    text_gets_special_tokens: bool = True
    reads_images: bool = True
    reads_lists_of_images: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def convention_of(job: Job) -> Convention:
    has, engine = job.stack.has, job.engine
    kwargs = job.value("chat_template_kwargs")
    if engine and engine.mode is EngineMode.COLOCATE and has(trl.COLOCATED_ENGINE_MISSES_TEMPLATE_KWARGS):
        kwargs = None
    return Convention(
        last_role_decides=has(trl.LAST_ROLE_DECIDES_THE_ENDING),
        chats_get_special_tokens=engine is not None and has(trl.ENGINE_IS_FED_RENDERED_TEXT),
        text_gets_special_tokens=engine is not None or has(trl.PLAIN_PROMPTS_GET_SPECIAL_TOKENS),
        reads_images=has(trl.READS_IMAGE_COLUMNS),
        reads_lists_of_images=has(trl.READS_LISTS_OF_IMAGES),
        template_kwargs=kwargs if isinstance(kwargs, Mapping) else {},
    )


def scan_split(
    name: str,
    rows: Iterable[Row],
    codec: Codec | None,
    convention: Convention,
    *,
    row_limit: int | None = None,
    progress: Progress | None = None,
) -> Split:
    """The rows hold headers in place of images. Without a codec, or if `row_limit` stops it, it has no lengths."""
    tally = _Tally(convention, codec)
    remaining = iter(rows)
    batches = tally.batches(islice(remaining, row_limit))
    for batch, measures in _measured(batches, codec, convention):
        tally.add_measures(batch, measures)
        if progress:
            progress(tally.rows)
    return tally.split(name, is_sample=next(remaining, None) is not None)


class _Prompt(NamedTuple):
    row: int
    content: str | Chat
    images: tuple[Image, ...] = ()


class _Measures(NamedTuple):
    tokens: Mapping[int, int | Failure] = {}  # by row
    largest_id: int | None = None
    doubles_bos: bool = False
    placeholders: Mapping[int, int] = {}  # in the text of each row that has images


def _measured(
    batches: Iterable[list[_Prompt]], codec: Codec | None, convention: Convention
) -> Iterator[tuple[list[_Prompt], _Measures]]:
    if codec is None:
        yield from ((batch, _Measures()) for batch in batches)
        return
    count = WordByWord(codec.encode) if codec.words_stand_alone else partial(count_whole_texts, codec.encode)
    if not codec.is_thread_safe:
        yield from ((batch, _measure(batch, codec, count, convention)) for batch in batches)
        return
    # One batch is read while a second is rendered and a third encoded.
    with ThreadPoolExecutor(max_workers=2) as pool:
        pending: deque[tuple[list[_Prompt], Future[_Measures]]] = deque()
        for batch in batches:
            pending.append((batch, pool.submit(_measure, batch, codec, count, convention)))
            if len(pending) > 2:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


def _measure(batch: list[_Prompt], codec: Codec, count: Count, convention: Convention) -> _Measures:
    plain = {row: content for row, content, _ in batch if isinstance(content, str)}
    chats = {row: content for row, content, _ in batch if isinstance(content, Chat)}
    rendered = dict(zip(chats, codec.render(list(chats.values())), strict=True)) if chats and codec.render else {}
    spelled_out = {row: text for row, text in rendered.items() if isinstance(text, str)}
    tokens: dict[int, int | Failure] = {row: text for row, text in rendered.items() if isinstance(text, Failure)}
    largest_id, doubles_bos = None, False
    placeholders = {}
    for row, _, images in batch:
        texts = plain if row in plain else spelled_out
        if images and codec.images and row in texts:
            placeholder, margin = codec.images.placeholder, codec.images.margin
            placeholders[row] = texts[row].count(placeholder)
            texts[row] = texts[row].replace(placeholder, margin + placeholder + margin)
    for texts, add_special_tokens in (
        (plain, convention.text_gets_special_tokens),
        (spelled_out, convention.chats_get_special_tokens),
    ):
        if texts:
            counts = count(list(texts.values()), add_special_tokens)
            tokens.update(zip(texts, counts.tokens, strict=True))
            largest_id = max(largest_id or 0, counts.largest_id)
            doubles_bos |= codec.bos_id in counts.doubled_first_ids
    return _Measures(tokens, largest_id, doubles_bos, placeholders)


class _Tally:
    def __init__(self, convention: Convention, codec: Codec | None) -> None:
        self.convention = convention
        self.images = ImageTally(codec.images if codec else None, codec.engine_images if codec else None, self._flag)
        self.rows = self.text_prompts = self.chat_prompts = self.chats_as_text = 0
        self.columns: dict[str, Any] = {}
        self.flawed: dict[Flaw, FlawedRows] = {}
        self.prompts_by_tokens: Counter[int] = Counter()
        self.largest_token_id: int | None = None
        self.has_images = self.doubles_bos = False
        self.measured_all = True

    def batches(self, rows: Iterable[Row]) -> Iterator[list[_Prompt]]:
        batch: list[_Prompt] = []
        characters = 0
        for row in rows:
            if (content := self._read(row)) is not None:
                batch.append(self._with_images(content, row))
                characters += _characters(content)
            if self.rows % BATCH_ROWS == 0 or characters > BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def add_measures(self, batch: list[_Prompt], measures: _Measures) -> None:
        for row, _, images in batch:
            tokens = measures.tokens.get(row)
            if not isinstance(tokens, int):
                self.measured_all = False
                if tokens is not None:
                    self._flag(Flaw.TEMPLATE, row, tokens.reason)
                continue
            if not tokens:
                self._flag(Flaw.EMPTY, row)
            if (placeholders := measures.placeholders.get(row, 0)) != len(images):
                self._flag(
                    Flaw.PLACEHOLDERS, row, f"{mismatch(len(images), placeholders)} in the text that the model is given"
                )
            self.prompts_by_tokens[tokens + sum(image.tokens - 1 for image in images)] += 1
        if measures.largest_id is not None:
            self.largest_token_id = max(self.largest_token_id or 0, measures.largest_id)
        self.doubles_bos |= measures.doubles_bos

    def split(self, name: str, is_sample: bool) -> Split:
        return Split(
            name=name,
            rows=self.rows,
            columns=tuple(self.columns),
            is_sample=is_sample,
            text_prompts=self.text_prompts,
            chat_prompts=self.chat_prompts,
            chats_as_text=self.chats_as_text,
            flawed=tuple(self.flawed.values()) if "prompt" in self.columns else (),
            has_images=self.has_images and self.convention.reads_images,
            images=self.images.result(),
            prompts_by_tokens=dict(self.prompts_by_tokens) if self.measured_all and not is_sample else {},
            largest_token_id=self.largest_token_id,
            doubles_bos=self.doubles_bos,
        )

    def _read(self, row: Row) -> str | Chat | None:
        self.rows += 1
        if not row.keys() <= self.columns.keys():
            self.columns.update(dict.fromkeys(row))
        self.has_images = self.has_images or any(row.get(name) not in (None, []) for name in IMAGE_COLUMNS)
        prompt = row.get("prompt")
        if isinstance(prompt, str):
            self.text_prompts += 1
            self.chats_as_text += _SPELLED_OUT_CHAT.fullmatch(prompt) is not None
            return prompt
        if prompt is None:
            self._flag(Flaw.NULL, self.rows)
        elif isinstance(prompt, list) and not prompt:
            self._flag(Flaw.EMPTY, self.rows)
        elif isinstance(prompt, list) and all(map(_is_message, prompt)):
            return self._read_chat(prompt)
        else:
            self._flag(Flaw.NOT_A_PROMPT, self.rows, _shape(prompt))
        return None

    def _read_chat(self, messages: list[dict[str, Any]]) -> Chat | None:
        self.chat_prompts += 1
        if misspelt := [message["role"] for message in messages if _is_misspelt(message["role"])]:
            self._flag(Flaw.MISSPELT_ROLE, self.rows, misspelt[0])
        last_role = messages[-1]["role"]
        if not self.convention.last_role_decides or last_role == "user":
            return Chat(messages, Ending.OPEN)
        if last_role == "assistant":
            return Chat(messages, Ending.CONTINUE)
        self._flag(Flaw.LAST_ROLE, self.rows, f"the role {last_role[:40]!r} last")
        return None

    def _with_images(self, content: str | Chat, row: Row) -> _Prompt:
        if not self.convention.reads_images:
            return _Prompt(self.rows, content)
        headers = column_images(row)
        if headers and "images" in row and not self.convention.reads_lists_of_images:
            headers = [Header()]
        elif isinstance(content, Chat):
            if headers:
                content = content._replace(messages=with_placeholders(content.messages, len(headers)))
            parts = image_parts(content.messages)
            own = [part["image"] for part in parts if isinstance(part.get("image"), Header)]
            self.has_images |= bool(parts)
            if len(parts) - len(own) != len(headers):
                self._flag(Flaw.PLACEHOLDERS, self.rows, mismatch(len(headers), len(parts) - len(own)))
                return _Prompt(self.rows, content)
            headers = [*headers, *own]
        return _Prompt(self.rows, content, self.images.add(self.rows, headers) if headers else ())

    def _flag(self, flaw: Flaw, row: int, detail: str = "") -> None:
        known = self.flawed.get(flaw, FlawedRows(flaw, 0, row, detail))
        self.flawed[flaw] = replace(known, count=known.count + 1)


def _characters(content: str | Chat) -> int:
    if isinstance(content, str):
        return len(content)
    return sum(len(str(message.get("content"))) for message in content.messages)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return value["role"] != "user" or value.get("content") is not None  # an assistant may only call a tool


def _is_misspelt(role: str) -> bool:
    return role not in _ROLES and unicodedata.normalize("NFKC", role).strip(" .:").lower() in _ROLES


def _shape(value: Any) -> str:
    if isinstance(value, list):
        return f"a list that starts with {_shape(value[0])}" if value else "an empty list"
    if isinstance(value, dict):
        return f"an object with the keys {', '.join(map(str, islice(value, 5)))}"
    return "text" if isinstance(value, str) else "a number" if isinstance(value, int | float) else type(value).__name__
