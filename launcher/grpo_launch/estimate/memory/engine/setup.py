"""vLLM's arguments, with the defaults that it picks for this release, GPU and model."""

from dataclasses import dataclass

from grpo_launch.config.engine import Engine, EngineMode
from grpo_launch.estimate.memory.engine import choice
from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.model import Mixer, Model
from grpo_launch.upstream import hardware, trl, vllm
from grpo_launch.upstream.releases import Stack

_V0_SEQUENCES = 256
_WITHOUT_NVLINK = {(7, 5), (8, 6), (8, 9), (12, 0)}  # compute capabilities of GPUs that talk over PCIe


@dataclass(frozen=True)
class Setup:
    share: float
    tensor_parallel: int
    data_parallel: int
    max_model_len: int
    sequences: int  # max_num_seqs
    batched_tokens: int  # max_num_batched_tokens
    block_tokens: int
    dtype_bytes: int
    kv_dtype_bytes: int
    fixed_cache_bytes: int | None  # kv_cache_memory_bytes, where the release has it
    quantization: str | None  # asked of vLLM, for a checkpoint that is not quantized
    is_eager: bool
    has_nvlink: bool
    is_v0: bool
    is_extensible: bool
    uses_second_runner: bool
    returns_processed_logprobs: bool


def setup_of(engine: Engine, model: Model, gpu: Gpu, stack: Stack, use_v1: bool | None) -> Setup:
    arguments = engine.arguments
    is_colocated = engine.mode is EngineMode.COLOCATE
    is_v0 = choice.is_v0(stack, gpu.compute_capability, use_v1)
    fixed_cache_bytes = arguments.kv_cache_memory_bytes if stack.has(vllm.TAKES_A_CACHE_SIZE) else None
    is_switched_off = is_colocated and stack.has(trl.COLOCATES_WITHOUT_EXTENSIBLE_CACHE)
    is_extensible = stack.has(vllm.EXTENSIBLE_CACHE) and not fixed_cache_bytes and not is_switched_off
    # A value out of range is the checks' to report, so it is only kept from breaking the arithmetic.
    max_model_len = _positive(arguments.max_model_len) or default_max_model_len(model, stack)
    batch = _v0_batch(engine, model, stack, max_model_len) if is_v0 else _v1_batch(engine, gpu, stack, max_model_len)
    dtype_bytes = 4 if _is_float32(arguments.dtype, model, gpu, stack) else 2
    share = arguments.gpu_memory_utilization
    return Setup(
        share=trl.SERVER_DEFAULT_SHARE if share is None else share,
        tensor_parallel=max(1, arguments.tensor_parallel_size),
        data_parallel=max(1, arguments.data_parallel_size),
        max_model_len=max_model_len,
        sequences=batch.sequences,
        batched_tokens=batch.tokens,
        block_tokens=arguments.block_size or (64 if stack.has(vllm.LARGER_BLOCKS) else 16),
        dtype_bytes=dtype_bytes,
        kv_dtype_bytes=1 if arguments.kv_cache_dtype.startswith("fp8") else dtype_bytes,
        fixed_cache_bytes=fixed_cache_bytes,
        quantization=None if model.quantization else arguments.quantization,
        is_eager=arguments.enforce_eager,
        has_nvlink=gpu.compute_capability is None or gpu.compute_capability not in _WITHOUT_NVLINK,
        is_v0=is_v0,
        is_extensible=is_extensible,
        uses_second_runner=_uses_second_runner(model, stack),
        returns_processed_logprobs=is_colocated and not stack.has(trl.ENGINE_RETURNS_RAW_LOGPROBS),
    )


def _is_float32(dtype: str, model: Model, gpu: Gpu, stack: Stack) -> bool:
    """config/model.py:_resolve_auto_dtype lowers even a float32 checkpoint, if it has a 16-bit type for it."""
    if dtype != "auto":
        return dtype in ("float32", "float")
    lacks_bf16 = gpu.compute_capability is not None and gpu.compute_capability < hardware.AMPERE
    return lacks_bf16 and model.family.overflows_in_float16 and stack.has(vllm.REFUSES_FLOAT16_THAT_OVERFLOWS)


def default_max_model_len(model: Model, stack: Stack) -> int:
    """config/model.py:_get_and_verify_max_len."""
    stated = model.config.get("model_max_length")  # Command R's, which wins
    tokens = stated if isinstance(stated, int) and stated > 0 else model.context_tokens or vllm.DEFAULT_CONTEXT_TOKENS
    rope = model.config["rope_scaling"]
    kind, original = rope["rope_type"], rope["original_max_position_embeddings"] or tokens
    if kind in ("su", "longrope"):
        return int(original)
    if kind == "llama3" or model.family.context_includes_rope_factor:
        return tokens
    if kind == "yarn":
        return max(1, int(original * rope["factor"])) if stack.has(vllm.YARN_EXTENDS_THE_CONTEXT) else tokens
    return max(1, int(tokens * rope["factor"]))


def _positive(value: int | None) -> int | None:
    return value if value and value > 0 else None


def _v0_batch(engine: Engine, model: Model, stack: Stack, max_model_len: int) -> vllm.BatchDefaults:
    arguments = engine.arguments
    may_chunk = not (engine.mode is EngineMode.RANK_ZERO and stack.has(vllm.NUMBERED_DEVICE_IS_NOT_CHUNKED))
    is_long = max_model_len > vllm.V0_CHUNKS_PREFILL_ABOVE_TOKENS
    is_chunked = may_chunk and is_long and not model.window_tokens and not model.has_vision
    tokens = vllm.V0_BATCHED_TOKENS if is_chunked else max(max_model_len, vllm.V0_BATCHED_TOKENS)
    return vllm.BatchDefaults(
        _positive(arguments.max_num_seqs) or _V0_SEQUENCES, _positive(arguments.max_num_batched_tokens) or tokens
    )


def _v1_batch(engine: Engine, gpu: Gpu, stack: Stack, max_model_len: int) -> vllm.BatchDefaults:
    is_api_server = engine.mode is EngineMode.SERVER and stack.has(trl.SERVER_IS_VLLMS_OWN)
    defaults = vllm.batch_defaults(stack, gpu.name, gpu.total_bytes, is_api_server=is_api_server)
    sequences = _positive(engine.arguments.max_num_seqs) or defaults.sequences
    tokens = defaults.tokens
    if stack.has(vllm.BATCHED_TOKENS_FIT_THE_BATCH):
        tokens = min(tokens, sequences * max_model_len)
    tokens = _positive(engine.arguments.max_num_batched_tokens) or tokens
    return vllm.BatchDefaults(min(sequences, tokens), tokens)


def _uses_second_runner(model: Model, stack: Stack) -> bool:
    is_dense = not model.experts and Mixer.LINEAR not in model.layers_by_mixer
    return vllm.uses_second_runner(stack, model.family.second_runner_since, is_dense=is_dense)
