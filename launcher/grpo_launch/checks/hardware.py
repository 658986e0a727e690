"""Whether these GPUs can run the job at all: their generation, their likeness and their links."""

import re
from collections.abc import Iterator, Sequence

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.engine.choice import is_v0, use_v1_of
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.estimate.memory.training.loading import loading_of
from grpo_launch.facts.machine import Gpu, Machine, MajorMinor, dotted
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped, Workaround
from grpo_launch.upstream import hardware, vllm

GPU_TOO_OLD = Rule(
    "gpu-too-old",
    Severity.ERROR,
    cause="bf16, tf32, FlashAttention and some quantized formats need a newer generation of GPU than this one.",
    fix="Use fp16 and `attn_implementation: sdpa`, or a GPU of compute capability 8.0 or later.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL),
)
FLOAT16_OVERFLOWS = Rule(
    "float16-overflows",
    Severity.ERROR,
    cause="Some model families have activations too large for float16. vLLM refuses to load them in it. For the "
    "trainer this is a warning: its loss may become NaN.",
    fix="Use bfloat16, or float32 on a GPU that lacks it.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL),
)
MIXED_GPUS = Rule(
    "mixed-gpus",
    Severity.WARNING,
    cause="Ranks wait for each other at every step, so unlike GPUs all work at the pace and size of the weakest.",
    fix="Pick like GPUs with CUDA_VISIBLE_DEVICES.",
)
MIG_SLICE = Rule(
    "mig-slice",
    Severity.ERROR,
    cause="NCCL cannot join MIG slices, and older vLLM fails on the UUID that selects one.",
    fix="Run one process on one slice, or turn MIG off (`nvidia-smi -mig 0`, as root).",
)
PEER_TO_PEER_BROKEN = Rule(
    "peer-to-peer-broken",
    Severity.WARNING,
    cause="The GPUs report a direct link that does not work, so NCCL hangs or accelerate refuses to start.",
    fix="Set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1, or update the driver.",
)

_NO_DIRECT_LINKS = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


def gpus_in_use(context: CheckContext, *roles: GpuRole) -> list[Gpu]:
    """One GPU for each set of like ones, where the budget has grouped them: a job may have thousands."""
    roles = roles or tuple(GpuRole)
    if context.budget:
        return [group.gpu for group in context.budget.gpus if group.role in roles]
    placement = context.placement
    trainer_role = GpuRole.COLOCATED if context.job.engine_mode is EngineMode.COLOCATE else GpuRole.TRAINER
    by_role = {trainer_role: placement.trainer_gpus, GpuRole.ENGINE: placement.engine_gpus}
    return [gpu for role in roles for gpu in by_role.get(role, ())]


def runs_v0_engine(context: CheckContext) -> bool:
    job, oldest_gpu = context.job, oldest(gpus_in_use(context, GpuRole.ENGINE, GpuRole.COLOCATED))
    return is_v0(job.stack, oldest_gpu[1] if oldest_gpu else None, use_v1_of(job, context.env))


def oldest(gpus: Sequence[Gpu]) -> tuple[str, MajorMinor] | None:
    """The oldest GPU whose generation is known: how to speak of it, and its compute capability."""
    known = [(gpu.compute_capability, gpu.name) for gpu in gpus if gpu.compute_capability]
    if not known:
        return None
    capability, name = min(known)
    return f"the {name} has {dotted(capability)}", capability


