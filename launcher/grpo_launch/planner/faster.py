"""What would be faster than a job that runs. It is only said: what the user wrote is kept."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.kv_cache import KV_CACHE_CRAWLS
from grpo_launch.checks.registry import CheckContext
from grpo_launch.checks.sleep import SLEEP_KEY
from grpo_launch.checks.waste import FASTER_SETTING
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.lengths import rounded_length
from grpo_launch.estimate.time.run_time import why_unknown
from grpo_launch.estimate.time.step import step_of
from grpo_launch.findings import Change, Finding
from grpo_launch.planner import dimensions
from grpo_launch.planner.evaluation import Evaluation, Evaluator, describe_edits
from grpo_launch.planner.search import Changes
from grpo_launch.planner.share import fit_engine

_NOTABLE_SAVING = 1 / 3  # of a step; less could be the estimate's error


def with_faster_setting(evaluator: Evaluator, evaluation: Evaluation) -> list[Finding]:
    """A generation that crawls is told how not to. Any other job gets a note."""
    findings = list(evaluation.findings)
    if (found := _fastest(evaluator, evaluation)) is None:
        return findings
    changes, seconds = found
    advice = f"{1 - seconds / evaluation.step_seconds:.0%} less time with {describe_edits(changes)}"
    if any(finding.rule is KV_CACHE_CRAWLS for finding in findings):
        help = f"A step would take about {advice}."
        return [replace(each, help=help) if each.rule is KV_CACHE_CRAWLS else each for each in findings]
    keys = [key for change in changes for key in change.sets]
    note = FASTER_SETTING.found(
        f"a step would take about {advice}", help=f"That fits too: {changes[0].reason}.", keys=keys
    )
    return [*findings, note] if evaluator.stands_by(note, evaluation.job) else findings


def _fastest(evaluator: Evaluator, evaluation: Evaluation) -> tuple[Changes, float] | None:
    context, job, before = evaluation.context, evaluation.job, evaluation.context.budget
    if evaluation.errors or why_unknown(job, context.placement, before):
        return None
    assert before is not None
    step = step_of(job, context.facts, context.placement, before)
    notable_seconds = _NOTABLE_SAVING * evaluation.step_seconds
    options = [
        *(_for_generation(context) if step.generation_seconds > notable_seconds else ()),
        *(_for_training(job) if step.training_seconds > notable_seconds else ()),
    ]
    timed = []
    for changes in options:
        changed = job.changed(*changes)
        if not all(evaluator.allows(change, job) for change in changes):
            continue
        if evaluator.why_unsafe(job, changed) or evaluator.why_unsafe(changed, job):
            continue
        fitted = fit_engine(context, changed, lambda key: key not in job.script.assigns, fills_the_cache=True)
        if fitted and fitted.budget.trainer.has_master_weights >= before.trainer.has_master_weights:
            seconds = step_of(changed, context.facts, context.placement, fitted.budget).seconds
            timed.append((changes + fitted.changes, seconds))
    for changes, seconds in sorted(timed, key=lambda pair: pair[1]):
        if seconds < evaluation.step_seconds - notable_seconds and not evaluator.evaluate(job.changed(*changes)).errors:
            return changes, seconds
    return None


def _for_generation(context: CheckContext) -> Iterator[Changes]:
    job, budget, model = context.job, context.budget, context.facts.model
    assert budget is not None
    assert model is not None
    if job.engine is None:
        if "vllm_mode" in job.keys:
            sets: dict[str, object] = {"use_vllm": True, "vllm_mode": "colocate"}
            if "vllm_max_model_length" in job.keys and not budget.lengths.prompt_is_assumed:
                tokens = budget.lengths.prompt_tokens + budget.lengths.completion_tokens
                sets["vllm_max_model_length"] = rounded_length(tokens, job, model)
            yield (Change("vLLM generates, with slightly other rounding", sets),)
        return
    if budget.concurrent_sequences < budget.engine_sequences:
        yield ()  # the share alone
        sleeps: list[Changes] = [(), *((change,) for change in dimensions.sleep(context))]
        yield from sleeps[1:]
        yield from ((size, *sleep) for size in dimensions.tensor_parallel_sizes(context) for sleep in sleeps)
    if job.engine.mode is EngineMode.COLOCATE and job.settings.vllm_enable_sleep_mode:
        yield (Change("vLLM stays awake", {SLEEP_KEY: False}),)
    if job.engine.mode is EngineMode.COLOCATE and job.engine.arguments.tensor_parallel_size > 1:
        yield (Change("each GPU generates on its own", {"vllm_tensor_parallel_size": 1}),)


def _for_training(job: Job) -> Iterator[Changes]:
    if not job.sharding.is_plain_ddp:
        for change in dimensions.shardings(job):
            if change.sets.get("launch.offload", job.sharding.offload) == "none":
                yield (replace(change, reason="less is sent between the GPUs and the host"),)
    settings = job.settings
    for factor in (factor for factor in (2, 4, 8) if settings.gradient_accumulation_steps % factor == 0):
        if job.batch.steps_per_generation % factor == 0:
            sets = {
                "per_device_train_batch_size": settings.per_device_train_batch_size * factor,
                "gradient_accumulation_steps": settings.gradient_accumulation_steps // factor,
            }
            if settings.steps_per_generation:
                sets["steps_per_generation"] = settings.steps_per_generation // factor
            yield (Change("the same completions in fewer passes", sets),)
