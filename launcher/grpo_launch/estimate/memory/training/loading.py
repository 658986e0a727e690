"""How the script loads a model, and the precision in which it then runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.facts.model import Model
from grpo_launch.upstream import accelerate, transformers, trl
from grpo_launch.upstream.constraints import corrects_sampling

FLOAT32 = 4
HALF = 2
DTYPE_BYTES = {"float32": FLOAT32, "bfloat16": HALF, "float16": HALF}


class Attention(Enum):
    EAGER = "eager"
    SDPA = "sdpa"
    FLASH = "flash"  # any kernel that takes lengths instead of a mask


@dataclass(frozen=True)
class Loading:
    dtype: str
    attention: Attention
    bnb_bits: int | None  # bitsandbytes' quantization
    autocast: bool
    stored_bytes: int  # an unquantized weight, on the device
    stream_bytes: int  # the residual stream
    compute_bytes: int  # a matrix product's operands and result
    frozen_linears_save_inputs: bool = False  # as ZeRO-3's replacement for functional.linear does
    gathers_in_16_bits: bool = False  # FSDP's mixed precision: the layers see such copies of float32 adapters too

    @property
    def casts_weights(self) -> bool:
        return self.stream_bytes > self.compute_bytes

    @property
    def weight_bytes(self) -> int:
        """An unquantized weight, as the layers see it."""
        return min(self.stored_bytes, self.stream_bytes)

    @property
    def projected_bytes(self) -> int:
        """What a projection of the stream returns. bitsandbytes returns its input's dtype, even under autocast."""
        return self.stream_bytes if self.bnb_bits else self.compute_bytes


def loading_of(job: Job, model: Model) -> Loading:
    arguments = _from_pretrained_arguments(job)
    bnb_bits = 4 if arguments.get("load_in_4bit") else 8 if arguments.get("load_in_8bit") else None
    dtype = _load_dtype(job, model, arguments, is_quantized=bnb_bits is not None)
    mixed = is_mixed_precision(job)

    stored_bytes = stream_bytes = DTYPE_BYTES[dtype]
    if job.sharding.deepspeed:  # it casts the model, and runs without autocast; only zero.Init casts to float32
        unmixed_bytes = FLOAT32 if job.sharding.strategy is Strategy.ZERO3 else stored_bytes
        stored_bytes = stream_bytes = HALF if mixed else unmixed_bytes
    elif bnb_bits and uses_peft(job) and job.stack.has(trl.KBIT_TRAINING_UPCASTS_NORMS):
        stream_bytes = FLOAT32
        if bnb_bits == 4 and job.settings.bf16:  # peft_module_casting_to_bf16
            stored_bytes = HALF
        elif job.stack.has(trl.KBIT_TRAINING_UPCASTS_EMBEDDINGS):
            stored_bytes = FLOAT32
    gathers_in_16_bits = mixed and job.sharding.strategy.is_fsdp
    skips_autocast = job.sharding.strategy is Strategy.FSDP2 and job.stack.has(accelerate.FSDP2_SKIPS_AUTOCAST)
    skips_autocast &= not job.stack.has(trl.FUSED_HEAD)  # around which the trainer opens it
    return Loading(
        dtype=dtype,
        attention=_attention(arguments.get("attn_implementation") or default_attention(job, model)),
        bnb_bits=bnb_bits,
        autocast=mixed and not job.sharding.deepspeed and not skips_autocast,
        stored_bytes=stored_bytes,
        stream_bytes=HALF if gathers_in_16_bits else stream_bytes,
        compute_bytes=HALF if mixed else stream_bytes,
        frozen_linears_save_inputs=job.sharding.strategy is Strategy.ZERO3,
        gathers_in_16_bits=gathers_in_16_bits,
    )


def while_training(job: Job, loading: Loading) -> Loading:
    """For Liger's loss TRL swaps the model's `forward` out, and with it the autocast that accelerate put there."""
    return replace(loading, autocast=False, compute_bytes=loading.stream_bytes) if uses_liger_loss(job) else loading


def uses_liger_loss(job: Job) -> bool:
    follows_kernels = job.stack.has(trl.LIGER_KERNEL_FUSES_THE_LOSS)
    return bool(job.value("use_liger_loss") or (follows_kernels and job.value("use_liger_kernel")))


def uses_peft(job: Job) -> bool:
    return bool(_passed_on(job, "use_peft"))


