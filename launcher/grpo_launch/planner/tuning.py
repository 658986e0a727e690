"""What the user left unset is ours to choose well, even where the default would run."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.devices import tensor_parallel_obstacle
from grpo_launch.checks.kv_cache import KV_CACHE_CRAWLS
from grpo_launch.checks.memory import TIGHT_MEMORY
from grpo_launch.checks.server import starts_a_server
from grpo_launch.checks.sleep import SLEEP_KEY
from grpo_launch.findings import Change, Severity
from grpo_launch.planner.dimensions import LARGEST_TENSOR_PARALLEL_SIZE, server_works
from grpo_launch.planner.evaluation import Evaluation, Identity, identity
from grpo_launch.planner.fixing import Fixer, Step
from grpo_launch.planner.search import WORTHWHILE_FACTOR
from grpo_launch.planner.share import fit_engine
from grpo_launch.units import plural

_SERVER_SIZE_KEYS = tuple(f"launch.server.{kind}_parallel_size" for kind in ("tensor", "data", "pipeline"))


def tuned_engine(fixer: Fixer, evaluation: Evaluation) -> Step | None:
    """For an unset share whose default crawls, or takes the margin."""
    job = evaluation.job
    if evaluation.errors or not job.engine or job.written(job.engine.share_key) is not None:
        return None
    if fixer.has(KV_CACHE_CRAWLS, evaluation):
        engine_keys = (job.engine.share_key, "vllm_tensor_parallel_size", SLEEP_KEY)
        free_keys = {key for key in engine_keys if job.written(key) is None}
        locked_keys = {*fixer.evaluator.locked_keys, *job.keys.keys() - free_keys, "launch.strategy", "launch.offload"}
        step = Fixer(replace(fixer.evaluator, locked_keys=frozenset(locked_keys))).fastest(evaluation)
        is_faster = step and step.after.step_seconds * WORTHWHILE_FACTOR < evaluation.step_seconds
        return step if step and (is_faster or _risks(step.after) < _risks(evaluation)) else None
    if fixer.has(TIGHT_MEMORY, evaluation):
        fitted = fit_engine(evaluation.context, job, lambda _: True, fills_the_cache=True)
        step = fixer.attempt(evaluation, fitted.changes) if fitted else None
        return step if step and _risks(step.after) < _risks(evaluation) else None
    return None


def widened_server(fixer: Fixer, evaluation: Evaluation) -> Step | None:
    """Idle GPUs go to a server of unstated size, in the layout that generates fastest."""
    context, job = evaluation.context, evaluation.job
    if not (context.budget and context.placement.idle_gpus and starts_a_server(context)):
        return None
    if any(job.written(key) is not None for key in _SERVER_SIZE_KEYS):
        return None
    attempts = (fixer.attempt(evaluation, (layout,)) for layout in _server_layouts(evaluation))
    steps = [
        step
        for step in attempts
        if step and server_works(step.after.context) and _risks(step.after) <= _risks(evaluation)
        if step.after.step_seconds < evaluation.step_seconds or not server_works(evaluation.context)
    ]
    return min(steps, key=lambda step: step.after.step_seconds, default=None)


def _server_layouts(evaluation: Evaluation) -> Iterator[Change]:
    context = evaluation.context
    gpus = len(context.placement.engine_gpus) + len(context.placement.idle_gpus)
    for shards in range(1, min(gpus, LARGEST_TENSOR_PARALLEL_SIZE) + 1):
        if tensor_parallel_obstacle(context.job, context.facts.model, shards):
            continue
        for replicas in dict.fromkeys((gpus // shards, 1)):  # not every release can run replicas
            sizes = {key: size for key, size in zip(_SERVER_SIZE_KEYS, (shards, replicas), strict=False) if size > 1}
            yield Change(f"the server takes {plural(shards * replicas - 1, 'idle GPU')}", sizes)


def _risks(evaluation: Evaluation) -> set[Identity]:
    return {identity(finding) for finding in evaluation.findings if finding.severity is not Severity.NOTE}
