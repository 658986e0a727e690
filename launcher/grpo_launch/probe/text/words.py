r"""Encodes each distinct word once, for the tokenizers on which that gives the same ids. It is several times faster.

The byte-level tokenizers of GPT-2, Llama 3, Qwen and their kin first cut a text by a pattern. No match of these
patterns runs from a visible character into a space, and none looks behind. So the text can be cut at every such
space, and its ids are those of the pieces, one after another.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

Encode = Callable[[list[str], bool], Sequence[Sequence[int]]]

REMEMBERED_CHARACTERS = 600_000  # about 80,000 words, in 15 MiB

_CUT = re.compile(r" (?<=\S )")
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORD_PATTERNS = (
    _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,  # Qwen 2 and 3
    _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,  # Llama 3
    _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,  # Qwen 3.5
)


def words_stand_alone(backend: Any, added_tokens: Iterable[Any]) -> bool:
    """Only for tokenizers 0.2x: 1.0 is as fast by itself."""
    if not getattr(backend, "pre_tokenizer", None) or any(t.rstrip or _CUT.search(t.content) for t in added_tokens):
        return False
    if backend.normalizer is not None and any(step["type"] != "NFC" for step in _steps(backend.normalizer)):
        return False
    steps = _steps(backend.pre_tokenizer)
    cuts_words = any(step["type"] == "Split" or step.get("use_regex") for step in steps)
    return cuts_words and all(map(_keeps_words_apart, steps))


def _steps(component: Any) -> list[Mapping[str, Any]]:
    state = json.loads(component.__getstate__())
    steps: list[Mapping[str, Any]] = state.get("pretokenizers", state.get("normalizers", [state]))
    return steps


def _keeps_words_apart(step: Mapping[str, Any]) -> bool:
    if step["type"] == "Split":
        keeps_matches = (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
        return keeps_matches and step["pattern"].get("Regex") in WORD_PATTERNS
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])


class WordByWord:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._lock = threading.Lock()
        self._ids: dict[str, tuple[int, ...]] = {}  # of a word with the space before it
        self._characters = 0
        [bare], [framed] = encode(["a"], False), encode(["a"], True)
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        self._frame = (framed[:start], framed[start + len(bare) :])

    def __call__(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        before, after = self._frame if add_special_tokens else ((), ())
        pieces = [_CUT.split(text) for text in texts]
        firsts = [words.pop(0) for words in pieces]  # the only ones with no space before them
        distinct_firsts = list(set(firsts))
        with self._lock:
            first_ids = dict(zip(distinct_firsts, self._encode(distinct_firsts, False), strict=True))
            self._learn(pieces)
            ids_of = self._ids.__getitem__
            return [
                [*before, *first_ids[first], *chain.from_iterable(map(ids_of, words)), *after]
                for first, words in zip(firsts, pieces, strict=True)
            ]

    def _learn(self, pieces: list[list[str]]) -> None:
        if self._characters > REMEMBERED_CHARACTERS:
            self._ids, self._characters = {}, 0
        new = list(set().union(*pieces).difference(self._ids))
        encoded = self._encode([f" {word}" for word in new], False)
        self._ids.update(zip(new, map(tuple, encoded), strict=True))
        self._characters += sum(map(len, new))
