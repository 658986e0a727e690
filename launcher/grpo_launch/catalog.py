"""Every kind of finding, wherever it is declared. Importing all of those places is too slow for a plain plan."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from grpo_launch.checks.registry import kinds_in
from grpo_launch.findings import Kind

# By when a kind first shows, earliest first: the later ones import the kinds of the earlier.
STAGES = {
    "reading": ("errors", "recipe"),
    "planning": ("checks",),
    "running": ("run",),
    "explaining": ("explain",),
}


@cache
def kinds_by_stage() -> dict[str, list[Kind]]:
    stages: dict[str, list[Kind]] = {}
    seen: set[Kind] = set()
    for stage, names in STAGES.items():
        kinds = {kind for name in names for module in _modules(name) for kind in kinds_in(module)}
        stages[stage] = sorted(kinds - seen, key=lambda kind: kind.code)
        seen |= kinds
    return stages


def every_kind() -> list[Kind]:
    return sorted((kind for kinds in kinds_by_stage().values() for kind in kinds), key=lambda kind: kind.code)


def _modules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(f"{__package__}.{name}")
    yield module
    for inner in pkgutil.iter_modules(getattr(module, "__path__", ())):
        yield from _modules(f"{name}.{inner.name}")
