"""What would work when no safe change does. These change the experiment, so only `--fix all` takes one."""

import re
from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Sharding
from grpo_launch.findings import COMMAND_MARK, Change
from grpo_launch.log import log
from grpo_launch.planner.devices import default_ranks, is_busy
from grpo_launch.planner.dimensions import wider_servers
from grpo_launch.planner.evaluation import Evaluation, Evaluator, describe_edits
from grpo_launch.planner.fixing import Fixer
from grpo_launch.planner.gpu_count import fewest_gpus
from grpo_launch.units import GIB, gib, plural

_SHORTEST_USEFUL_COMPLETION_TOKENS = 256
_SMALLER_MARGINS_GIB = (0, 0.5, 1)
_SHARDING_FLAG = re.compile(r"--launch\.(strategy|offload)[= ]\w+ ?")


def what_would_work(evaluator: Evaluator, evaluation: Evaluation) -> tuple[str, Change | None]:
    """Advice for a job that does not fit, and the best change in it. Each option has been budgeted and checked."""
    context, job = evaluation.context, evaluation.job
    log.debug("no safe change fits, so what follows is tried only for advice")
    options, command = [], ""
    if job.launcher_config.launcher_is_fixed:
        relaunched = replace(job, launcher_config=replace(job.launcher_config, launcher_is_fixed=False))
        fitted = Fixer(Evaluator(evaluator.facts)).could_fit(relaunched)
        if fitted and (sharding := fitted.job.sharding) != job.sharding:
            options.append(f"a new launch under {sharding.strategy.value}")
            command = _relaunch_command(job, sharding)

    needs_only_a_new_launch = bool(options)
    unsafe = (change for change in _unsafe_changes(context) if evaluator.allows(change, job))
    best = next((change for change in unsafe if _helps(change, evaluator, evaluation)), None)
    if best:
        options.append(describe_edits([best]))
    unproven = Fixer(evaluator).unproven_fit(evaluation)
    if unproven and (reason := evaluator.why_unsafe(job, unproven.after.job)):
        sets = {key: value for change in unproven.changes for key, value in change.sets.items()}
        best = Change(reason, sets, tuple(key for change in unproven.changes for key in change.removes))
        options.insert(0, f"{describe_edits([best])} ({reason})")
    if near_miss := _near_miss(evaluator, evaluation):
        options.insert(0, near_miss)
    if _fits_on_idle_gpus(evaluator, context):
        options.insert(0, "these GPUs free of other work")
    elif context.placement.trainer_gpus and not needs_only_a_new_launch:
        gpu = context.placement.trainer_gpus[0]
        present = len(context.placement.visible_gpus) * job.num_machines
        needed = fewest_gpus(job, context.facts, gpu, at_least=present + 1)
        if needed:
            options.append(f"{plural(needed.count, 'GPU')} of this kind")
    advice = (
        f"It would fit with {', or with '.join(options)}." if options else "It needs a smaller model or larger GPUs."
    )
    return f"No safe change makes this fit. {advice}{command}", best


def _near_miss(evaluator: Evaluator, evaluation: Evaluation) -> str | None:
    """Safe changes that fit, but only within the margin."""
    assert evaluation.context.budget is not None
    margin_bytes = max((gpus.margin_bytes for gpus in evaluation.context.budget.gpus), default=0)
    nearest = None
    for margin_gib in (each for each in _SMALLER_MARGINS_GIB if each * GIB < margin_bytes):
        smaller = Change("", {"launch.margin_gib": margin_gib})
        step = Fixer(evaluator).make_fit(evaluator.evaluate(evaluation.job.changed(smaller)))
        if step is None or step.after.context.budget is None:
            break
        spare = gib(min(gpus.spare_bytes for gpus in step.after.context.budget.gpus))
        nearest = f"{describe_edits([*step.changes, smaller])} (a near miss: only {spare} to spare)"
    return nearest


def _relaunch_command(job: Job, sharding: Sharding) -> str:
    """The user's own line with this sharding, on a line of its own. Nothing where no flag of ours could choose it."""
    if not job.launcher_config.typed_line:
        return ""
    offload = f" --launch.offload {sharding.offload}" if {sharding.offload, job.sharding.offload} != {"none"} else ""
    others = _SHARDING_FLAG.sub("", job.launcher_config.typed_line).strip()
    return f"{COMMAND_MARK}grpo-launch --launch.strategy {sharding.strategy.value}{offload} {others}"


def _unsafe_changes(context: CheckContext) -> Iterator[Change]:
    job, budget = context.job, context.budget
    assert budget is not None
    for wider in wider_servers(context):
        ranks = default_ranks(job.changed(wider), context.facts)
        if ranks < job.ranks:
            reason = "the server takes GPUs from the trainer, whose batch shrinks"
            yield Change(reason, {**wider.sets, "launch.num_processes": ranks})
    lighter: dict[str, object] = {}
    if budget.trainer.load_dtype == "float32" and "dtype" in job.keys:
        lighter["dtype"] = "bfloat16"
        yield Change("half the memory for weights, at lower precision", dict(lighter))
    if not job.settings.use_peft and "use_peft" in job.keys:
        lighter["use_peft"] = True
        yield Change("LoRA trains a small adapter instead of every weight", dict(lighter))
    if "steps_per_generation" in job.keys and not job.settings.generation_batch_size:
        for steps in _halved(job.batch.steps_per_generation, least=1):
            yield Change("fewer completions are generated at once", {"steps_per_generation": steps})
    shorter = list(_halved(budget.lengths.completion_tokens, least=_SHORTEST_USEFUL_COMPLETION_TOKENS))
    yield from (Change("shorter completions", {"max_completion_length": tokens}) for tokens in shorter)
    if job.engine and not context.placement.engine_gpus:  # its own GPUs would have to be placed anew
        yield Change("no second copy of the weights, but much slower generation", {"use_vllm": False})
    for tokens in shorter if lighter else ():
        yield Change("a lighter policy and shorter completions", {**lighter, "max_completion_length": tokens})


def _halved(number: int, *, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number


def _fits_on_idle_gpus(evaluator: Evaluator, context: CheckContext) -> bool:
    job, machine = context.job, context.facts.machine
    if not any(map(is_busy, context.placement.visible_gpus)):
        return False
    idle = tuple(replace(gpu, free_bytes=gpu.total_bytes) for gpu in machine.gpus)
    facts = replace(context.facts, machine=replace(machine, gpus=idle))
    return Fixer(replace(evaluator, facts=facts)).could_fit(job) is not None


def _helps(change: Change, evaluator: Evaluator, evaluation: Evaluation) -> bool:
    fitted = Fixer(evaluator).could_fit(evaluation.job.changed(change))
    return fitted is not None and fitted.errors <= evaluation.errors
