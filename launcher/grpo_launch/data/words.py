r"""Encodes each distinct word once, for the tokenizers on which that gives the same ids. It is several times faster.

The byte-level tokenizers of GPT-2, Llama 3, Qwen and their kin first cut a text by a pattern. No match of these
patterns runs from a visible character into a space, and none looks behind. So the text can be cut at every such
space, and its ids are those of the pieces, one after another.
"""

import json
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from grpo_launch.data.counting import Counts, Encode, doubled_first_ids, largest_id

REMEMBERED_CHARACTERS = 600_000  # about 80,000 words, in 8 MiB

_CUT = re.compile(r" (?<=\S )")
_NO_CUT = re.compile(r" (?<!\S )")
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
    """A `Count` that threads may share."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._lock = threading.Lock()
        self._table = _Table()
        self._characters = self._largest_id = 0

    def __call__(self, texts: list[str], add_special_tokens: bool) -> Counts:
        with self._lock:
            if self._characters > REMEMBERED_CHARACTERS:
                self._table, self._characters = _Table(), 0
            firsts, known_tokens, new_words = zip(*map(self._look_up, texts), strict=True)
            self._learn(list(set().union(*new_words)))
            # The special tokens that frame a text are counted with its first word.
            distinct_firsts = list(set(firsts))
            encoded = self._encode(distinct_firsts, add_special_tokens)
            self._largest_id = max(self._largest_id, largest_id(encoded))
            first_tokens = dict(zip(distinct_firsts, map(len, encoded), strict=True))
            tokens = [
                first_tokens[first] + known + sum(map(self._table.__getitem__, new))
                for first, known, new in zip(firsts, known_tokens, new_words, strict=True)
            ]
            return Counts(tokens, self._largest_id, doubled_first_ids(encoded))

    def _look_up(self, text: str) -> tuple[str, int, list[str]]:
        """The first word, which alone has no space before it; the tokens of the known words; and the new words."""
        words = iter(_CUT.split(text) if _NO_CUT.search(text) else text.split(" "))  # the second is quicker
        self._table.missed = []
        return next(words), sum(map(self._table.__getitem__, words)), self._table.missed

    def _learn(self, words: list[str]) -> None:
        encoded = self._encode([f" {word}" for word in words], False)
        self._table.update(zip(words, map(len, encoded), strict=True))
        self._largest_id = max(self._largest_id, largest_id(encoded))
        self._characters += sum(map(len, words))


class _Table(dict[str, int]):
    """The tokens of each word, with the space before it. An unknown word counts as none, and is noted."""

    missed: list[str]

    def __missing__(self, word: str) -> int:
        self.missed.append(word)
        return 0
