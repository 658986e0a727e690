"""The images of a split's rows: where they go in a chat, and what the model's processor makes of them."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from grpo_launch.data.image_headers import Header, is_image_part
from grpo_launch.facts.images import Image, Images, ResizedApart, RowImages, Size
from grpo_launch.facts.text import Flaw
from grpo_launch.models.families import family_of
from grpo_launch.models.image_processors import ImageProcessor, RejectedImageError, Settings
from grpo_launch.models.vision import Wrapper
from grpo_launch.units import plural

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
KEPT_ROWS = 64  # those with the most image tokens. A batch of more prompts is budgeted as if the rest were the last

Messages = Sequence[Mapping[str, Any]]


def image_processor_of(model_type: str, processor: Settings, image: Settings) -> ImageProcessor | None:
    """None where the family, or a setting, is not one whose tokens can be counted."""
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):  # settings that make no sense
        if isinstance(family := family_of(model_type), Wrapper) and image and image.get("do_resize", True):
            known = family.image_processor(processor, image)
            return known if known and known.process(Size(1000, 1000)).tokens > 0 else None
    return None


def column_images(row: Mapping[str, Any]) -> list[Header]:
    """As TRL picks them: `images` wins. The row holds headers."""
    if "images" in row:
        return row["images"] if isinstance(row["images"], list) else [Header()] * (row["images"] is not None)
    return [] if row.get("image") is None else [row["image"]]


def image_parts(messages: Messages) -> list[dict[str, Any]]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if is_image_part(part)]


def with_placeholders(messages: Messages, images: int) -> Messages:
    """TRL's prepare_multimodal_messages: all text becomes parts, and the images lead the user's first plain text."""
    prepared = []
    for message in messages:
        if isinstance(text := message.get("content"), str):
            leading = images if message["role"] == "user" else 0
            prepared.append({**message, "content": [{"type": "image"}] * leading + [{"type": "text", "text": text}]})
            images -= leading
        else:
            prepared.append(dict(message))
    return prepared


def mismatch(images: int, placeholders: int) -> str:
    return f"{plural(images, 'image')} and {plural(placeholders, 'placeholder')}"


class ImageTally:
    """`engine_processor` is vLLM's, where a script may have made the trainer's another."""

    def __init__(
        self,
        processor: ImageProcessor | None,
        engine_processor: ImageProcessor | None,
        flag: Callable[[Flaw, int, str], None],
    ) -> None:
        self._processor, self._engine_processor, self._flag = processor, engine_processor, flag
        self._heaviest: list[tuple[int, int, RowImages]] = []
        self._largest: RowImages | None = None
        self._resized_apart: ResizedApart | None = None
        self._are_counted = True

    def add(self, row: int, headers: Sequence[Header]) -> tuple[Image, ...]:
        """Nothing, unless all of the row's images can be counted."""
        if problem := next((header.problem for header in headers if header.problem), None):
            self._flag(Flaw.BAD_IMAGE, row, problem)
        elif absent := next((header.file for header in headers if header.file and not header.size), None):
            self._flag(Flaw.ABSENT_IMAGE, row, absent)
        images = tuple(image for header in headers if (image := self._processed(row, header.size)))
        if len(images) < len(headers):
            self._are_counted = False
            return ()
        counted = RowImages(row, images)
        keep = heapq.heappush if len(self._heaviest) < KEPT_ROWS else heapq.heappushpop
        keep(self._heaviest, (counted.tokens, -row, counted))
        largest = max(images, key=lambda image: image.tokens)
        if self._largest is None or largest.tokens > self._largest.tokens:
            self._largest = RowImages(row, (largest,))
        return images

    def result(self) -> Images | None:
        if self._largest is None:
            return None
        heaviest = tuple(row for *_, row in sorted(self._heaviest, reverse=True))
        return Images(heaviest, self._largest, self._are_counted, self._resized_apart)

    def _processed(self, row: int, size: Size | None) -> Image | None:
        if size is None or self._processor is None:
            return None
        try:
            image = self._processor.process(size)
            theirs = self._engine_processor.process(size) if self._engine_processor else image
        except RejectedImageError as error:
            self._flag(Flaw.BAD_IMAGE, row, f"it is {size}, and {error}")
            return None
        worst = self._resized_apart
        if abs(theirs.tokens - image.tokens) > (abs(worst.files_tokens - worst.script_tokens) if worst else 0):
            self._resized_apart = ResizedApart(row, size, image.tokens, theirs.tokens)
        return image
