"""Whether there are GPUs for every rank and for the engine, and whether the engine divides over them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.server import names_a_server, server_url
from grpo_launch.facts.model import Mixer, Model
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.units import gib, index_ranges, plural

NOT_ENOUGH_GPUS = Rule(
    "not-enough-gpus",
    Severity.ERROR,
    cause="There are more ranks than GPUs. accelerate would put two ranks on one GPU, and NCCL would fail or hang.",
    fix="Start fewer ranks, or make more GPUs visible.",
    depends_on=(Dependency.SETTINGS,),
)
NO_GPU_FOR_ENGINE = Rule(
    "no-gpu-for-engine",
    Severity.ERROR,
    cause="Outside colocate mode vLLM needs GPUs of its own, and the ranks have taken them all.",
    fix="Server mode is changed to colocate where the release has it. Otherwise start fewer ranks.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
GPU_LEFT_OUT = Rule(
    "gpu-left-out",
    Severity.WARNING,
    cause="A GPU that something else is using was left out. With fewer ranks, each step has fewer completions.",
    fix="Free the GPU, or set launch.num_processes and the accumulation to the batch that you want.",
)
RANKS_UNEVEN = Rule(
    "ranks-uneven",
    Severity.ERROR,
    cause="Every machine starts the same number of ranks, so a remainder is silently dropped.",
    fix="Make num_processes, which counts all machines, a multiple of num_machines.",
)
TENSOR_PARALLEL_INDIVISIBLE = Rule(
    "tensor-parallel-indivisible",
    Severity.ERROR,
    cause="vLLM's tensor parallel size must divide the attention heads, fit the KV heads and, in colocate mode, divide "
    "the ranks.",
    fix="It is lowered to the largest size that does.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.ENGINE),
)


@check
def enough_gpus(context: CheckContext) -> Iterator[Outcome]:
    job, placement = context.job, context.placement
    if not placement.missing_gpus:
        return
    present = len(placement.visible_gpus)
    taken = [f"GPU {gpu.index} is taken by another launch" for gpu in placement.busy_gpus]
    # No setting in a script frees a GPU. A command that we cannot see into may start its ranks anywhere.
    is_certain = taken and job.launcher is not Launcher.OPAQUE
    lack = replace(NOT_ENOUGH_GPUS, depends_on=()) if is_certain else NOT_ENOUGH_GPUS
    if job.script.may_choose_the_cpu and Dependency.SETTINGS in job.script.overrides:
        yield Skipped("GPUs", job.script.overrides[Dependency.SETTINGS])
    elif not present and not taken and job.launcher_config.gpu_ids is not None and context.facts.machine.gpus:
        indices = index_ranges(gpu.index for gpu in context.facts.machine.gpus)
        yield NOT_ENOUGH_GPUS.found(
            f"the run is limited to GPUs {','.join(job.launcher_config.gpu_ids)!r}, but the machine has GPU {indices}",
            help="Correct gpu_ids or CUDA_VISIBLE_DEVICES, or remove it.",
            keys=["env.CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in job.env else "gpu_ids"],
            place=job.launcher_config.places.get("gpu_ids"),
        )
    elif not present:
        yield lack.found(
            "there is no GPU to train on",
            help="Plan for other hardware with `--gpus 8xH100`, or train on the CPU with `use_cpu: true`. "
            "`grpo-launch doctor` shows what was found.",
            keys=["launch.num_processes"],
            notes=[*taken, *filter(None, [context.facts.machine.driver.problem])],
        )
    elif present < job.ranks_per_machine:
        yield lack.found(
            f"{plural(job.ranks_per_machine, 'rank')} on this machine, but only {plural(present, 'GPU')}",
            keys=["launch.num_processes"],
            notes=taken,
            **_fewer_ranks(job, present - (job.engine.own_gpu_count if job.engine else 0) or present),
        )
    else:
        yield _no_gpu_for_engine(context, present)


def _no_gpu_for_engine(context: CheckContext, present: int) -> Finding:
    job = context.job
    assert job.engine is not None
    needed = present + context.placement.missing_gpus - job.ranks_per_machine
    is_server = job.engine.mode is EngineMode.SERVER
    advice = _fewer_ranks(job, present - needed) if present > needed else {"help": "Add a GPU, or set use_vllm: false."}
    can_colocate = is_server and "vllm_mode" in job.keys
    if can_colocate:
        advice["help"] += " Or share the GPUs, with vllm_mode: colocate."
    is_by_default = can_colocate and "vllm_mode" not in job.recipe
    return NO_GPU_FOR_ENGINE.found(
        f"vLLM needs {plural(needed, 'GPU')} of its own, but with {plural(job.ranks_per_machine, 'rank')} on "
        f"{plural(present, 'GPU')} it gets {present - job.ranks_per_machine or 'none'}",
        notes=[f"vllm_mode is unset, which means server on {job.stack.label('trl')}"] * is_by_default,
        keys=["vllm_mode" if is_server else "vllm_device", "launch.num_processes"],
        correction=colocation(job) if can_colocate else None,
        **advice,
    )


def colocation(job: Job) -> Change:
    sets: dict[str, object] = {"vllm_mode": "colocate"}
    length = job.written("launch.server.max_model_len")
    if length and "vllm_max_model_length" in job.keys:
        sets["vllm_max_model_length"] = length
    return Change("vLLM shares the training GPUs", sets, removes=("launch.server",) if job.launch.server else ())


def _fewer_ranks(job: Job, per_machine: int) -> dict[str, Any]:
    ranks = max(1, per_machine) * job.num_machines
    sets = {"launch.num_processes": ranks}
    accumulation, remainder = divmod(job.batch.accumulation_steps * job.ranks, ranks)
    if remainder:
        return {"help": f"Set num_processes to {ranks}.", "suggestion": Change("one rank for each GPU", sets)}
    return {
        "help": f"Set num_processes to {ranks}; gradient_accumulation_steps: {accumulation} keeps the batch.",
        "suggestion": Change("one rank for each GPU", {**sets, "gradient_accumulation_steps": accumulation}),
    }


@check
def busy_gpus(context: CheckContext) -> Iterator[Finding]:
    job, placement = context.job, context.placement
    if placement.busy_gpus and context.ranks_were_chosen and not placement.missing_gpus:
        busy = ", ".join(f"GPU {gpu.index} ({gib(gpu.free_bytes)} free)" for gpu in placement.busy_gpus)
        yield GPU_LEFT_OUT.found(
            f"left out as busy: {busy}. With {plural(job.ranks, 'rank')}, a step has "
            f"{job.batch.completions_per_step:,} completions",
            keys=["launch.num_processes"],
        )


@check
def even_ranks(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.ranks % job.num_machines:
        yield RANKS_UNEVEN.found(
            f"{plural(job.ranks, 'rank')} do not divide over {job.num_machines} machines",
            keys=["launch.num_processes", "launch.num_machines"],
        )


@check
def tensor_parallel(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    if names_a_server(job) or context.facts.server_answers:
        yield Skipped("vLLM's memory and length", f"the server at {server_url(job)} is yours")
        return
    if job.engine is None or job.engine.tensor_parallel_key is None:
        return
    key, size, model = job.engine.tensor_parallel_key, job.engine.arguments.tensor_parallel_size, context.facts.model
    if obstacle := tensor_parallel_obstacle(job, model, size):
        smaller = next(n for n in range(min(size, 1024), 0, -1) if not tensor_parallel_obstacle(job, model, n))
        yield TENSOR_PARALLEL_INDIVISIBLE.found(
            f"a tensor parallel size of {size} does not divide {obstacle}",
            help=f"Set {key} to {smaller}.",
            keys=[key],
            correction=Change("the largest size that divides", {key: smaller}),
        )


def tensor_parallel_obstacle(job: Job, model: Model | None, size: int) -> str | None:
    """What this size fails to divide, if anything."""
    if job.engine_mode is EngineMode.COLOCATE and job.ranks % size:
        return f"the {plural(job.ranks, 'rank')}"
    if model is None:
        return None
    if model.attention_heads % size:
        return f"the model's {model.attention_heads} attention heads"
    is_latent = any(layer.mixer is Mixer.LATENT for layer in model.layers)
    if not is_latent and model.kv_heads % size and size % model.kv_heads:
        return f"the model's {model.kv_heads} KV heads"
    return None