def has_reference_model(job: Job) -> bool:
    """With PEFT the policy usually serves, with its adapter switched off."""
    if not scores_with_reference(job):
        return False
    strategy = job.sharding.strategy
    return (
        not uses_peft(job)
        or (strategy is Strategy.ZERO3 and job.stack.has(trl.ZERO3_REFERENCE_DESPITE_PEFT))
        or (strategy.is_fsdp and job.stack.has(trl.FSDP_REFERENCE_DESPITE_PEFT))
    )


def is_its_own_reference(job: Job) -> bool:
    return scores_with_reference(job) and not has_reference_model(job)


def scores_with_reference(job: Job) -> bool:
    return job.settings.beta != 0 or job.stack.has(trl.REFERENCE_IGNORES_BETA)


def scores_old_policy(job: Job) -> bool:
    is_off_policy = job.batch.accumulation_steps % job.batch.micro_steps_between_generations
    corrects = corrects_sampling(job.value) and job.stack.has(trl.SAMPLING_CORRECTION_SCORES_FIRST)
    return bool(job.stack.trainer.always_scores_first or is_off_policy or corrects)


def gathers_for_generation(job: Job) -> bool:
    return job.sharding.strategy is Strategy.ZERO3 and job.value("ds3_gather_for_generation") is not False


def is_mixed_precision(job: Job) -> bool:
    """accelerate's own setting holds where the recipe asks for neither."""
    return job.settings.bf16 or job.settings.fp16 or job.launcher_config.mixed_precision in ("bf16", "fp16")


def _passed_on(job: Job, name: str) -> Any:
    return None if name in job.script.ignores else job.value(name)


def _from_pretrained_arguments(job: Job) -> Mapping[str, Any]:
    """A user's script is taken to honour what the recipe says; TRL's own did not always."""
    is_users = not job.script.is_trls_own
    arguments: dict[str, Any] = {}
    if is_users or job.stack.has(trl.SCRIPT_FORWARDS_MODEL_ARGUMENTS):
        arguments = {name: _passed_on(job, name) for name in ("attn_implementation", "load_in_4bit", "load_in_8bit")}
        dtype = _passed_on(job, "torch_dtype") or _passed_on(job, "dtype")
        if dtype or not is_users:
            arguments["dtype"] = dtype
    if is_users or any(job.stack.has(versions) for versions in trl.SCRIPT_READS_MODEL_INIT_KWARGS):
        written = job.settings.model_init_kwargs or {}
        # TRL passes a `dtype` of its own, which from_pretrained prefers to the old name.
        if "torch_dtype" in written and not job.stack.has(trl.TRAINER_ALWAYS_PASSES_DTYPE):
            arguments["dtype"] = written["torch_dtype"]
        arguments |= written
        if isinstance(quantization := written.get("quantization_config"), Mapping):
            arguments |= {name: quantization.get(name) for name in ("load_in_4bit", "load_in_8bit")}
    return arguments


def _load_dtype(job: Job, model: Model, arguments: Mapping[str, Any], *, is_quantized: bool) -> str:
    dtype = str(arguments.get("dtype")).removeprefix("torch.")
    if dtype in DTYPE_BYTES:
        return dtype
    if dtype == "auto":
        return model.checkpoint_dtype
    if "dtype" not in arguments and job.stack.has(trl.TRAINER_LOADS_FLOAT32):
        return "float32"
    if "dtype" not in arguments and job.stack.has(trl.TRAINER_LOADS_THE_CHECKPOINTS_DTYPE):
        return model.checkpoint_dtype
    if job.stack.has(transformers.UNSET_DTYPE_IS_THE_CHECKPOINTS):
        return model.checkpoint_dtype
    return "float16" if is_quantized else "float32"  # the bitsandbytes quantizers' update_dtype


def default_attention(job: Job, model: Model) -> str:
    """PyTorch's kernels have neither sinks nor soft caps."""
    is_capped = model.config.get("attn_logit_softcapping") and job.stack.has(
        transformers.SOFT_CAPS_NEED_EAGER_ATTENTION
    )
    return "eager" if is_capped or model.has_attention_sinks else "sdpa"


def _attention(name: object) -> Attention:
    if "flash" in str(name) or "flex" in str(name):
        return Attention.FLASH
    return Attention.EAGER if "eager" in str(name) else Attention.SDPA
