"""How the readers refuse a launch setting that means nothing."""

from typing import Any

from grpo_launch.errors import BadValueError
from grpo_launch.findings import Place, Rule, Severity

BAD_LAUNCH_SETTING = Rule(
    "bad-launch-setting",
    Severity.ERROR,
    cause="`launch:`, a launcher's flag, or an accelerate or DeepSpeed file holds a key or value that means nothing.",
    fix="The message names the place and what is allowed there.",
)


def bad_setting(message: str, *, help: str, key: str, place: Place | None) -> BadValueError:
    return BadValueError(BAD_LAUNCH_SETTING.found(message, help=help, keys=[key], place=place))


def whole_number(value: Any, name: str, place: Place | None, *, least: int, most: int = 2**20) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
        help = f"Write a whole number from {least} to {most:,}."
        raise bad_setting(f"{name} cannot be {value!r}", help=help, key=name, place=place)
    return int(text)
