"""How many tokens texts have."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Encode = Callable[[list[str], bool], Sequence[Sequence[int]]]  # (texts, add_special_tokens)


class Counts(NamedTuple):
    tokens: list[int]  # of each text
    largest_id: int  # in these texts, or in earlier ones that the same counter was given
    doubled_first_ids: set[int]  # those that some text starts with twice


Count = Callable[[list[str], bool], Counts]


def count_whole_texts(encode: Encode, texts: list[str], add_special_tokens: bool) -> Counts:
    encoded = encode(texts, add_special_tokens)
    return Counts(list(map(len, encoded)), largest_id(encoded), doubled_first_ids(encoded))


def largest_id(encoded: Sequence[Sequence[int]]) -> int:
    return max(map(max, filter(None, encoded)), default=0)


def doubled_first_ids(encoded: Sequence[Sequence[int]]) -> set[int]:
    return {ids[0] for ids in encoded if len(ids) > 1 and ids[0] == ids[1]}
