"""Guessing which known name a typo was meant as."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

_COMPARED_CHARACTERS = 100  # comparing takes quadratic time


def closest(word: str, known: Iterable[str], likeness: float) -> str | None:
    """`likeness` is the least that counts, from 0 to 1."""
    return next(iter(get_close_matches(word[:_COMPARED_CHARACTERS], known, n=1, cutoff=likeness)), None)


def did_you_mean(word: str, known: Iterable[str], otherwise: str, likeness: float = 0.7) -> str:
    guess = closest(word, known, likeness)
    return otherwise if guess is None else f"Did you mean {guess}?"


@lru_cache(maxsize=256)  # the checks ask again for every candidate of the planner's
def near_miss(word: str, known: frozenset[str] | tuple[str, ...], likeness: float = 0.85) -> str | None:
    """The known name that `word` misspells, if it is so close that it is hardly anything else."""
    return closest(word, known, likeness)
