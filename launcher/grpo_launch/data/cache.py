"""Results kept on disk, each under a key that changes with anything it was computed from."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from pydantic import TypeAdapter

from grpo_launch.disk import own_cache, write_to_cache
from grpo_launch.facts.text import Data, Tokenizer

KEPT_ENTRIES = 200

# A second write within one tick of the file system's clock leaves a file's times as they were.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


@dataclass(frozen=True)
class Reading:
    tokenizer: Tokenizer | None
    data: Data | None
    only_on: date | None = None  # for a template that writes the date


class Entry:
    """Make it before reading the files: a change made meanwhile then leaves a result that no key leads to."""

    def __init__(self, settings: object, files: Iterable[Path]) -> None:
        package = Path(__file__).parents[1]
        own_code = sorted(path for folder in ("data", "facts", "models") for path in (package / folder).rglob("*.py"))
        self._path: Path | None = None
        with contextlib.suppress(OSError, RuntimeError):  # a file that is gone, or no home folder
            stats = [file.stat() for file in (*files, *own_code)]
            if all(map(_has_settled, stats)):
                identities = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
                key = hashlib.sha256(ascii((settings, identities)).encode()).hexdigest()
                self._path = own_cache() / "text" / f"{key}.json"

    def load(self) -> Reading | None:
        if self._path is None:
            return None
        try:
            checksum, _, body = self._path.read_bytes().partition(b"\n")
            reading = TypeAdapter(Reading).validate_json(body) if checksum == _checksum(body) else None
        except (OSError, ValueError):
            return None
        return reading if reading and reading.only_on in (None, date.today()) else None

    def store(self, reading: Reading) -> None:
        if self._path is None:
            return
        with contextlib.suppress(OSError, ValueError):  # a read-only home, or a file name that is not UTF-8
            body = TypeAdapter(Reading).dump_json(reading)
            write_to_cache(self._path, _checksum(body) + b"\n" + body)
            for old in sorted(self._path.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[KEPT_ENTRIES:]:
                old.unlink()


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _has_settled(stat: os.stat_result) -> bool:
    tick_ns = _FINE_TICK_NS if stat.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    return abs(time.time_ns() - stat.st_ctime_ns) > tick_ns
