"""Typed access to config.json, where nonsense becomes one clear error."""

from collections.abc import Mapping
from typing import Any

from grpo_launch.errors import InputError

_LARGEST_SIZE = 2**40
_MOST_LAYERS = 10_000


class Fields:
    """One level of a config. `prefix` is its path in the file, such as "text_config."."""

    def __init__(self, model_name: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.model_name = model_name
        self.values = dict(values)
        self.prefix = prefix

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        """A whole number. The default serves for null too, and is kept in `values`."""
        value = self.values.get(key)
        if value is None:
            value = default
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"a whole number from {least} to {most:,}")
        self.values[key] = value
        return value

    def depth(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, most=_MOST_LAYERS)

    def optional_size(self, key: str) -> int:
        """0 where the key is missing or null."""
        return 0 if self.values.get(key) is None else self.size(key, least=0)

    def fraction(self, key: str, default: float) -> float:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST_SIZE:
            raise self.error(key, "a number that is not negative")
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

    def text(self, key: str, default: str = "") -> str:
        value = self.values.get(key) or default
        if not isinstance(value, str):
            raise self.error(key, "a string")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list | tuple):
            raise self.error(key, "a list")
        return list(value)

    def section(self, key: str) -> "Fields":
        value = self.values.get(key) or {}
        if not isinstance(value, Mapping):
            raise self.error(key, "an object")
        return Fields(self.model_name, value, f"{self.prefix}{key}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields(self.model_name, {**defaults, **self.values}, self.prefix)

    def error(self, key: str, expected: str) -> InputError:
        found = f"is {self.values[key]!r:.60}" if self.values.get(key) is not None else "is missing"
        return InputError(
            f"in the config.json of {self.model_name!r}, {self.prefix}{key} {found}; it must be {expected}",
            help="Name a causal language model in transformers' format, or restore the config.json that came with it.",
        )
