"""Writing styled lines to a terminal, a pipe or a log. Only ASCII is added, and colour only for a terminal."""

import re
import textwrap
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.text import Text

from grpo_launch.secrets import redact

_NARROWEST, _WIDEST = 60, 110
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # a file's text must not steer the terminal


class Screen:
    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, soft_wrap=True)
        self._encoding = self._console.encoding
        self.width = max(_NARROWEST, min(self._console.width, _WIDEST)) if self._console.is_terminal else 80

    def write(self, lines: Iterable[Text]) -> None:
        self._console.print(Text("\n").join(lines))

    def wrapped(
        self, lead: str, text: str, lead_style: str = "", style: str = "", indent: int | None = None
    ) -> list[Text]:
        """`text` after `lead`, folded to the width. Words stay whole, so that paths and keys can be copied."""
        hanging = " " * (len(lead) if indent is None else indent)
        wrapper = textwrap.TextWrapper(self.width, lead, hanging, break_long_words=False, break_on_hyphens=False)
        first, *rest = self.clean(text).split("\n")
        lines = wrapper.wrap(first) or [lead]
        wrapper.initial_indent = hanging
        lines += [line for paragraph in rest for line in wrapper.wrap(paragraph)]
        opening = Text.assemble((lead, lead_style), (lines[0][len(lead) :], style))
        return [opening, *(Text(line, style) for line in lines[1:])]

    def clean(self, text: str) -> str:
        printable = _CONTROL_CHARACTERS.sub(" ", redact(text))
        return printable.encode(self._encoding, "backslashreplace").decode(self._encoding)
