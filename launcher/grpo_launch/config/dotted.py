"""Nested mappings, by dotted key."""

from collections.abc import Iterator, Mapping
from typing import Any


def value_at(values: Any, dotted_key: str) -> Any:
    for name in dotted_key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values


def with_value(values: Any, dotted_key: str, value: Any) -> dict[str, Any]:
    """A copy of nested mappings with one value set."""
    values = values if isinstance(values, Mapping) else {}
    name, _, rest = dotted_key.partition(".")
    return {**values, name: with_value(values.get(name), rest, value) if rest else value}


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not itself a mapping, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)
