"""Sizes in bytes, and how they are written for people."""

MIB = 2**20
GIB = 2**30


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
