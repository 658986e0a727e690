"""Every kind of finding, wherever it is declared. Importing all of those places is too slow for a plain plan."""

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from grpo_launch.checks.registry import rules_in
from grpo_launch.findings import Rule

# By when a kind first shows, earliest first: the later ones import the kinds of the earlier.
STAGES = {
    "reading": ("errors", "config"),
    "planning": ("checks",),
    "running": ("run",),
    "explaining": ("explain",),
}


@cache
def rules_by_stage() -> dict[str, list[Rule]]:
    stages: dict[str, list[Rule]] = {}
    seen: set[Rule] = set()
    for stage, names in STAGES.items():
        rules = {rule for name in names for module in _modules(name) for rule in rules_in(module)}
        stages[stage] = sorted(rules - seen, key=lambda rule: rule.code)
        seen |= rules
    return stages


def every_rule() -> list[Rule]:
    return sorted((rule for rules in rules_by_stage().values() for rule in rules), key=lambda rule: rule.code)


def _modules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(f"{__package__}.{name}")
    yield module
    for inner in pkgutil.iter_modules(getattr(module, "__path__", ())):
        yield from _modules(f"{name}.{inner.name}")