@check
def check_trainer_generation(context: CheckContext) -> Iterator[Outcome]:
    job, gpus = context.job, gpus_in_use(context, GpuRole.TRAINER, GpuRole.COLOCATED)
    if unknown := next((gpu for gpu in gpus if gpu.compute_capability is None), None):
        yield Skipped("GPU generation", f"the compute capability of {unknown.name} is not known")
    if not (oldest_gpu := oldest(gpus)):
        return
    has, capability = oldest_gpu
    key, attention = requested_attention(job)
    if capability < (needed := hardware.FLASH_ATTENTION_NEEDS.get(attention, capability)):
        yield GPU_TOO_OLD.found(
            f"{attention} needs compute capability {dotted(needed)}, and {has}",
            help=f"Set {key}: sdpa.",
            keys=[key],
            suggestion=Change("FlashAttention does not run on this GPU", sets={key: "sdpa"}),
        )
    if capability >= hardware.AMPERE:
        return
    if job.value("tf32"):
        yield GPU_TOO_OLD.found(
            f"tf32 needs compute capability 8.0, and {has}",
            help="Remove tf32.",
            keys=["tf32"],
            suggestion=Change("this GPU has no tf32", removes=("tf32",)),
        )
    if job.settings.bf16:
        model = context.facts.model
        yield GPU_TOO_OLD.found(
            f"bf16 needs compute capability 8.0, and {has}: torch emulates it slowly, and Triton kernels may refuse it",
            help="Set bf16: false, and load the model in float32."
            if model and model.family.overflows_in_float16
            else "Set bf16: false and fp16: true, and keep the trained weights in float32.",
            keys=["bf16"],
            notes=[] if "bf16" in job.recipe else ["bf16 is on by default in this release of TRL"],
            severity=Severity.WARNING,
        )


@check
def check_engine_generation(context: CheckContext) -> Iterator[Outcome]:
    job, model = context.job, context.facts.model
    oldest_gpu = oldest(gpus_in_use(context, GpuRole.ENGINE, GpuRole.COLOCATED))
    if not job.engine or not model or not oldest_gpu or oldest_gpu[1] >= hardware.AMPERE:
        return
    has, capability = oldest_gpu
    arguments = job.engine.arguments
    keeps_bf16 = model.checkpoint_dtype == "bfloat16" and job.stack.has(vllm.AUTO_DTYPE_KEEPS_UNSUPPORTED_BF16)
    if arguments.dtype == "bfloat16" or (arguments.dtype == "auto" and keeps_bf16):
        key, dtype = _engine_dtype_key(job), "float32" if model.family.overflows_in_float16 else "float16"
        yield GPU_TOO_OLD.found(
            f"vLLM would load the model in bfloat16, which needs compute capability 8.0, and {has}",
            help=f"Set {key}: {dtype}."
            if key
            else f"Use vllm {vllm.AUTO_DTYPE_KEEPS_UNSUPPORTED_BF16.before} or later, which falls back to float16.",
            keys=[key or "model_name_or_path"],
            suggestion=Change("this GPU has no bfloat16", sets={key: dtype}) if key else None,
        )
    quantization = arguments.quantization or model.quantization
    on_turing = quantization == "fp8" and not job.stack.has(vllm.FP8_NEEDS_AMPERE)
    needed = hardware.TURING if on_turing else hardware.AMPERE
    if quantization in ("fp8", "mxfp4") and capability < needed:
        yield GPU_TOO_OLD.found(
            f"vLLM's {quantization} kernels need compute capability {dotted(needed)}, and {has}",
            help="Use the model's unquantized checkpoint, or a newer GPU.",
            keys=["model_name_or_path"],
        )


@check
def check_float16(context: CheckContext) -> Iterator[Outcome]:
    job, model = context.job, context.facts.model
    if not (model and model.family.overflows_in_float16):
        return
    oldest_gpu = oldest(gpus_in_use(context))
    dtype = "float32" if oldest_gpu and oldest_gpu[1] < hardware.AMPERE else "bfloat16"
    if job.settings.fp16 or loading_of(job, model).dtype == "float16":
        yield FLOAT16_OVERFLOWS.found(
            f"{model.model_type} overflows in float16, so the loss may become NaN",
            help=f"Load the model in {dtype}, and leave fp16 off.",
            keys=["fp16" if job.settings.fp16 else "dtype"],
            severity=Severity.WARNING,
        )
    if job.engine and job.engine.arguments.dtype in ("float16", "half") and (key := _engine_dtype_key(job)):
        refuses = job.stack.has(vllm.REFUSES_FLOAT16_THAT_OVERFLOWS)
        effect = "refuses to start" if refuses else "may generate noise"
        yield FLOAT16_OVERFLOWS.found(
            f"{model.model_type} overflows in float16, so vLLM {effect}",
            help=f"Set {key}: {dtype}.",
            keys=[key],
            suggestion=Change("the model overflows in float16", sets={key: dtype}),
            severity=None if refuses else Severity.WARNING,
        )


