"""One recipe key: what its dataclass declares, and how a written value is read."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.units import shortened

ANY = "any"  # an annotation that says nothing we can check

_TRUTH = {**dict.fromkeys(("yes", "true", "t", "y", "1"), True), **dict.fromkeys(("no", "false", "f", "n", "0"), False)}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TOKEN_ID = re.compile(r"[0-9]{1,9}")
_LARGEST_NUMBER = 2**63
_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "dict": "a mapping",
    "list[int]": "a list of whole numbers",
    "list[float]": "a list of numbers",
    "list[str]": "a list of names",
    "list[dict]": "a list of mappings",
}
# Bounds, where infinity is a way to say "none".
_MAY_BE_INFINITE = re.compile(r"max_grad_norm|epsilon(_high)?|delta|vllm_importance_sampling_(cap|clip_max)")
# Inside a mapping, these hold text even where it looks like a number.
_NESTED_TEXT = re.compile(r"revision|stop|variant|token|name|path|folder|dir|prompt|text|regex")
_NESTED_NUMBERS = re.compile(r"(lr_scheduler|generation|model_init|\w+_checkpointing)_kwargs|accelerator_config")


@dataclass(frozen=True)
class Key:
    name: str
    owner: str  # the dataclass that declares it
    default: Any = field(default=None, hash=False)
    # What it may hold: "bool", "int", "float", "str", "dict", "list[T]", "none" or "any".
    types: tuple[str, ...] = (ANY,)
    choices: tuple[Any, ...] = ()  # of a text value; empty: any text
    required: bool = False
    help: str = ""

    @property
    def is_list(self) -> bool:
        return any(kind.startswith("list") for kind in self.types)

    def parse(self, value: Any) -> Any:
        """The value as the user meant it (`"8"` as 8, `no` as "no"). Raises ValueError with the cause."""
        if ANY in self.types:
            return value
        if value is None:
            return self._parse_nothing()
        if value is False and "no" in self.choices and "bool" not in self.types:
            return "no"
        for kind in sorted(self.types, key=lambda kind: _preference(kind, value)):
            with suppress(TypeError):
                return self._checked(_convert(kind, value))
        raise ValueError(f"expected {self._expected()}, got {show(value)}")

    def from_flag(self, texts: Sequence[str]) -> Any:
        """The recipe value that `--KEY VALUES...` stands for. What is invalid stays text, for the checks to report."""
        takes_several = self.is_list and "str" not in self.types
        value = True if not texts else list(texts) if takes_several or len(texts) > 1 else texts[0]
        try:
            return self.parse(value)
        except ValueError:
            return value

    def is_misread(self, value: Any) -> bool:
        """Whether TRL's parser would hand on something other than `parse(value)`.

        A recipe's values become argparse defaults, and argparse converts a default only if it is text.
        """
        meant = self.parse(value)
        if isinstance(value, str):
            return not self._converts(value, meant)
        if isinstance(meant, bool) and not isinstance(value, str):
            return False  # 0, 1 and null are used for their truth
        return type(meant) is not type(value) or meant != value

    def _converts(self, text: str, meant: Any) -> bool:
        kinds = [kind for kind in self.types if kind != "none"]
        if isinstance(meant, dict):
            return "str" in kinds and bool(json.loads(text) == meant)
        if isinstance(meant, bool | float):
            return len(kinds) == 1 or isinstance(meant, bool)
        if isinstance(meant, int):
            return kinds == ["float"] or (kinds == ["int"] and text.strip().lstrip("+-").isdigit())
        return bool(meant == text)

    def _parse_nothing(self) -> Any:
        if "none" in self.types or (self.default is None and not self.required):
            return None
        if "bool" in self.types:
            return False
        if self.types == ("str",) and not self.choices and not self.required:
            return None
        raise ValueError(f"expected {self._expected()}, but it has no value")

    def _checked(self, value: Any) -> Any:
        if isinstance(value, float) and not math.isfinite(value):
            if value == math.inf and _MAY_BE_INFINITE.fullmatch(self.name):
                return value
            raise ValueError(f"expected a finite number, got {value}")
        if isinstance(value, int | float) and abs(value) > _LARGEST_NUMBER:
            raise ValueError("the number is too large")
        if isinstance(value, str) and self.choices and value not in self.choices:
            raise ValueError(f"expected {self._expected()}, got {show(value)}")
        if isinstance(value, str) and "dict" in self.types and self.name.endswith("_kwargs"):
            raise ValueError(f"expected a mapping, got {show(value)}")  # text is allowed only for the sake of JSON
        if isinstance(value, dict) and self.name.endswith(("_kwargs", "accelerator_config")):
            return _unquoted(value, numbers=bool(_NESTED_NUMBERS.fullmatch(self.name)))
        return value

    def _expected(self) -> str:
        if self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        return " or ".join(_DESCRIPTIONS.get(kind, "a list") for kind in self.types if kind != "none")


def show(value: Any, width: int = 60) -> str:
    """A value for a message, in YAML's flow style."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except (TypeError, ValueError):  # keys that are not text, or a structure that holds itself
        text = f"a {type(value).__name__}"
    return shortened(text, width)


