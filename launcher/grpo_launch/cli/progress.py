"""A count of the prompts measured so far, shown only once the wait is long enough to notice."""

import time
from typing import TextIO

_SECONDS_BETWEEN_REDRAWS = 1
_SECONDS_BETWEEN_LOG_LINES = 5


class Progress:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._redraws = file.isatty()
        self._shown_at: float | None = None

    def __call__(self, prompts: int) -> None:
        now = time.monotonic()
        if self._shown_at is None:
            self._shown_at = now
        elif now - self._shown_at >= (_SECONDS_BETWEEN_REDRAWS if self._redraws else _SECONDS_BETWEEN_LOG_LINES):
            self._shown_at = now
            # The cursor goes back to the start, so that whatever is printed next replaces the count.
            print(f"measuring prompts: {prompts:,}", end="\r" if self._redraws else "\n", file=self._file, flush=True)
