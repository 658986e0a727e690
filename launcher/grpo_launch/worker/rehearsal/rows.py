"""Chooses the rows that are most likely to break a reward: the longest, and the first with each sort of value."""

import io
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MOST_ROWS = 12
MOST_SCANNED = 100_000
MOST_SCANNED_SLOWLY = 1_000  # of a stream, or of rows with images
MOST_CATEGORIES = 4  # a column with so few values may say which task a row belongs to


@dataclass(frozen=True)
class Row:
    index: int | None
    chosen_for: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Selection:
    rows: list[Row]  # the first row comes first
    longest: Row
    scanned: int
    is_whole: bool
    can_be_read_again: bool = False  # a stream may not


def select(dataset: Any) -> Selection:
    is_table = isinstance(dataset, sys.modules["datasets"].Dataset)
    read = None if is_table else list(itertools.islice(_rows_of(dataset), MOST_SCANNED_SLOWLY))
    sorts: dict[str, int] = {}
    categories: dict[str, dict[str, int]] = defaultdict(dict)
    longest, index = ((0, 0), 0), 0
    for index, row in enumerate(_stored_rows(dataset) if read is None else read):
        longest = max(longest, (_size(row), -index))
        for column, value in row.items():
            sorts.setdefault(f"{column} is {_sort_of(value)}", index)
            if isinstance(value, str | bool) and len(categories[column]) <= MOST_CATEGORIES:
                categories[column].setdefault(f"{column} is {value!r:.40}", index)
    reasons = {-longest[1]: "the longest prompt"} | {0: "the first row"}
    few = [pair for seen in categories.values() if len(seen) <= MOST_CATEGORIES for pair in seen.items()]
    for reason, first in [*sorts.items(), *few]:
        reasons.setdefault(first, reason)
    chosen = sorted(list(reasons)[:MOST_ROWS], key=bool)
    rows = {each: Row(each, reasons[each], (dataset if read is None else read)[each]) for each in chosen}
    is_whole = index + 1 == len(dataset) if read is None else len(read) < MOST_SCANNED_SLOWLY
    return Selection(list(rows.values()), rows[-longest[1]], index + 1, is_whole, can_be_read_again=is_table)


def _rows_of(dataset: Any) -> Iterator[Any]:
    return (dataset[index] for index in range(len(dataset))) if hasattr(dataset, "__len__") else iter(dataset)


def _stored_rows(dataset: Any) -> Iterator[Any]:
    """With no image decoded and no transform applied."""
    has_images = not {"image", "images"}.isdisjoint(dataset.column_names)
    rows = (row for table in dataset.with_format("arrow").iter(250) for row in table.to_pylist())
    return itertools.islice(rows, MOST_SCANNED_SLOWLY if has_images else MOST_SCANNED)


def _size(row: dict[str, Any]) -> tuple[int, int]:
    """Pixels, then characters."""
    return sum(map(_pixels, row.get("images") or [row.get("image")])), len(str(row.get("prompt", "")))


def _pixels(image: Any) -> int:
    if isinstance(image, dict) and image.get("bytes"):
        from PIL import Image

        image = Image.open(io.BytesIO(image["bytes"]))  # reads only the header
    return int(getattr(image, "width", 0) * getattr(image, "height", 0))


def _sort_of(value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return str(value)
    if isinstance(value, str):
        if re.fullmatch(r"-?\d+", value):
            return "a whole number as text"
        return "a decimal as text" if re.fullmatch(r"-?\d*\.\d+", value) else "text" if value.strip() else "blank"
    if isinstance(value, list):
        return f"a list that ends with {_sort_of(value[-1])}" if value else "an empty list"
    if isinstance(value, dict):
        missing = [str(key) for key, item in value.items() if item is None]
        name = f"a message from {value['role']}" if "role" in value else "a dict"
        return f"{name} without {', '.join(missing)}" if missing else name
    return "zero" if isinstance(value, int | float) and not value else f"of type {type(value).__name__}"
