"""Releases and settings on which vLLM's sleep mode crashes, or samples from the wrong weights."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import trl, vllm_faults
from grpo_launch.upstream.safe_corrections import SLEEP_DISCARDS_THE_WEIGHTS

SLEEP_KEY = "vllm_enable_sleep_mode"
_EXPANDABLE = "expandable_segments:True"

SLEEP_STALE_WEIGHTS = Rule(
    "sleep-stale-weights",
    Severity.ERROR,
    cause="On some releases of TRL the engine wakes without the trained weights, so rollouts silently come from the "
    "initial checkpoint.",
    fix="Sleep mode is turned off. TRL 1.10 and later are sound.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
SLEEP_LOSES_BUFFERS = Rule(
    "sleep-loses-buffers",
    Severity.ERROR,
    cause="Sleep mode discards vLLM's weights, and TRL sends only parameters again. The router's "
    "e_score_correction_bias is a buffer in transformers, so rollouts are routed to other experts.",
    fix="Sleep mode is turned off.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE, Dependency.MODEL),
)
SLEEP_EXPANDABLE_SEGMENTS = Rule(
    "sleep-expandable-segments",
    Severity.ERROR,
    cause="Sleep mode needs a memory pool of its own, which torch's expandable segments cannot provide.",
    fix="expandable_segments is turned off for the run.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)


@check
def sleep_mode(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not (job.engine and job.engine.arguments.enable_sleep_mode):
        return
    if when := _wakes_stale(job):
        yield SLEEP_STALE_WEIGHTS.found(
            f"with sleep mode, {job.stack.label('trl')} generates without the trained weights {when}",
            help=f"Set {SLEEP_KEY}: false, or move to trl 1.10 or later.",
            keys=[SLEEP_KEY],
            correction=Change("rollouts come from the trained weights", {SLEEP_KEY: False}),
        )
    model = context.facts.model
    is_trls_sleep = job.settings.vllm_enable_sleep_mode and job.stack.has(SLEEP_DISCARDS_THE_WEIGHTS)
    if is_trls_sleep and model and model.has_weights_in_buffers:
        yield SLEEP_LOSES_BUFFERS.found(
            f"with sleep mode, vLLM wakes without the e_score_correction_bias of {model.name}'s routers",
            help=f"Set {SLEEP_KEY}: false.",
            keys=[SLEEP_KEY, "model_name_or_path"],
            correction=Change("vLLM keeps the routers' bias", {SLEEP_KEY: False}),
        )
    for variable, affected in vllm_faults.SLEEP_BREAKS_ON_EXPANDABLE_SEGMENTS.items():
        setting = context.env.get(variable, "")
        if _EXPANDABLE in setting and job.stack.has(affected):
            mended = setting.replace(_EXPANDABLE, "expandable_segments:False")
            yield SLEEP_EXPANDABLE_SEGMENTS.found(
                f"sleep mode crashes on {job.stack.label('vllm')} while {variable} has {_EXPANDABLE}",
                help=f"Take expandable_segments out of {variable}, or turn sleep mode off.",
                keys=[f"env.{variable}", SLEEP_KEY],
                correction=Change("sleep mode needs a pool of its own", {f"env.{variable}": mended}),
            )


def _wakes_stale(job: Job) -> str | None:
    if not job.settings.vllm_enable_sleep_mode:
        return None
    if job.stack.has(trl.SLEEP_RESTORES_STALE_WEIGHTS):
        return "at every step"
    if job.stack.has(trl.SLEEP_NEEDS_A_STEP_BETWEEN_GENERATIONS):
        if job.batch.steps_per_generation * job.settings.num_iterations < job.batch.accumulation_steps:
            return "after the first generation of each step"
        if job.settings.evaluates:
            return "during and after each evaluation"
    return None
