"""Releases that do not go together, and the known faults of those that do."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from packaging.version import Version

from grpo_launch.checks.registry import Situation, check
from grpo_launch.findings import Finding, Kind, Premise, Severity, Workaround
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.sharding import Strategy
from grpo_launch.stack import faults
from grpo_launch.stack.compatibility import (
    CORE_PACKAGES,
    Conflict,
    conflicts_in,
    is_newer_than_tables,
    known_releases,
    mended,
)
from grpo_launch.stack.releases import Stack
from grpo_launch.stack.vllm_faults import HAS_V0_ENGINE

UNSUPPORTED_VERSIONS = Kind(
    "unsupported-versions",
    Severity.ERROR,
    cause="Two packages are of releases that do not work together. It is a warning where one only lies outside the "
    "range that the other was tested with.",
    fix="Run the `pip install` line that comes with the finding.",
)
NEWER_THAN_TABLES = Kind(
    "newer-than-tables",
    Severity.WARNING,
    cause="A package is of a later release than grpo-launch knows, so it is planned as the newest known one.",
    fix="Upgrade grpo-launch.",
)
ENGINE_START_HANG = Kind(
    "engine-start-hang",
    Severity.WARNING,
    cause="Built inside a rank, vLLM's V1 engine starts a process that waits for ever on torchrun's store.",
    fix="A variable is set that keeps the engine inside the rank.",
    premises=(Premise.SETTINGS,),
)
DEEPSPEED_NO_SYNC = Kind(
    "deepspeed-no-sync",
    Severity.ERROR,
    cause="This transformers accumulates gradients under no_sync, which DeepSpeed forbids when they are sharded.",
    fix="Upgrade transformers.",
    premises=(Premise.SETTINGS,),
)
ZERO3_ENGINE_INIT = Kind(
    "zero3-engine-init",
    Severity.WARNING,
    cause="vLLM builds some models through transformers, which applies the trainer's ZeRO-3 config to vLLM's copy too. "
    'The run stops with "Cannot copy out of meta tensor".',
    fix="The ZeRO-3 config is hidden from transformers while vLLM builds its model.",
    premises=(Premise.SETTINGS, Premise.MODEL),
)

_Releases = tuple[tuple[str, Version], ...]
_PLANNED_BY_RELEASE = ("trl", "transformers", "vllm")


@check
def releases(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    stated = tuple((name, version) for name, version in job.stack.versions.items() if name in job.stack.stated)
    yield from _judge(stated, _unused_packages(job), has_own_trainer=Premise.ENGINE in job.script.doubts)


@check
def engine_start_hang(situation: Situation) -> Iterator[Finding]:
    job, env = situation.job, situation.env
    in_rank_zero = job.engine is not None and job.engine.mode is EngineMode.RANK_ZERO
    builds_one = in_rank_zero or (job.script.builds_engine and job.settings.use_vllm)
    if not builds_one or not job.stack.has(faults.ENGINE_STARTS_A_PROCESS) or faults.is_a_bad_guess(job.stack, "vllm"):
        return
    has_v0 = job.stack.has(HAS_V0_ENGINE)
    if env.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0" or (has_v0 and env.get("VLLM_USE_V1") == "0"):
        return
    # Only the V0 engine can be placed on another GPU than the rank's, as these trainers place it.
    variable = "VLLM_USE_V1" if has_v0 else "VLLM_ENABLE_V1_MULTIPROCESSING"
    yield ENGINE_START_HANG.found(
        f"{job.stack.label('vllm')} would hang while it starts inside a rank, unless {variable}=0",
        help=f"Set {variable}=0.",
        keys=["use_vllm"],
        workaround=Workaround(f"{variable}=0 keeps the engine inside the rank", env={variable: "0"}),
    )


@check
def deepspeed_no_sync(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    shards_gradients = job.sharding.strategy in (Strategy.ZERO2, Strategy.ZERO3)
    # Whoever has this transformers is unlikely to have the newest accelerate, which is what is assumed.
    spans = [
        span for span in faults.NO_SYNC_ASSERTS if span.package != "accelerate" or "accelerate" in job.stack.stated
    ]
    if shards_gradients and job.batch.accumulation_steps > 1 and job.stack.has(*spans):
        yield DEEPSPEED_NO_SYNC.found(
            f"{job.stack.label('transformers')} accumulates under no_sync, which "
            f"{job.stack.label('deepspeed')} rejects from ZeRO stage 2",
            help=f"pip install transformers=={faults.NO_SYNC_ASSERTS[1].before}",
            keys=["gradient_accumulation_steps", "launch.strategy"],
            severity=None if {"transformers", "deepspeed"} <= job.stack.stated else Severity.WARNING,
        )


@check
def zero3_engine_init(situation: Situation) -> Iterator[Finding]:
    job, model = situation.job, situation.facts.model
    if not (job.engine and job.engine.mode is EngineMode.COLOCATE and job.sharding.strategy is Strategy.ZERO3):
        return
    chosen = job.value("vllm_model_impl") == "transformers"
    if chosen or (model and faults.builder_of(model.architecture, job.stack) == "transformers"):
        yield ZERO3_ENGINE_INIT.found(
            f"{job.stack.label('vllm')} builds {model.architecture if model else 'the model'} through transformers, "
            "so ZeRO-3 would shard vLLM's copy and crash it",
            keys=["launch.strategy", "vllm_mode"],
            workaround=Workaround(
                "ZeRO-3 is hidden from transformers while vLLM builds its model", patch="zero3-engine-init"
            ),
        )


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
        if everything.has(*one.spans) and (one.on_import or unused.isdisjoint(one.packages))
    ]
    involved = {package for one in breaks for package in one.packages}
    stack = Stack({name: version for name, version in stated if name not in unused - involved})
    broken_pairs = {one.packages for one in breaks}
    conflicts = [
        one
        for one in conflicts_in(stack.versions)
        if (one.package, one.dependency) not in broken_pairs and not _needs_no_kernels(stack, one)
    ]
    remedy = _pip_line(stack, conflicts) if breaks or conflicts else ""
    findings = [
        UNSUPPORTED_VERSIONS.found(
            f"{stack.label(one.packages[0])} does not work with {stack.label(one.packages[1])}: {one.cause}",
            help=remedy,
            # A trainer of the user's own may have replaced the code of TRL's that fails.
            severity=Severity.WARNING if has_own_trainer and "trl" in one.packages and not one.on_import else None,
        )
        for one in breaks
    ]
    findings += [_conflict(stack, one, remedy) for one in conflicts]
    return (*findings, *_too_new(stack))


def _conflict(stack: Stack, conflict: Conflict, remedy: str) -> Finding:
    bounds = ",".join(sorted(map(str, conflict.allowed), reverse=True))
    is_fatal = _is_fatal(stack, conflict)
    return UNSUPPORTED_VERSIONS.found(
        f"{stack.label(conflict.package)} {'needs' if is_fatal else 'asks for'} {conflict.dependency}{bounds}, "
        f"not {stack.versions[conflict.dependency]}",
        help=remedy,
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
