"""The file that `--completions` names."""

import json
from pathlib import Path

from grpo_launch.config.flags import COMMAND_LINE
from grpo_launch.errors import InputError
from grpo_launch.findings import Place

_FORMAT = 'Write one completion on each line, as a JSON string: "<think>...</think>\\n<answer>4</answer>"'


def read_completions(name: str) -> tuple[str, ...]:
    try:
        lines = Path(name).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise InputError(f"--completions cannot read {name}: {cause}", help=_FORMAT, place=COMMAND_LINE) from error
    written = [_completion(Place(name, number, line)) for number, line in enumerate(lines, 1) if line.strip()]
    if not written:
        raise InputError(f"{name} holds no completion", help=_FORMAT, place=COMMAND_LINE)
    return tuple(written)


def _completion(place: Place) -> str:
    try:
        value = json.loads(place.text or "")
    except ValueError:
        value = None
    text = value.get("completion") if isinstance(value, dict) else value  # as TRL logs them
    if not isinstance(text, str):
        raise InputError('this line is neither a JSON string nor {"completion": "..."}', help=_FORMAT, place=place)
    return text
