"""The arguments that vLLM will be given, and where it will run."""

from dataclasses import dataclass
from enum import Enum

from pydantic import BaseModel, ConfigDict, Field

from grpo_launch.config.batch import Batch
from grpo_launch.config.launch import Launch
from grpo_launch.config.settings import Settings
from grpo_launch.upstream import trl
from grpo_launch.upstream.releases import Stack


class EngineMode(str, Enum):
    COLOCATE = "colocate"  # one engine, or one shard of one, inside every rank
    SERVER = "server"
    RANK_ZERO = "rank-zero"  # inside the first rank, on a GPU of its own


class EngineArguments(BaseModel):
    """vLLM's own names. `None` leaves the value to vLLM's default for that release and GPU."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    tensor_parallel_size: int = Field(1, ge=1)
    pipeline_parallel_size: int = Field(1, ge=1)
    data_parallel_size: int = Field(1, ge=1)
    max_model_len: int | None = Field(None, ge=1)
    max_num_seqs: int | None = Field(None, ge=1)
    max_num_batched_tokens: int | None = Field(None, ge=1)
    block_size: int | None = Field(None, ge=1)
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = Field(None, ge=1)
    quantization: str | None = None
    enforce_eager: bool = False
    enable_sleep_mode: bool = False


@dataclass(frozen=True)
class Engine:
    mode: EngineMode
    arguments: EngineArguments
    # The recipe keys that set these arguments in this mode and release. None: no key does.
    share_key: str
    length_key: str | None
    tensor_parallel_key: str | None

    @property
    def own_gpu_count(self) -> int:
        """GPUs that it needs besides the trainer's."""
        if self.mode is EngineMode.COLOCATE:
            return 0
        arguments = self.arguments
        return arguments.tensor_parallel_size * arguments.pipeline_parallel_size * arguments.data_parallel_size


def engine_of(settings: Settings, launch: Launch, batch: Batch, stack: Stack) -> Engine | None:
    if not settings.use_vllm:
        return None
    if stack.has(trl.ENGINE_INSIDE_RANK_ZERO):
        return _rank_zero_engine(settings, stack)
    if stack.has(trl.ENGINE_IS_ALWAYS_A_SERVER) or settings.vllm_mode == "server":
        return Engine(
            EngineMode.SERVER,
            EngineArguments.model_validate(launch.server or {}),
            share_key="launch.server.gpu_memory_utilization",
            length_key="launch.server.max_model_len",
            tensor_parallel_key="launch.server.tensor_parallel_size",
        )
    return _colocated_engine(settings, batch, stack)


def _rank_zero_engine(settings: Settings, stack: Stack) -> Engine:
    arguments = EngineArguments.model_construct(
        gpu_memory_utilization=settings.vllm_gpu_memory_utilization,
        max_model_len=settings.vllm_max_model_len,
        dtype=settings.vllm_dtype or "auto",
    )
    length_key = None if stack.has(trl.BATCH_COUNTS_PROMPTS) else "vllm_max_model_len"
    return Engine(EngineMode.RANK_ZERO, arguments, "vllm_gpu_memory_utilization", length_key, None)


def _colocated_engine(settings: Settings, batch: Batch, stack: Stack) -> Engine:
    tensor_parallel_size = max(1, settings.vllm_tensor_parallel_size)
    follows_accumulation = stack.has(trl.ENGINE_SEQUENCES_FOLLOW_ACCUMULATION)
    steps = batch.accumulation_steps if follows_accumulation else batch.steps_per_generation
    max_num_seqs = batch.micro_sequences * tensor_parallel_size * steps

    length_key: str | None = "vllm_max_model_length"
    max_model_len = settings.vllm_max_model_length
    if stack.has(trl.ENGINE_LENGTH_IS_SUM_OF_LIMITS):
        length_key = None
        if settings.max_prompt_length and settings.max_completion_length:
            max_model_len = settings.max_prompt_length + settings.max_completion_length

    max_num_batched_tokens = trl.ENGINE_BATCHED_TOKENS if stack.has(trl.ENGINE_BATCHED_TOKENS_ARE_SET) else None
    if max_model_len and stack.has(trl.ENGINE_BATCHED_TOKENS_FIT_THE_BATCH):
        max_num_batched_tokens = min(trl.ENGINE_BATCHED_TOKENS, max_num_seqs * max_model_len)

    quantized = settings.load_in_4bit and stack.has(trl.ENGINE_QUANTIZES_A_4BIT_POLICY)
    # Not validated: a value out of range is a finding of the checks, which need the rest of the plan.
    arguments = EngineArguments.model_construct(
        gpu_memory_utilization=settings.vllm_gpu_memory_utilization,
        tensor_parallel_size=tensor_parallel_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        quantization="bitsandbytes" if quantized else None,
        enable_sleep_mode=settings.vllm_enable_sleep_mode,
    )
    return Engine(
        EngineMode.COLOCATE, arguments, "vllm_gpu_memory_utilization", length_key, "vllm_tensor_parallel_size"
    )
