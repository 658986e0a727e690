"""Units, whole-number arithmetic, and how quantities are written for people."""

from collections.abc import Iterable
from itertools import groupby

MIB = 2**20
GIB = 2**30


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB"


def rough(number: float) -> str:
    """To two digits, which is all that an estimate is good for."""
    return f"{float(f'{number:.2g}'):,f}".rstrip("0").rstrip(".")


def duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{rough(seconds / unit_seconds)} {unit}"
    return f"{rough(seconds)} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def index_ranges(indices: Iterable[int]) -> str:
    """0, 1, 2, 5 as "0-2,5"."""
    runs = groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    ranges = [[index for _, index in run] for _, run in runs]
    return ",".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges)
