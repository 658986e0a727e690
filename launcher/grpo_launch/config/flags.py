"""Command-line arguments as flags, and flags as recipe values, the way TRL's parser takes them."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from grpo_launch.config.json_file import parse_json
from grpo_launch.config.text import Source
from grpo_launch.errors import InputError
from grpo_launch.findings import Place
from grpo_launch.secrets import redact_argv
from grpo_launch.upstream.key import ANY, Key

COMMAND_LINE = Place("command line")

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)  # not -1, and not a sentence that starts with a dash
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,3})?", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Flag:
    """A flag and its values, as typed. Arguments that follow no flag make one without a name."""

    argv: tuple[str, ...]

    @property
    def name(self) -> str:
        return name_of(self.argv[0]) if is_flag(self.argv[0]) else ""

    @property
    def values(self) -> tuple[str, ...]:
        if not self.name:
            return self.argv
        _, equals, attached = self.argv[0].partition("=")
        return (attached, *self.argv[1:]) if equals else self.argv[1:]

    @property
    def value(self) -> str | None:
        return self.values[0] if self.values else None

    @property
    def place(self) -> Place:
        return Place(COMMAND_LINE.source, text=" ".join(redact_argv(self.argv))[:160])


def is_flag(argument: str) -> bool:
    return _FLAG.fullmatch(argument) is not None


def name_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("-").replace("-", "_")


def split_flags(argv: Iterable[str]) -> tuple[Flag, ...]:
    """Each flag takes the arguments up to the next one, unless its value is attached with `=`."""
    groups: list[list[str]] = []
    for argument in argv:
        if is_flag(argument) or not groups or (is_flag(groups[-1][0]) and "=" in groups[-1][0]):
            groups.append([])
        groups[-1].append(argument)
    return tuple(Flag(tuple(group)) for group in groups)


def take_flag(argv: Sequence[str], *, is_switch: bool) -> Flag:
    """The flag that `argv` starts with, for a parser whose flags have one value or none."""
    if is_switch or "=" in argv[0]:
        return Flag((argv[0],))
    if len(argv) < 2 or is_flag(argv[1]):
        raise InputError(f"{argv[0]} needs a value", help=f"Write {argv[0]} VALUE.", place=COMMAND_LINE)
    return Flag((argv[0], argv[1]))


def last_flag(flags: Iterable[Flag], *names: str) -> Flag | None:
    return next((flag for flag in reversed(list(flags)) if flag.name in names), None)


def flag_for(name: str, value: Any) -> Flag:
    values = value if isinstance(value, list) else [value]
    texts = [item if isinstance(item, str) else json.dumps(item) for item in values]
    if len(texts) == 1 and texts[0].startswith("-"):  # or argparse would take it for a flag
        return Flag((f"--{name}={texts[0]}",))
    return Flag((f"--{name}", *texts))


def key_of(flag: Flag, keys: Mapping[str, Key], *, are_complete: bool) -> str:
    """The key that a flag sets: `--no_KEY` and an unambiguous beginning of a key's name count, as for argparse."""
    name = flag.name
    if name in keys:
        return name
    if name.startswith("no_") and name[3:] in keys and not flag.values:
        return name[3:]
    longer = [key for key in keys if key.startswith(name)]
    return longer[0] if len(longer) == 1 and are_complete else name  # else it may be the whole name of another key


def value_of(flag: Flag, key: Key | None) -> Any:
    """The flag's value as a recipe would hold it. One that the key rejects is left for the checks to report."""
    if not flag.values:
        return key is None or flag.name != f"no_{key.name}"
    if key is None or ANY in key.types:
        guesses = [guess_value(text) for text in flag.values]
        return guesses if len(guesses) > 1 else guesses[0]
    value = key.from_flag(flag.values)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no infinity


def guess_value(text: str) -> Any:
    """The value of a flag whose type is not known."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text.startswith(("{", "[")):
        with suppress(InputError):
            return parse_json(Source(COMMAND_LINE.source, f'{{"value": {text}}}')).values["value"]
    return text
