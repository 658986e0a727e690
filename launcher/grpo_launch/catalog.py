"""Every rule, wherever it is declared. Those places are imported only on demand: a plain plan needs few of them."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator
from functools import cache
from types import ModuleType

from grpo_launch.checks.registry import all_rules, rules_in
from grpo_launch.config.flags import COMMAND_LINE
from grpo_launch.config.job import Job
from grpo_launch.errors import InputError
from grpo_launch.findings import Rule
from grpo_launch.spelling import did_you_mean

# By when a rule first shows, earliest first: the later ones import the rules of the earlier.
STAGES = {
    "reading": ("errors", "config"),
    "planning": ("checks",),
    "running": ("learning", "run", "stop_points.trial"),
    "rehearsing": ("rehearsal",),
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


def require_known_codes(codes: Collection[str], job: Job) -> None:
    known = {rule.code for rule in all_rules()} | {finding.code for finding in job.reading_findings}
    if not known.issuperset(codes):
        known |= {rule.code for rule in every_rule()}
    for code in codes:
        if code not in known:
            help = did_you_mean(code, sorted(known), "A finding's code stands in brackets, as in error[out-of-memory].")
            raise InputError(f"--ignore {code} names no finding", help=help, place=COMMAND_LINE)


def _modules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(f"{__package__}.{name}")
    yield module
    for inner in pkgutil.iter_modules(getattr(module, "__path__", ())):
        yield from _modules(f"{name}.{inner.name}")
