"""The names, shapes and dtypes in a safetensors checkpoint, without its weights."""

import json
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from grpo_launch.disk import LARGEST_SAFETENSORS_HEADER_BYTES, read_safetensors_header
from grpo_launch.errors import InputError
from grpo_launch.models.hub import TIMEOUT_SECONDS, Repository, is_offline

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # safetensors' name: "BF16"


def is_embedding(name: str) -> bool:
    return name.endswith(".weight") and name.split(".")[-2] in _EMBEDDINGS


def read_headers(repository: Repository, *, everything: bool) -> dict[str, Stored]:
    """Every shard's tensors, or only those of the embedding's shard. Empty if they cannot all be had.

    The Hub is asked when `everything` is needed or when this plan has had to ask it anyway; answers are kept on disk.
    """
    may_ask = not repository.folder and not is_offline() and (everything or repository.reached_hub)
    tensors: dict[str, Stored] = {}
    for shard in _shards(repository, everything=everything, may_ask=may_ask):
        header = _header(repository, shard, may_ask=may_ask)
        if not header:
            return {}
        tensors |= header
    return tensors


def _shards(repository: Repository, *, everything: bool, may_ask: bool) -> list[str]:
    if repository.file_at_hand(_SINGLE_FILE):
        return [_SINGLE_FILE]
    try:
        index = repository.file(_INDEX) if may_ask else repository.file_at_hand(_INDEX)
        if not index:
            return [_SINGLE_FILE]
        weight_map = json.loads(index.read_bytes())["weight_map"]
        shards = {PurePosixPath(shard) for name, shard in weight_map.items() if everything or is_embedding(name)}
    except (InputError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return [] if any(shard.is_absolute() or ".." in shard.parts for shard in shards) else sorted(map(str, shards))


def _header(repository: Repository, shard: str, *, may_ask: bool) -> dict[str, Stored]:
    if path := repository.file_at_hand(shard):
        return _local_header(repository, path)
    note = repository.note_path(f"{shard}.header")
    try:
        if note and note.is_file():
            return _parse(note.read_bytes())
        text = _fetch(repository, shard) if may_ask else None
        if text is None:
            return {}
        header = _parse(text)
    except (OSError, ValueError):
        return {}
    repository.keep_note(f"{shard}.header", text.decode())
    return header


def _local_header(repository: Repository, path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            if file.read(len(b"version https://git-lfs")) == b"version https://git-lfs":
                raise repository.error(
                    f"has a Git LFS pointer in place of {path.name}", "Run `git lfs pull` in its folder."
                )
            file.seek(0)
            return _parse(read_safetensors_header(file))
    except (OSError, ValueError) as error:
        raise repository.error(f"has an unreadable {path.name}: {error}", "Download or copy it again.") from None


def _fetch(repository: Repository, shard: str) -> bytes | None:
    """Streamed, so that a server that ignores the range still sends no weights."""
    from huggingface_hub import get_token

    request = Request(repository.url(shard), headers={"Range": f"bytes=0-{LARGEST_SAFETENSORS_HEADER_BYTES}"})
    if token := repository.token or get_token():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return read_safetensors_header(response)
    except HTTPError as error:
        error.close()
        return b"{}" if error.code == 404 else None  # a checkpoint in another format is not asked about again
    except HTTPException:
        return None


def _parse(text: bytes) -> dict[str, Stored]:
    entries: Any = json.loads(text)
    try:
        return {
            name: Stored(tuple(map(int, entry["shape"])), str(entry["dtype"]))
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError("its header does not list tensors") from None