@check
def check_like_gpus(context: CheckContext) -> Iterator[Outcome]:
    yield from mixed_gpus(gpus_in_use(context, GpuRole.TRAINER, GpuRole.COLOCATED))


@check
def check_mig(context: CheckContext) -> Iterator[Outcome]:
    job, placement = context.job, context.placement
    piece = next((gpu for gpu in gpus_in_use(context) if gpu.is_mig), None)
    if piece is None:
        return
    if job.ranks > 1 or job.engine_mode is EngineMode.SERVER or placement.engine_gpus:
        yield MIG_SLICE.found(
            f"this job joins several GPUs, but {piece.name} is a MIG slice, which NCCL cannot join to another",
            keys=["launch.num_processes" if job.ranks > 1 else "vllm_mode"],
        )
    elif job.engine and piece.needs_uuid and job.stack.has(vllm.DEVICE_IDS_MUST_BE_INTEGERS):
        yield MIG_SLICE.found(
            f"{job.stack.label('vllm')} reads CUDA_VISIBLE_DEVICES as numbers, and fails on {piece.uuid}",
            help=f"Set CUDA_VISIBLE_DEVICES={piece.index} if it is that GPU's first slice, or use vllm 0.32 or later.",
            keys=["use_vllm"],
        )


@check
def check_peer_to_peer(context: CheckContext) -> Iterator[Outcome]:
    """`accelerate launch` sets the variables itself. Under any other launcher accelerate raises without them."""
    if context.job.launcher_config.launcher_is_fixed:
        yield from broken_peer_to_peer(context.facts.machine)


def mixed_gpus(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """GPUs of one name may differ by what ECC takes, and GPUs of one kind by their name, so both must differ."""
    kinds = {(gpu.compute_capability, round(gpu.total_bytes / gpus[0].total_bytes, 1)) for gpu in gpus}
    if len(kinds) > 1 and len(names := dict.fromkeys(gpu.name for gpu in gpus)) > 1:
        yield MIXED_GPUS.found(f"the GPUs are unlike ({', '.join(names)}), so every rank waits for the slowest")


def broken_peer_to_peer(machine: Machine) -> Iterator[Finding]:
    driver = tuple(map(int, re.findall(r"[0-9]{1,9}", machine.driver.version or "")))
    if not driver or driver >= hardware.FIRST_DRIVER_THAT_KNOWS_IT or _NO_DIRECT_LINKS.keys() <= machine.env.keys():
        return
    names = (gpu.name for gpu in machine.gpus if hardware.GPUS_WITHOUT_PEER_TO_PEER in gpu.name.replace(" ", ""))
    if len(machine.gpus) > 1 and (name := next(names, None)):
        yield PEER_TO_PEER_BROKEN.found(
            f"driver {machine.driver.version} reports a peer-to-peer link that the {name} does not have",
            workaround=Workaround("NCCL goes through host memory", env=_NO_DIRECT_LINKS),
        )


def requested_attention(job: Job) -> tuple[str, str]:
    """The key that picks the attention implementation, and its value."""
    if nested := (job.settings.model_init_kwargs or {}).get("attn_implementation"):
        return "model_init_kwargs.attn_implementation", str(nested)
    return "attn_implementation", job.settings.attn_implementation or ""


def _engine_dtype_key(job: Job) -> str | None:
    if job.engine_mode is EngineMode.SERVER:
        return "launch.server.dtype"
    return "vllm_dtype" if "vllm_dtype" in job.keys else None