def _preference(kind: str, value: Any) -> int:
    """Text is read as whatever else it can be; any other value keeps its type where it may."""
    if kind.startswith("list"):
        return 0 if isinstance(value, list | tuple) else 3
    if kind == "str":
        return 2
    return 0 if kind == type(value).__name__ else 1


def _convert(kind: str, value: Any) -> Any:
    """The value as this type. Raises TypeError if it is none."""
    if kind.startswith("list["):
        item_kind = kind[5:-1]
        if isinstance(value, list | tuple):
            return [_convert(item_kind, item) for item in value]
        return [_convert("dict" if item_kind == ANY else item_kind, value)]
    return _CONVERTERS[kind](value)


def _to_bool(value: Any) -> bool:
    if isinstance(value, int | str) and str(value).lower() in _TRUTH:
        return _TRUTH[str(value).lower()]
    raise TypeError


def _to_float(value: Any) -> float:
    if isinstance(value, str):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    raise TypeError


def _to_int(value: Any) -> int:
    number = _to_float(value)
    if isinstance(number, int) or number.is_integer():
        return int(number)
    raise TypeError


def _to_str(value: Any) -> str:
    if value is None or isinstance(value, bool | Mapping | list | tuple | set | bytes):
        raise TypeError
    return str(value)  # a name that YAML took for a number or a date


def _to_dict(value: Any) -> dict[Any, Any]:
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{show(value)} is not valid JSON") from None
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


def _never(value: Any) -> None:
    raise TypeError


def _unquoted(mapping: Mapping[Any, Any], *, numbers: bool) -> dict[Any, Any]:
    """Nothing converts the values inside a mapping, and YAML reads `1e-7` as text."""
    result = dict(mapping)
    for name, value in mapping.items():
        if name == "logit_bias" and isinstance(value, Mapping):  # JSON can only write its token ids as text
            result[name] = {int(id_) if _TOKEN_ID.fullmatch(str(id_)) else id_: bias for id_, bias in value.items()}
        is_text = any(_NESTED_TEXT.fullmatch(part) for part in str(name).split("_")[-1:])
        if not isinstance(value, str) or is_text:
            continue
        if value.lower() in ("true", "false"):
            result[name] = value.lower() == "true"
        elif numbers and _NUMBER.fullmatch(value):
            result[name] = _to_float(value)
    return result


_CONVERTERS: Mapping[str, Callable[[Any], Any]] = {
    "bool": _to_bool,
    "int": _to_int,
    "float": _to_float,
    "str": _to_str,
    "dict": _to_dict,
    "none": _never,
    ANY: lambda value: value,
}
