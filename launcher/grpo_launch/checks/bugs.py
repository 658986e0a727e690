"""The job against the table of bugs in `upstream/bugs`."""

import shlex
from collections.abc import Iterator

from grpo_launch.checks.adapter_targets import ADAPTER_ON_HEAD
from grpo_launch.checks.adapters import ADAPTER_CHECKPOINTING
from grpo_launch.checks.bug_conditions import bugs_of, run_of
from grpo_launch.checks.fsdp import FSDP_UNSUPPORTED
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.sampling import IMPORTANCE_RATIO_BIAS
from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.config.job import Job
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.bugs.bug import Bug, Effect, Run
from grpo_launch.upstream.compatibility import nearest_trl_without
from grpo_launch.upstream.faults import is_a_bad_guess

_UPGRADE = "Install the release that the message names, or use the setting that it gives."

KNOWN_CRASH = Rule(
    "known-crash",
    Severity.ERROR,
    cause="This release has a [known bug](bugs.md) that crashes or hangs a run with these settings. It is a warning "
    "where that depends on something which cannot be seen beforehand.",
    fix=_UPGRADE,
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
KNOWN_WRONG_RESULT = Rule(
    "known-wrong-result",
    Severity.ERROR,
    cause="This release has a [known bug](bugs.md) through which these settings silently train something else. It is a "
    "warning where the bias is slight or depends on the data, and a note where only a logged figure is wrong.",
    fix=_UPGRADE,
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
SHARDED_REWARD_MODEL = Rule(
    "sharded-reward-model",
    Severity.ERROR,
    cause="ZeRO-3 shards a reward model as it loads, and this release of TRL gives it no engine to gather it.",
    fix="Use ZeRO-2, or a later TRL.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
ADAPTER_PRECISION = Rule(
    "adapter-precision",
    Severity.ERROR,
    cause="Under ZeRO-3, one release of DeepSpeed gathers float32 adapters into 16-bit buffers, and stops at the first "
    "optimizer step.",
    fix="Upgrade DeepSpeed.",
    depends_on=(Dependency.SETTINGS, Dependency.LORA),
)
ADAPTER_DEADLOCK = Rule(
    "adapter-deadlock",
    Severity.WARNING,
    cause="With adapters, a colocated engine's tensor-parallel collectives can race with the gradient all-reduce and "
    "hang, above all without NVLink.",
    fix="Upgrade TRL, or set vllm_tensor_parallel_size to 1.",
    depends_on=(Dependency.SETTINGS, Dependency.LORA, Dependency.ENGINE),
)
SLEEP_STALE_WEIGHTS = Rule(
    "sleep-stale-weights",
    Severity.ERROR,
    cause="On some releases of TRL the engine wakes without the trained weights, so rollouts silently come from the "
    "initial checkpoint.",
    fix="Sleep mode is turned off. TRL 1.10 and later are sound.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)

_OWN_RULES = (
    ADAPTER_CHECKPOINTING,
    ADAPTER_DEADLOCK,
    ADAPTER_ON_HEAD,
    ADAPTER_PRECISION,
    FSDP_UNSUPPORTED,
    IMPORTANCE_RATIO_BIAS,
    SHARDED_REWARD_MODEL,
    SLEEP_STALE_WEIGHTS,
    UNSUPPORTED_VERSIONS,
)
_RULES_BY_CODE = {rule.code: rule for rule in _OWN_RULES}
_SEVERITIES = {
    Effect.CRASH: Severity.ERROR,
    Effect.WRONG: Severity.ERROR,
    Effect.BIAS: Severity.WARNING,
    Effect.MISREPORT: Severity.NOTE,
}


@check
def known_bugs(context: CheckContext) -> Iterator[Finding]:
    job, run = context.job, run_of(context)
    for bug in bugs_of(run, job.stack):
        if not any(is_a_bad_guess(job.stack, versions.package) for versions in bug.releases):
            yield _finding(bug, run, job)


def rule_of(bug: Bug) -> Rule:
    if bug.code:
        return _RULES_BY_CODE[bug.code]
    return KNOWN_CRASH if bug.effect is Effect.CRASH else KNOWN_WRONG_RESULT


def advice(bug: Bug, upgrade: str | None) -> str:
    ways = [f"set {bug.setting}"] * bool(bug.avoid) + ([upgrade] if upgrade else [])
    sentence = ", or ".join(ways) or "no release fixes this, so change the settings"
    return f"{sentence[0].upper()}{sentence[1:]}"


def _finding(bug: Bug, run: Run, job: Job) -> Finding:
    stack = job.stack
    # An assumed release is a guess, and a build from source may hold the fix already.
    is_known = all(
        versions.package in stack.stated and not stack.versions[versions.package].is_prerelease
        for versions in bug.releases
    )
    is_certain = is_known and bool(bug.surely(run)) and not bug.workaround
    severity = _SEVERITIES[bug.effect]
    can_avoid = (
        bug.avoid and is_certain and not ("launch.strategy" in bug.avoid and job.launcher_config.launcher_is_fixed)
    )
    change = Change(f"it avoids a bug of {stack.label(bug.package)}", bug.avoid) if can_avoid else None
    beside = "".join(f" beside {stack.label(versions.package)}" for versions in bug.releases[1:])
    return rule_of(bug).found(
        f"with {bug.case}, {stack.label(bug.package)}{beside} {bug.symptom}",
        help=advice(bug, _upgrade(bug, run, job)),
        keys=[key for key in bug.keys if key in job.keys or key.startswith("launch.")],
        severity=Severity.WARNING if severity is Severity.ERROR and not is_certain else severity,
        correction=change if bug.avoiding_is_safe else None,
        workaround=bug.workaround,
        suggestion=None if bug.avoiding_is_safe else change,
    )


def _upgrade(bug: Bug, run: Run, job: Job) -> str | None:
    if not bug.fixed_in:
        return None
    if bug.package != "trl":
        return f"upgrade: pip install '{bug.package}>={bug.fixed_in}'"
    stack = job.stack
    in_use = stack.stated & {"transformers", "accelerate", *["vllm"] * bool(run.engine)}
    stated = tuple((name, version) for name, version in stack.versions.items() if name in in_use or name == "trl")
    fatal = (each for each in BUGS if _SEVERITIES[each.effect] is Severity.ERROR and not each.workaround)
    in_the_way = (bug, *(each for each in fatal if each.when and each.when(run) and each.surely(run)))
    pins = nearest_trl_without(tuple(each.releases for each in in_the_way), stated, stack.trainer)
    return f"upgrade: {shlex.join(['pip', 'install', *pins])}" if pins else f"use trl {bug.fixed_in} or later"
