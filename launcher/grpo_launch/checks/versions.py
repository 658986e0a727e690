"""Releases that do not go together."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from packaging.version import Version

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.upstream import faults
from grpo_launch.upstream.compatibility import (
    CORE_PACKAGES,
    Conflict,
    conflicts_in,
    is_newer_than_tables,
    known_releases,
    mended,
)
from grpo_launch.upstream.releases import Stack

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

_Releases = tuple[tuple[str, Version], ...]
_PLANNED_BY_RELEASE = ("trl", "transformers", "vllm")


@check
def releases(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    stated = tuple((name, version) for name, version in job.stack.versions.items() if name in job.stack.stated)
    yield from _judge(stated, _unused_packages(job), has_own_trainer=Dependency.ENGINE in job.script.overrides)


def _unused_packages(job: Job) -> frozenset[str]:
    is_used = {
        "vllm": job.settings.use_vllm,
        "deepspeed": job.sharding.strategy.is_deepspeed,
        "peft": job.settings.use_peft,
        "liger-kernel": job.value("use_liger_kernel") or job.value("use_liger_loss"),
    }
    return frozenset(name for name, used in is_used.items() if not used)


@lru_cache(maxsize=64)
def _judge(stated: _Releases, unused: frozenset[str], *, has_own_trainer: bool) -> tuple[Finding, ...]:
    everything = Stack(dict(stated))
    if everything.has(faults.HAS_NO_GRPO):
        return (
            UNSUPPORTED_VERSIONS.found(f"{everything.label('trl')} has no GRPO trainer", help="pip install -U trl"),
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
        if (one.package, one.dependency) not in broken_pairs and not _needs_no_kernels(stack, one)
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
    is_fatal = _is_fatal(stack, conflict)
    return UNSUPPORTED_VERSIONS.found(
        f"{stack.label(conflict.package)} {'needs' if is_fatal else 'asks for'} {conflict.dependency}{bounds}, "
        f"not {stack.versions[conflict.dependency]}",
        help=pip_line,
        notes=[] if is_fatal else ["no fault of this pair is known, but upstream does not test it"],
        severity=None if is_fatal else Severity.WARNING,
    )


def _is_fatal(stack: Stack, conflict: Conflict) -> bool:
    version, own = stack.versions[conflict.dependency], stack.versions[conflict.package]
    if version.is_prerelease or own.is_prerelease:
        return False  # built from source, so the metadata of a release says little
    match conflict.package, conflict.dependency:
        case "trl", "vllm":
            return conflict.is_too_old(version) and stack.has(faults.OLDEST_VLLM_IS_BINDING)
        case "vllm", "torch":  # its kernels are compiled against one minor release
            return not any(bound.version.startswith(f"{version.major}.{version.minor}.") for bound in conflict.allowed)
    return conflict.dependency in ("transformers", "accelerate", "torch")


def _needs_no_kernels(stack: Stack, conflict: Conflict) -> bool:
    """vLLM pins torch for the sake of its GPU kernels, which a CPU build of torch never loads."""
    return (conflict.package, conflict.dependency) == ("vllm", "torch") and stack.versions["torch"].local == "cpu"


def _pip_line(stack: Stack, conflicts: list[Conflict]) -> str:
    versions = {name: version for name, version in stack.versions.items() if (name, version.local) != ("torch", "cpu")}
    # An old vLLM sets no upper bound on transformers, so pip must be told.
    newest = known_releases("transformers")[-1]
    proposed = mended({"transformers": newest, **versions})
    changed = {name: version for name, version in proposed.items() if version != versions.get(name)}
    if "transformers" not in versions and ("vllm" not in changed or proposed["transformers"] == newest):
        changed.pop("transformers", None)
    pins = [f"{name}=={version}" for name, version in changed.items()]
    pins += [f"{one.dependency}{one.allowed}" for one in conflicts if one.dependency not in CORE_PACKAGES]
    return shlex.join(["pip", "install", *pins]) if pins else "pip install -U trl"


def _too_new(stack: Stack) -> Iterator[Finding]:
    for name in _PLANNED_BY_RELEASE:
        if name in stack.versions and is_newer_than_tables(name, stack.versions[name]):
            yield NEWER_THAN_TABLES.found(
                f"{stack.label(name)} is newer than any that grpo-launch knows, so it is planned as "
                f"{known_releases(name)[-1]}"
            )
