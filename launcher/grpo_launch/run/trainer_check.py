"""The launcher's side of the trainer check, which plans again as the script constructs its trainer.

The launcher leaves a `CheckRequest` in the attempt's folder, and `worker.trainer_check` answers with a `CheckReport`.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo_launch.checks import ignored_keys, keys, values
from grpo_launch.checks.devices import NOT_ENOUGH_GPUS
from grpo_launch.checks.registry import rules_in
from grpo_launch.config.job import Job
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Sharding
from grpo_launch.disk import write_atomically
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.facts.trial import Overrun, Trial
from grpo_launch.findings import Finding
from grpo_launch.planner.options import Footprint, PlanOptions
from grpo_launch.planner.plan import Fix, Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.protocol.environment import CHECK_REQUEST_NAME
from grpo_launch.secrets import without_secrets
from grpo_launch.upstream.compatibility import resolve_stack
from grpo_launch.upstream.releases import Stack

CHECK_REPORT_NAME = "trainer-check.json"


@dataclass(frozen=True)
class CheckRequest:
    machine: Machine  # as it was before the run
    launch: dict[str, Any]
    fix: Fix
    ignored_codes: tuple[str, ...]
    trainer_gpus: tuple[Gpu, ...] = ()  # those that the trainer's command is limited to, in that order
    server_gpus: tuple[Gpu, ...] = ()  # of a server that the launcher started
    withheld_gpus: frozenset[int] = frozenset()  # other launches hold them
    implied_prompt_tokens: int = 0  # by keys that the config may no longer have
    sharding: Sharding = field(default_factory=Sharding)  # the launch's; a config built in code may choose another
    shown_codes: tuple[str, ...] = ()  # findings that the user has already seen
    has_shown_a_budget: bool = False
    typed_line: str = ""
    overrun: Overrun | None = None
    trials: tuple[Trial, ...] = ()
    num_machines: int = 1
    # Only where one process stands for all the ranks:
    ranks: int | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of the packages to plan for

    def as_json(self) -> str:
        return TypeAdapter(CheckRequest).dump_json(self, indent=2).decode() + "\n"


def needs_trainer_check(plan: Plan) -> bool:
    """TRL's own script holds no surprise, unless its data could not be read."""
    return not plan.job.script.is_trls_own or plan.facts.text.longest_prompt_tokens is None


def check_request(
    plan: Plan, trainer_gpus: tuple[Gpu, ...], starts_server: bool, in_one_process: bool = False
) -> CheckRequest:
    machine, job = plan.facts.machine, plan.job
    host = replace(machine.host, listening_ports=None)  # by then the run itself holds its ports
    still_applies = {"margin_gib", "reserve_gib", "max_prompt_tokens", *(["server"] if starts_server else [])}
    return CheckRequest(
        machine=replace(machine, host=host),
        launch=job.launch.model_dump(include=still_applies, exclude_none=True),
        fix=plan.fix,
        ignored_codes=tuple(sorted(plan.ignored_codes)),
        trainer_gpus=trainer_gpus,
        server_gpus=plan.placement.engine_gpus if starts_server else (),
        withheld_gpus=withheld_gpus(plan),
        implied_prompt_tokens=plan.facts.text.implied_prompt_tokens,
        sharding=job.sharding,
        shown_codes=tuple(finding.code for finding in plan.findings),
        has_shown_a_budget=plan.budget is not None and not job.script.may_differ_from_its_recipe,
        typed_line=job.launcher_config.typed_line,
        overrun=plan.facts.overrun,
        trials=plan.facts.trials,
        num_machines=job.num_machines,
        ranks=job.ranks if in_one_process else None,
        versions=stated_versions(job.stack) if in_one_process else {},
    )


def stated_versions(stack: Stack) -> dict[str, str]:
    return {package: str(version) for package, version in stack.versions.items() if package in stack.stated}


def withheld_gpus(plan: Plan) -> frozenset[int]:
    """Those that other launches hold, unless the user has overruled the lack of GPUs."""
    return frozenset() if NOT_ENOUGH_GPUS.code in plan.ignored_codes else plan.facts.locked_gpus


def _settled_codes() -> frozenset[str]:
    """How keys are spelt and typed no longer matters once TRL has built a config from them."""
    return frozenset(rule.code for module in (keys, values, ignored_keys) for rule in rules_in(module))


def read_request(folder: Path) -> CheckRequest:
    return TypeAdapter(CheckRequest).validate_json((folder / CHECK_REQUEST_NAME).read_bytes())


@dataclass(frozen=True)
class Observed:
    """What a script handed to its trainer, as plain values. Either side makes the same plan from them."""

    recipe: Mapping[str, Any]
    versions: dict[str, str]
    script: Script
    launcher_config: LauncherConfig
    facts: Facts
    locked_keys: frozenset[str]

    def plan(self, fix: Fix, ignore: Collection[str]) -> Plan:
        job = Job(self.recipe, resolve_stack(self.versions), self.script, self.launcher_config)
        options = PlanOptions(locked_keys=self.locked_keys, settled_codes=_settled_codes())
        return make_plan(job, self.facts, fix=fix, ignore=ignore, options=options)

    def plan_after(self, first: Plan) -> Plan:
        """With what the first plan corrected, of which the script knows nothing: it was given the result."""
        second, settled = self.plan(first.fix, first.ignored_codes), _settled_codes()
        earlier = tuple(each for each in first.findings if each.fixed_by or each.code in settled)
        return replace(second, findings=earlier + second.findings, corrections=first.corrections + second.corrections)


@dataclass(frozen=True)
class CheckReport:
    verdict: str
    plan: dict[str, Any] = field(default_factory=dict)  # the JSON of the contract
    footprint: Footprint | None = None
    errors: tuple[Finding, ...] = ()  # the reasons for a refusal
    observed: Observed | None = None  # only at a stop point, whose folder is private and temporary: it is not redacted

    def write(self, folder: Path) -> None:
        """Its errors may quote the script's own config, from which no secret has been taken out."""
        report = TypeAdapter(CheckReport).dump_python(self)
        report["errors"] = without_secrets(TypeAdapter(tuple[Finding, ...]).dump_python(self.errors, mode="json"))
        write_atomically(folder / CHECK_REPORT_NAME, json.dumps(report, indent=2, default=_plain) + "\n")


def _plain(value: object) -> object:
    """A model's config may hold anything, such as a torch dtype."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, set | frozenset) else str(value)


def read_check_report(folder: Path) -> CheckReport | None:
    """None if no rank came to the trainer check."""
    try:
        return TypeAdapter(CheckReport).validate_json((folder / CHECK_REPORT_NAME).read_bytes())
    except (OSError, ValueError):
        return None


def report_refusal(folder: Path, finding: Finding) -> None:
    """For what a rank finds after the trainer check, as train() begins."""
    refused = Verdict.REFUSED.value
    replace(read_check_report(folder) or CheckReport(refused), verdict=refused, errors=(finding,)).write(folder)


def padding_variables(plan: Plan) -> dict[str, str]:
    """A script's model and batch may be known only at the trainer check, which then sets them again."""
    return plan.budget.trainer.padding.as_variables() if plan.budget else {}
