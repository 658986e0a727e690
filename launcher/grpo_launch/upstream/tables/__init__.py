"""Tables made from released wheels by scripts/generate_stack_tables.py. Never edit the JSON files by hand.

Each maps a release to what changed since the release before it; null marks what is gone.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

FOLDER = Path(__file__).parent


@cache
def releases_in(table: str) -> tuple[Version, ...]:
    """Oldest first."""
    return tuple(Version(release) for release in _changes(table))


def changes_in(table: str) -> Iterator[tuple[Version, Mapping[str, Any]]]:
    return zip(releases_in(table), _changes(table).values(), strict=True)


def entries_at(table: str, version: Version) -> Mapping[str, Any]:
    """The entries of the newest release that is not newer than `version`, or else of the oldest."""
    return _entries_after(table, max(1, bisect_right(releases_in(table), version)))


@cache
def _entries_after(table: str, count: int) -> Mapping[str, Any]:
    entries: dict[str, Any] = {}
    for changes in list(_changes(table).values())[:count]:
        entries |= changes
    return {name: entry for name, entry in entries.items() if entry is not None}


@cache
def _changes(table: str) -> Mapping[str, Mapping[str, Any]]:
    return dict(json.loads((FOLDER / f"{table}.json").read_text(encoding="utf-8")))
