"""Releases and settings on which vLLM's sleep mode crashes, or samples from the wrong weights."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import trl, vllm

SLEEP_KEY = "vllm_enable_sleep_mode"
_EXPANDABLE = "expandable_segments:True"

SLEEP_LOSES_BUFFERS = Rule(
    "sleep-loses-buffers",
    Severity.ERROR,
    cause="Sleep mode discards vLLM's weights, and TRL sends only parameters again. The router's bias, "
    "such as e_score_correction_bias, is a buffer in transformers, so rollouts are routed to other experts.",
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
    model = context.facts.model
    loses_buffers = job.stack.has(trl.SLEEP_DISCARDS_THE_WEIGHTS, trl.SYNC_LEAVES_BUFFERS_OUT)
    if job.settings.vllm_enable_sleep_mode and loses_buffers and model and model.has_weights_in_buffers:
        yield SLEEP_LOSES_BUFFERS.found(
            f"with sleep mode, vLLM wakes without the trained bias of {model.name}'s routers",
            help=f"Set {SLEEP_KEY}: false.",
            keys=[SLEEP_KEY, "model_name_or_path"],
            correction=Change("vLLM keeps the routers' bias", {SLEEP_KEY: False}),
        )
    for variable, affected in vllm.SLEEP_BREAKS_ON_EXPANDABLE_SEGMENTS.items():
        setting = context.env.get(variable, "")
        if _EXPANDABLE in setting and job.stack.has(affected):
            corrected = setting.replace(_EXPANDABLE, "expandable_segments:False")
            yield SLEEP_EXPANDABLE_SEGMENTS.found(
                f"sleep mode crashes on {job.stack.label('vllm')} while {variable} has {_EXPANDABLE}",
                help=f"Take expandable_segments out of {variable}, or turn sleep mode off.",
                keys=[f"env.{variable}", SLEEP_KEY],
                correction=Change("sleep mode needs a pool of its own", {f"env.{variable}": corrected}),
            )
