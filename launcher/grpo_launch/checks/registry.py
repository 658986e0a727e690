"""What a check is given, and how it is registered and run."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from grpo_launch.config.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.config.job import Job
from grpo_launch.config.text import DUPLICATE_KEY
from grpo_launch.config.yaml_file import TYPOGRAPHIC_QUOTES
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.facts import Facts
from grpo_launch.findings import Finding, Rule, Skipped


@dataclass(frozen=True)
class CheckContext:
    job: Job
    facts: Facts
    placement: Placement = Placement()
    budget: Budget | None = None  # None while the model is not known
    ranks_were_chosen: bool = False  # by the planner, as nothing stated them

    @property
    def env(self) -> Mapping[str, str]:
        return self.job.rank_env(self.facts.machine.env)


Outcome = Finding | Skipped
Check = Callable[[CheckContext], Iterable[Outcome]]

_CHECKS: list[Check] = []


def check(function: Check) -> Check:
    _CHECKS.append(function)
    return function


def run_checks(context: CheckContext) -> list[Outcome]:
    outcomes = [outcome for function in ordered_checks() for outcome in function(context)]
    return list(filter(_holds_for_any_trainer, outcomes)) if context.job.script.other_trainer else outcomes


def _holds_for_any_trainer(outcome: Outcome) -> bool:
    return isinstance(outcome, Finding) and (not outcome.rule.depends_on or "output_dir" in outcome.keys)


def all_rules() -> list[Rule]:
    """Those of the checks, and those that the readers of a recipe report themselves."""
    rules = {rule for module in _modules() for rule in rules_in(module)}
    return sorted({*rules, BAD_LAUNCH_SETTING, DUPLICATE_KEY, TYPOGRAPHIC_QUOTES}, key=lambda rule: rule.code)


def rules_in(module: ModuleType) -> list[Rule]:
    return [value for value in vars(module).values() if isinstance(value, Rule)]


@cache
def ordered_checks() -> list[Check]:
    _modules()
    return sorted(_CHECKS, key=lambda function: function.__module__)  # whichever module was imported first


@cache
def _modules() -> list[ModuleType]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [importlib.import_module(f"{__package__}.{module.name}") for module in found]
