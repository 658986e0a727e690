"""Files: where the caches lie, writing one so that nobody reads half of it, and the header of one with weights."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

LARGEST_SAFETENSORS_HEADER_BYTES = 100_000_000  # the format's own limit


def own_cache() -> Path:
    return _user_cache().expanduser() / "grpo-launch"


def huggingface_home() -> Path:
    """Where the Hub's libraries keep their files. Importing one to ask would cost more than the rest of a plan."""
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or _user_cache() / "huggingface"))


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def shown_path(path: str | Path) -> str:
    """Relative, if it lies in the working directory."""
    return os.path.relpath(path) if Path(path).absolute().is_relative_to(Path.cwd()) else str(path)


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            with suppress(OSError):  # a private file stays private
                shutil.copymode(path, partial)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_to_cache(path: Path, data: bytes) -> None:
    """Several launches may write one entry at once. Losing it costs only time, so it is not synced."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    draft.write_bytes(data)
    draft.replace(path)


def read_safetensors_header(stream: IO[bytes]) -> bytes:
    """Its JSON, which the weights follow. Raises ValueError."""
    length = int.from_bytes(stream.read(8), "little")
    if not 0 < length <= LARGEST_SAFETENSORS_HEADER_BYTES or len(text := stream.read(length)) < length:
        raise ValueError("it does not begin with a whole safetensors header")
    return text
