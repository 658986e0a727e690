"""Whether the host has the memory and the disk that the job takes."""

import math
from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.estimate.time.step_count import steps_per_epoch
from grpo_launch.facts.machine import Host
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.units import GIB, MIB, gib, plural
from grpo_launch.upstream import vllm

HOST_MEMORY = Rule(
    "host-memory",
    Severity.ERROR,
    cause="Offloaded states, loading or a sleeping engine take more host RAM than the machine or its cgroup allows.",
    fix="Ask for more RAM (Slurm's --mem, Docker's --memory), offload less, or train a LoRA adapter.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA),
    estimated=True,
)
SHM_TOO_SMALL = Rule(
    "shm-too-small",
    Severity.WARNING,
    cause="NCCL, vLLM's workers and data loaders talk through /dev/shm, and a container's default of 64 MiB fills.",
    fix="Start the container with --shm-size=16g or --ipc=host. On Kubernetes, mount a Memory emptyDir at /dev/shm.",
)
DISK_TOO_SMALL = Rule(
    "disk-too-small",
    Severity.ERROR,
    cause="The checkpoints that are kept take more than is free where the output goes.",
    fix="Free some space, move output_dir, or keep fewer checkpoints with save_total_limit.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA, Dependency.DATA),
    estimated=True,
)
OUTPUT_NOT_WRITABLE = Rule(
    "output-not-writable",
    Severity.ERROR,
    cause="output_dir cannot be created or written.",
    fix="Point output_dir at a folder that you may write.",
    depends_on=(Dependency.SETTINGS,),
)

_ADVISED_SHM_BYTES = GIB  # NCCL's troubleshooting guide
_NO_ROOM = "Free some space or move output_dir; save_only_model: true leaves out the optimizer, but cannot resume."
_NO_OFFLOAD = Change("the host has too little RAM to offload to", sets={"launch.offload": "none"})
_TIGHT_FRACTION = 0.9  # the system, the data and the rewards need the rest


@check
def check_host_memory(context: CheckContext) -> Iterator[Outcome]:
    job, host, budget = context.job, context.facts.machine.host, context.budget
    if budget is None:
        return
    needed_bytes = sum(budget.host.values())
    if host.memory_bytes is None:
        yield Skipped("host memory", f"it is not stated; the run needs about {gib(needed_bytes)} of RAM")
        return
    if needed_bytes <= _TIGHT_FRACTION * host.memory_bytes:
        return
    parts = sorted(budget.host.items(), key=lambda part: -part[1])
    offloads = job.sharding.offload != "none"
    yield HOST_MEMORY.found(
        f"the run needs about {gib(needed_bytes)} of host RAM, and "
        f"{'its cgroup allows' if host.memory_is_limited else 'the machine has'} {gib(host.memory_bytes)}",
        help=None
        if offloads
        else "Ask for more RAM, or use a smaller model, fewer ranks or ZeRO-3, which loads shards.",
        keys=["launch.offload" if offloads else "model_name_or_path"],
        notes=[", ".join(f"{name.replace('_', ' ')} {gib(size)}" for name, size in parts[:3])],
        severity=Severity.ERROR if needed_bytes > host.memory_bytes else Severity.WARNING,
        correction=_NO_OFFLOAD if offloads and needed_bytes > host.memory_bytes else None,
    )


@check
def check_shared_memory(context: CheckContext) -> Iterator[Outcome]:
    job, host, placement = context.job, context.facts.machine.host, context.placement
    if len(placement.trainer_gpus) + len(placement.engine_gpus) < 2:
        return
    if host.shm_bytes is None:
        yield Skipped("/dev/shm", "its size is not stated")
    elif _server_has_workers(context) and host.shm_bytes < vllm.SERVER_QUEUE_BYTES:
        yield SHM_TOO_SMALL.found(
            f"/dev/shm has {_mib(host.shm_bytes)} free, and a tensor-parallel vLLM server takes "
            f"{_mib(vllm.SERVER_QUEUE_BYTES)} for its first queue alone",
            keys=["launch.server.tensor_parallel_size"],
            severity=Severity.ERROR if job.stack.has(vllm.SERVER_CHECKS_SHARED_MEMORY) else Severity.WARNING,
        )
    else:
        yield from small_shared_memory(host)


