"""An image's size from its header. Nothing is decoded."""

import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from grpo_launch.facts.images import Size

IMAGE_COLUMNS = ("image", "images")
PART_KEYS = ("image", "url", "path", "base64")  # under which a part of a message may hold its own image

_ORIENTATION = 0x0112  # EXIF's tag, which `datasets` and the processors apply
_QUARTER_TURNS = (5, 6, 7, 8)


class Header(NamedTuple):
    size: Size | None = None  # None: it is not on this machine, or `problem` says why not
    problem: str = ""
    file: str | None = None  # that it was looked for in


def with_headers(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row, with a header in place of each image."""
    changed = dict(row)
    if row.get("image") is not None:
        changed["image"] = header_of(row["image"])
    if isinstance(row.get("images"), list):
        changed["images"] = [header_of(image) for image in row["images"]]
    if isinstance(row.get("prompt"), list):
        changed["prompt"] = [_message_with_headers(message) for message in row["prompt"]]
    return changed


def files_of(value: Any) -> Iterator[str]:
    """Those in which the headers within a row were looked for."""
    if isinstance(value, Header):
        yield from [value.file] if value.file else []
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from files_of(inner)


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def header_of(image: Any) -> Header:
    """Of a PIL image, a file's name, or what `datasets` stores of either, whose bytes may be an open file."""
    if isinstance(image, PIL.Image.Image):
        return Header(_upright_size(image))
    content, name = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (None, image)
    is_a_file = not content and isinstance(name, str) and "://" not in name and "." in name[-6:]  # not base64
    file = str(Path(str(name)).absolute()) if is_a_file else None
    source = file or (io.BytesIO(content) if isinstance(content, bytes) else content)
    if source is None:
        return Header()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its size, which is what a plan reports
            with PIL.Image.open(source) as opened:
                return Header(_upright_size(opened), file=file)
    except FileNotFoundError:
        return Header(file=file)
    except PIL.UnidentifiedImageError:
        return Header(problem="it is in no format that Pillow reads", file=file)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        return Header(problem=str(error), file=file)


def _upright_size(image: PIL.Image.Image) -> Size:
    exif = PIL.Image.Image.getexif(image)  # a PNG's own method decodes it, to look behind its pixels
    return Size(*reversed(image.size) if exif.get(_ORIENTATION) in _QUARTER_TURNS else image.size)


def _message_with_headers(message: Any) -> Any:
    if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
        return message
    return {**message, "content": [_part_with_header(part) for part in message["content"]]}


def _part_with_header(part: Any) -> Any:
    held = [part[key] for key in PART_KEYS if part.get(key) is not None] if is_image_part(part) else []
    return {"type": "image", "image": header_of(held[0])} if held else part
