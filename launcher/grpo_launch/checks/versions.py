"""Releases that do not go together."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.upstream import faults
from grpo_launch.upstream.compatibility import (
    Conflict,
    conflicts_in,
    is_newer_than_tables,
    known_releases,
    pins_for,
)
from grpo_launch.upstream.releases import Releases, Stack
from grpo_launch.upstream.trainers import Trainer

UNSUPPORTED_VERSIONS = Rule(
    "unsupported-versions",
    Severity.ERROR,
    cause="Two packages are of releases that do not work together. It is a warning where one only lies outside the "
    "range that the other was tested with.",
    fix="Run the `pip install` line that comes with the finding.",
)
NEWER_THAN_TABLES = Rule(
    "newer-than-tables",
    Severity.WARNING,
    cause="A package is of a later release than grpo-launch knows, so it is planned as the newest known one.",
    fix="Upgrade grpo-launch.",
)

_PLANNED_BY_RELEASE = ("trl", "transformers", "vllm")


@check
def releases(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    stated = tuple((name, version) for name, version in job.stack.versions.items() if name in job.stack.stated)
    has_own_trainer = Dependency.ENGINE in job.script.overrides
    yield from _judge(stated, job.stack.trainer, _unused_packages(job), has_own_trainer=has_own_trainer)


def _unused_packages(job: Job) -> frozenset[str]:
    is_used = {
        "vllm": job.settings.use_vllm,
        "deepspeed": job.sharding.strategy.is_deepspeed,
        "peft": job.settings.use_peft,
        "liger-kernel": job.value("use_liger_kernel") or job.value("use_liger_loss"),
    }
    return frozenset(name for name, used in is_used.items() if not used)


@lru_cache(maxsize=64)
def _judge(stated: Releases, trainer: Trainer, unused: frozenset[str], *, has_own_trainer: bool) -> tuple[Finding, ...]:
    everything = Stack(dict(stated), trainer=trainer)
    if not everything.has_trainer(trainer):
        return (
            UNSUPPORTED_VERSIONS.found(
                f"{everything.label('trl')} has no {trainer.name} trainer", help="pip install -U trl"
            ),
        )
    breaks = [
        one
        for one in faults.BREAKS
        if everything.has(*one.ranges) and (one.on_import or unused.isdisjoint(one.packages))
    ]
    involved = {package for one in breaks for package in one.packages}
    stack = Stack({name: version for name, version in stated if name not in unused - involved})
    broken_pairs = {one.packages for one in breaks}
    conflicts = [
        one
        for one in conflicts_in(stack.versions)
        if (one.package, one.dependency) not in broken_pairs and not one.is_waived(stack)
    ]
    pip_line = _pip_line(stack, conflicts) if breaks or conflicts else ""
    findings = [
        UNSUPPORTED_VERSIONS.found(
            f"{stack.label(one.packages[0])} does not work with {stack.label(one.packages[1])}: {one.cause}",
            help=pip_line,
            # A trainer of the user's own may have replaced the code of TRL's that fails.
            severity=Severity.WARNING if has_own_trainer and "trl" in one.packages and not one.on_import else None,
        )
        for one in breaks
    ]
    findings += [_conflict(stack, one, pip_line) for one in conflicts]
    return (*findings, *_too_new(stack))


def _conflict(stack: Stack, conflict: Conflict, pip_line: str) -> Finding:
    bounds = ",".join(sorted(map(str, conflict.allowed), reverse=True))
    is_fatal = conflict.is_fatal(stack)
    return UNSUPPORTED_VERSIONS.found(
        f"{stack.label(conflict.package)} {'needs' if is_fatal else 'asks for'} {conflict.dependency}{bounds}, "
        f"not {stack.versions[conflict.dependency]}",
        help=pip_line,
        notes=[] if is_fatal else ["no fault of this pair is known, but upstream does not test it"],
        severity=None if is_fatal else Severity.WARNING,
    )


def _pip_line(stack: Stack, conflicts: list[Conflict]) -> str:
    return shlex.join(["pip", "install", *(pins_for(stack, conflicts) or ["-U", "trl"])])


def _too_new(stack: Stack) -> Iterator[Finding]:
    for name in _PLANNED_BY_RELEASE:
        if name in stack.versions and is_newer_than_tables(name, stack.versions[name]):
            yield NEWER_THAN_TABLES.found(
                f"{stack.label(name)} is newer than any that grpo-launch knows, so it is planned as "
                f"{known_releases(name)[-1]}"
            )
