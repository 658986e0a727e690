"""One line of a log: who wrote it, and whether it reports a failure or only mentions one."""

import re
from dataclasses import dataclass

from grpo_launch.explain.reading import without_escapes
from grpo_launch.secrets import redact

_LEAD_BYTES = 1024
_TEXT_BYTES = 4096
_QUOTED_CHARACTERS = 400

# torch's "[rank3]:", vLLM's "(EngineCore_DP0 pid=7)" and Ray's "(Worker pid=7)"; srun's "3:" comes only first.
_RANK = re.compile(r"\[rank(\d{1,6})\]:")
_WRITER = re.compile(r"\[(?:rank|default)\d{1,6}\]:|\([\w.-]{1,40} pid=\d{1,9}[^)]{0,40}\)|^ {0,4}\d{1,5}: ")
_EXCEPTION_NAME = re.compile(r"\b\w{1,60}(?:Error|Exception): .{0,100}$")
_REPORTS = re.compile(r"^[\w.]{0,100}(?:Error|Exception): |\bERROR\b|\b(?:slurmstepd|srun)\S{0,40}: error: ")
_ONLY_MENTIONS = re.compile(
    r"\b(?:WARNING|INFO|DEBUG)\b|Warning: "  # something that was caught
    # The model's text: in a table, as a value, or after a label.
    r"|[\u2502\u2503]|\b(?:prompt|completion|content|response|text)s?['\"]? ?[:=] ?[\['\"]"
    r"|\b(?i:prompt|completion|question|answer)(?: \d{1,9})?: "
    r"|\braise [\w.]+\(|^\s*(?:assert .*|if |elif )?f?[\"']"  # source code, as a traceback quotes it
)


@dataclass(frozen=True)
class Line:
    lead: str  # before the phrase that was found
    text: str  # from the phrase on

    @classmethod
    def at(cls, data: bytes, position: int) -> "Line":
        """A carriage return ends a line too, and so does another rank writing into the middle of it."""
        before = _text(data[max(0, position - _LEAD_BYTES) : position]).rpartition("\n")[2]
        ranks = list(_RANK.finditer(before))
        lead = before[ranks[-1].start() :] if ranks else before
        return cls(lead, _text(data[position : position + _TEXT_BYTES]).partition("\n")[0])

    @property
    def whole(self) -> str:
        return self.lead + self.text

    @property
    def rank(self) -> int | None:
        match = _RANK.search(self.lead)
        return int(match[1]) if match else None

    @property
    def writer(self) -> str:
        """The mark that the process puts on each of its lines, if any."""
        marks = _WRITER.findall(self.lead)
        return str(marks[-1]) if marks else ""

    @property
    def only_mentions(self) -> bool:
        return _ONLY_MENTIONS.search(_WRITER.sub("", self.lead)) is not None

    @property
    def reports_an_error(self) -> bool:
        return _REPORTS.search(_WRITER.sub("", self.whole).lstrip()) is not None

    @property
    def message(self) -> str:
        """Without the marks, time stamps or progress bar before it, as far as they can be told apart."""
        if exception := _EXCEPTION_NAME.search(self.lead):
            return exception[0] + self.text
        return self.whole if len(self.lead) <= _QUOTED_CHARACTERS // 2 else self.text


def lines_of(data: bytes, writer: str = "") -> list[str]:
    return [line for line in _text(data).split("\n") if writer in line]


def quotable(text: str) -> str:
    """Short, printable and free of secrets."""
    text = " ".join("".join(char if char.isprintable() else " " for char in redact(text)).split())
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."


def _text(data: bytes) -> str:
    return without_escapes(data).decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
