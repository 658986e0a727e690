"""Assigning GPUs by what is free."""

from collections.abc import Sequence
from dataclasses import replace

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.server import names_a_server
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu
from grpo_launch.units import GIB
from grpo_launch.upstream import trl

# A desktop or an idle notebook takes less than this; the budget allows for those instead of leaving the GPU out.
_BUSY_FRACTION = 0.25


def default_ranks(job: Job, facts: Facts) -> int:
    """Every usable GPU that the engine does not need, on every machine."""
    if job.settings.use_cpu:
        return job.num_machines
    candidates = _candidates(job, facts)
    usable = [gpu for gpu in candidates if not is_busy(gpu)] or candidates
    return max(1, len(usable) - _engine_gpu_count(job, facts)) * job.num_machines


def place(job: Job, facts: Facts) -> Placement:
    if job.settings.use_cpu:
        return Placement()
    candidates = _candidates(job, facts)
    ranks = job.ranks_per_machine
    position = _engine_position(job, len(candidates))
    engine_count = _engine_gpu_count(job, facts) if position is None else int(position >= ranks)
    skipped_count = max(0, position - ranks) if position is not None else 0
    needed = ranks + skipped_count + engine_count

    chosen = _freest(candidates, needed)
    chosen_indices = {gpu.index for gpu in chosen}
    others = (gpu for gpu in named_gpus(job, facts) if gpu.index not in chosen_indices)
    trainer_gpus, engine_gpus = chosen[:ranks], chosen[ranks + skipped_count :]
    working_indices = {gpu.index for gpu in trainer_gpus + engine_gpus}
    return Placement(
        trainer_gpus=trainer_gpus,
        skipped_gpus=chosen[ranks : ranks + skipped_count],
        engine_gpus=engine_gpus,
        shared_gpu=trainer_gpus[position] if position is not None and position < len(trainer_gpus) else None,
        busy_gpus=tuple(gpu for gpu in others if is_busy(gpu) or gpu.index in facts.locked_gpus),
        idle_gpus=tuple(gpu for gpu in candidates if gpu.index not in working_indices and not is_busy(gpu)),
        missing_gpus=needed - len(chosen),
    )


def named_gpus(job: Job, facts: Facts) -> Sequence[Gpu]:
    """The GPUs that the user's launcher is limited to, in the order given."""
    gpus = facts.machine.gpus
    if job.launcher_config.gpu_ids is None:
        return gpus
    names = dict.fromkeys(job.launcher_config.gpu_ids)
    if not any(gpu.uuid for gpu in gpus) and all(name.startswith(("GPU-", "MIG-")) for name in names):
        # GPUs that are only described have no UUID, so any of them can stand for the one that is meant.
        named = ((gpu, name, name.startswith("MIG-")) for gpu, name in zip(gpus, names, strict=False))
        return [replace(gpu, uuid=name, is_mig=is_slice, needs_uuid=is_slice) for gpu, name, is_slice in named]
    matches = (
        next((gpu for gpu in gpus if name == str(gpu.index) or (gpu.uuid or "").startswith(name)), None)
        for name in names
    )
    return [gpu for gpu in matches if gpu]


def _candidates(job: Job, facts: Facts) -> Sequence[Gpu]:
    return [gpu for gpu in named_gpus(job, facts) if gpu.index not in facts.locked_gpus]


def is_busy(gpu: Gpu) -> bool:
    return gpu.total_bytes - gpu.free_bytes > _BUSY_FRACTION * gpu.total_bytes


def _freest(gpus: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    if count >= len(gpus):
        return tuple(gpus)
    # Whole GiB, so that a few stray MiB do not split neighbours, which usually share the faster link.
    ranked = sorted(gpus, key=lambda gpu: (is_busy(gpu), -round(gpu.free_bytes / GIB)))
    chosen = {gpu.index for gpu in ranked[:count]}
    return tuple(gpu for gpu in gpus if gpu.index in chosen)


def _engine_gpu_count(job: Job, facts: Facts) -> int:
    if job.engine is None or names_a_server(job) or facts.server_answers:
        return 0
    return job.engine.own_gpu_count


def _engine_position(job: Job, gpu_count: int) -> int | None:
    """Where among the visible GPUs an engine inside rank 0 will sit."""
    if job.engine_mode is not EngineMode.RANK_ZERO:
        return None
    _, _, number = (job.settings.vllm_device or "auto").partition(":")
    if number.isdecimal():
        return int(number)
    return 0 if gpu_count == 1 and job.stack.has(trl.ENGINE_MAY_SHARE_A_LONE_GPU) else job.ranks
