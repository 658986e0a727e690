"""The safe changes that save memory. Each dimension lists its options from the highest memory to the lowest."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.batch import smallest_eval_batch
from grpo_launch.checks.devices import colocation, tensor_parallel_obstacle
from grpo_launch.checks.registry import CheckContext
from grpo_launch.checks.server import starts_a_server
from grpo_launch.checks.sleep import SLEEP_KEY, sleep_mode
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.launch import Offload
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.findings import Change

LARGEST_TENSOR_PARALLEL_SIZE = 8  # one NVLink domain

# No offload before offload, less sharding before more. FSDP2 serves where DeepSpeed is not installed.
_SHARDINGS: tuple[tuple[Strategy, Offload], ...] = (
    (Strategy.DDP, "none"),
    (Strategy.ZERO1, "none"),
    (Strategy.ZERO2, "none"),
    (Strategy.ZERO3, "none"),
    (Strategy.FSDP2, "none"),
    (Strategy.ZERO2, "optimizer"),
    (Strategy.ZERO3, "optimizer"),
    (Strategy.ZERO3, "all"),
)


def shardings(job: Job) -> list[Change]:
    if job.settings.use_cpu or job.launcher_config.launcher_is_fixed:
        return []
    current = job.sharding
    changes = []
    for strategy, offload in _SHARDINGS:
        shards_nothing = job.ranks == 1 and offload == "none" and strategy is not Strategy.DDP
        if (strategy, offload) == (current.strategy, current.offload) or shards_nothing:
            continue
        sets = {"launch.strategy": strategy.value} | ({"launch.offload": offload} if offload != current.offload else {})
        reason = (
            "the fastest strategy that fits" if offload == "none" else "nothing fits without host RAM; this is slower"
        )
        changes.append(Change(reason, sets))
    return changes


def tensor_parallel_sizes(context: CheckContext) -> list[Change]:
    job = context.job
    if job.engine_mode is not EngineMode.COLOCATE:
        return []
    return [change for size, change in _larger_tensor_parallel_sizes(context) if job.ranks_per_machine % size == 0]


def engine_moves(context: CheckContext) -> list[Change]:
    """Other GPUs for a server that we start: more of its own, or the trainer's."""
    job = context.job
    if not starts_a_server(context):
        return []
    return [*wider_servers(context), *([colocation(job)] if "vllm_mode" in job.keys else [])]


def wider_servers(context: CheckContext) -> list[Change]:
    """Only for a server that lacks memory on GPUs of its own."""
    if context.job.engine_mode is not EngineMode.SERVER or server_works(context):
        return []
    return [change for _, change in _larger_tensor_parallel_sizes(context)]


def server_works(context: CheckContext) -> bool:
    servers = (gpus for gpus in context.budget.gpus if gpus.role is GpuRole.ENGINE) if context.budget else ()
    return all(gpus.keeps_margin and gpus.engine and gpus.engine.holds_one_request() for gpus in servers)


def _larger_tensor_parallel_sizes(context: CheckContext) -> Iterator[tuple[int, Change]]:
    if (engine := context.job.engine) and (key := engine.tensor_parallel_key):
        for size in range(engine.arguments.tensor_parallel_size + 1, LARGEST_TENSOR_PARALLEL_SIZE + 1):
            if not tensor_parallel_obstacle(context.job, context.facts.model, size):
                yield size, Change(f"each GPU holds 1/{size} of vLLM's weights", {key: size})


def sleep(context: CheckContext) -> list[Change]:
    job = context.job
    if job.engine_mode is not EngineMode.COLOCATE or SLEEP_KEY not in job.keys or job.settings.vllm_enable_sleep_mode:
        return []
    change = Change("vLLM gives its memory back while the trainer works", {SLEEP_KEY: True})
    return [] if any(sleep_mode(replace(context, job=job.changed(change)))) else [change]


def checkpointing(job: Job) -> list[Change]:
    if job.settings.gradient_checkpointing:
        return []
    key = "activation_checkpointing" if "activation_checkpointing" in job.recipe else "gradient_checkpointing"
    return [Change("activations are recomputed instead of kept", {key: True})]


def eval_batch(job: Job) -> list[Change]:
    smallest = smallest_eval_batch(job)
    if not job.settings.evaluates or job.settings.per_device_eval_batch_size <= smallest:
        return []
    return [Change("the smallest that holds whole groups", {"per_device_eval_batch_size": smallest})]
