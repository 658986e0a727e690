"""The text of a settings file, however it was saved."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from grpo_launch.errors import InputError
from grpo_launch.findings import Finding, Place, Rule, Severity
from grpo_launch.secrets import REDACTED, is_private_variable, is_secret_key, redact
from grpo_launch.units import MIB

# A long recipe has about 5 KiB, 3 levels and 200 values.
MAX_FILE_BYTES = MIB
MAX_DEPTH = 32
MAX_VALUES = 20_000
_QUOTED_CHARACTERS = 160
_FENCE = re.compile(r"\s*```")
_ENTRY = re.compile(r"""[\s"'-]*([\w.-]+)["']?\s*[:=]\s*""")
_INLINE_ENV = re.compile(r"""\benv["']?\s*:\s*(?=[^\s#].)""")

DUPLICATE_KEY = Rule(
    "duplicate-key",
    Severity.WARNING,
    cause="A key is written twice with different values. The last one counts, and nothing else would say so.",
    fix="Delete one of the two.",
)


@dataclass(frozen=True)
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)  # by dotted key
    findings: tuple[Finding, ...] = ()


class Source:
    """A file's text, with every line ending as a newline."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._lines = self.text.split("\n")

    def line(self, number: int) -> str:
        return self._lines[number - 1] if 0 < number <= len(self._lines) else ""

    def place(self, number: int) -> Place:
        """The place of a line, quoted so that it is safe to print."""
        text = self._without_secrets(number)[:_QUOTED_CHARACTERS].rstrip()
        return Place(self.name, number, "".join(char if char.isprintable() else " " for char in text))

    def place_at(self, offset: int) -> Place:
        return self.place(self.text.count("\n", 0, offset) + 1)

    def _without_secrets(self, number: int) -> str:
        """From the text alone, since a file that cannot be parsed is quoted too."""
        line = self.line(number)[: 4 * _QUOTED_CHARACTERS]
        entry = _ENTRY.match(line)
        name, value = (entry[1], line[entry.end() :].strip("\"', ")) if entry else ("", line.strip())
        if is_private_variable(name, value) if number in self._env_lines else is_secret_key(name, value):
            return (entry[0] if entry else "") + REDACTED
        inline_env = _INLINE_ENV.search(line)
        return redact(inline_env.string[: inline_env.end()] + REDACTED if inline_env else line)

    @cached_property
    def _env_lines(self) -> set[int]:
        numbers, env_indent = set(), None
        for number, line in enumerate(self._lines, 1):
            indent = len(line) - len(line.lstrip())
            if env_indent is not None and (indent > env_indent or line.strip()[:1] in ("", "#", "-")):
                numbers.add(number)
            else:
                env_indent = indent if (entry := _ENTRY.match(line)) and entry[1] == "env" else None
        return numbers


def read_source(path: str | Path, what: str, named_at: Place | None = None) -> Source:
    """`what` names the kind of file in messages; `named_at` is where the user wrote its path."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        help = "Check the path. A relative one starts from the working directory, as it does for TRL."
        raise InputError(f"the {what} {path} does not exist", help=help, place=named_at) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        message = f"the {what} {path} cannot be read: {cause}"
        raise InputError(message, help="Name a file that you may read.", place=named_at) from None
    if len(data) > MAX_FILE_BYTES:
        message = f"the {what} is larger than the limit of {MAX_FILE_BYTES // MIB} MiB"
        raise InputError(message, help="Check that this is the file you meant.", place=Place(str(path)))
    source = Source(str(path), _decode(data, str(path), what))
    if not source.text.strip():
        raise InputError(f"the {what} is empty", help="Check that it was saved.", place=Place(source.name))
    if fence := _FENCE.match(source.text):
        help = "Delete the ``` lines at its start and end."
        raise InputError(
            f"the {what} was pasted with its Markdown fence", help=help, place=source.place_at(fence.end())
        )
    return source


def _decode(data: bytes, name: str, what: str) -> str:
    encoding = json.detect_encoding(data)  # by byte-order mark, else by where the zero bytes are
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"the {what} is not {encoding.upper()} text: byte 0x{error.object[error.start]:02x} cannot be decoded",
            help="Save the file with the encoding UTF-8.",
            place=Place(name, error.object.count(b"\n", 0, error.start) + 1),
        ) from None


def over_limit(what: str, place: Place | None) -> InputError:
    return InputError(what, help="No real settings come near this limit. Simplify the file.", place=place)


def too_deep(place: Place | None) -> InputError:
    return over_limit(f"values are nested more deeply than the limit of {MAX_DEPTH} levels", place)


def too_many_values(place: Place | None) -> InputError:
    return over_limit(f"there are more values than the limit of {MAX_VALUES:,}, counting each use of an alias", place)
