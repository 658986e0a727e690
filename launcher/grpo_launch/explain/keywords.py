"""Which of many phrases a block may hold, in one pass whose cost does not depend on how many there are.

A search for each of 150 phrases, or one regular expression of them all, reads 1 GB in a minute or more. But wherever a
phrase of 15 bytes or more lies, it covers at least one whole aligned 8-byte word. So the block is read as such words,
at the speed of a set look-up, and only a phrase whose words all occur is searched for.
"""

import sys
from collections.abc import Iterable

_WORD_BYTES = 8


class KeywordFilter:
    def __init__(self, keywords: Iterable[bytes]) -> None:
        self._alignments = {keyword: [_words(keyword[skip:]) for skip in range(_WORD_BYTES)] for keyword in keywords}
        self._words = {word for alignments in self._alignments.values() for words in alignments for word in words}

    def possible_in(self, data: bytes) -> set[bytes]:
        """Every keyword that is in `data`, and a few that are not. A short one, with no word to miss, always is."""
        present = self._words.intersection(memoryview(data)[: len(data) - len(data) % _WORD_BYTES].cast("Q"))
        return {keyword for keyword, alignments in self._alignments.items() if any(map(present.issuperset, alignments))}


def _words(data: bytes) -> list[int]:
    starts = range(0, len(data) - _WORD_BYTES + 1, _WORD_BYTES)
    return [int.from_bytes(data[start : start + _WORD_BYTES], sys.byteorder) for start in starts]