@check
def check_output_folder(context: CheckContext) -> Iterator[Outcome]:
    if problem := context.facts.machine.host.output_problem:
        yield OUTPUT_NOT_WRITABLE.found(f"output_dir cannot be written: {problem}", keys=["output_dir"])


@check
def check_disk(context: CheckContext) -> Iterator[Outcome]:
    job, budget, model = context.job, context.budget, context.facts.model
    free_bytes = context.facts.machine.host.disk_free_bytes
    if budget is None or model is None:
        return
    checkpoint_bytes = budget.trainer.checkpoint_bytes
    saves = _saves(context)
    # The model is saved at the end, beside the checkpoints, in 16 bits or more. An adapter's size is negligible.
    final_bytes = 0 if job.settings.use_peft else 2 * model.parameters
    limit = job.value("save_total_limit") or math.inf
    if limit <= 0:
        limit = math.inf

    def needed_bytes(saves: int, limit: float) -> float:
        # The oldest checkpoint is deleted only after the next is written.
        return max(min(saves, limit + 1) * checkpoint_bytes, min(saves, limit) * checkpoint_bytes + final_bytes)

    least_saves = 1 if saves is None else saves
    needed = needed_bytes(least_saves, limit)
    if free_bytes is None:
        yield Skipped("disk space", f"it is not stated; the output takes {gib(needed)} or more")
    elif needed > free_bytes:
        copies = int(min(least_saves, limit + 1))
        what = f"{plural(copies, 'checkpoint')} of {gib(checkpoint_bytes)} and the model" if copies else "the model"
        affordable = (free_bytes - max(checkpoint_bytes, final_bytes)) // max(1, checkpoint_bytes)
        fewer = Change("so that the checkpoints fit the disk", sets={"save_total_limit": affordable})
        # A run that resumes has written some of them already, and they no longer count as free.
        is_certain = not job.value("resume_from_checkpoint") or checkpoint_bytes > free_bytes
        yield DISK_TOO_SMALL.found(
            f"the output takes {gib(needed)} of disk ({what}), and {gib(free_bytes)} is free",
            help=f"Set save_total_limit: {affordable}, or move output_dir." if affordable > 0 else _NO_ROOM,
            keys=["output_dir", "save_total_limit", "save_steps"],
            severity=Severity.ERROR if is_certain else Severity.WARNING,
            suggestion=fewer if affordable > 0 else None,
        )
    elif saves is None:
        yield Skipped("disk space", "the first checkpoint fits, but how many more follow is not known")


def small_shared_memory(host: Host) -> Iterator[Finding]:
    # Less is free than the container was given, so half the advised size is the line.
    if host.shm_bytes is not None and host.shm_bytes < _ADVISED_SHM_BYTES // 2:
        yield SHM_TOO_SMALL.found(
            f"/dev/shm has {_mib(host.shm_bytes)} free; NCCL may need {gib(_ADVISED_SHM_BYTES)} of shared memory "
            "between GPUs, and fails with a bus error or a system error without it"
        )


def _server_has_workers(context: CheckContext) -> bool:
    engine = context.job.engine
    if engine is None or engine.mode is not EngineMode.SERVER or not context.placement.engine_gpus:
        return False
    return engine.arguments.tensor_parallel_size > 1


def _saves(context: CheckContext) -> int | None:
    """How many checkpoints the run writes. None: at least one."""
    job = context.job
    strategy, interval = job.value("save_strategy"), job.value("save_steps")
    if strategy in (None, "no"):
        return 0
    per_epoch = steps_per_epoch(job, context.facts)
    epochs = job.value("num_train_epochs") or 0
    steps = job.settings.max_steps if job.settings.max_steps > 0 else per_epoch and per_epoch * epochs
    if strategy == "epoch":
        interval = per_epoch
    elif strategy != "steps":
        return None
    if not steps or not interval or not 0 < interval < math.inf or not 0 < steps < math.inf:
        return None
    every: float = math.ceil(steps * interval) if interval < 1 else interval  # below 1 it is a fraction of the run
    return math.ceil(float(steps) / every)


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / MIB:,.0f} MiB"
