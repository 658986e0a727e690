"""vLLM's memory on one of its GPUs."""

from dataclasses import dataclass, replace
from math import ceil

from grpo_launch.config.engine import Engine, EngineMode
from grpo_launch.estimate.memory.engine.cache import CacheLayout, cache_layout
from grpo_launch.estimate.memory.engine.profile import Overheads, overheads_of
from grpo_launch.estimate.memory.engine.setup import Setup, setup_of
from grpo_launch.estimate.memory.engine.weights import fullest_stage, weights_bytes
from grpo_launch.estimate.memory.phases import Usage
from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.model import Model
from grpo_launch.upstream import trl, vllm
from grpo_launch.upstream.releases import Stack


@dataclass(frozen=True)
class EngineMemory:
    share: float  # gpu_memory_utilization, with TRL's default filled in
    max_model_len: int  # with vLLM's default filled in
    max_num_seqs: int  # likewise; it never runs more requests at once
    weights_bytes: int
    kv_cache_bytes: int  # never negative
    warm_kv_cache_bytes: int  # once vLLM's compile cache holds the model
    layout: CacheLayout
    required_free_bytes: int  # what vLLM's start-up check demands; 0 where it has none
    profiles_wrong_gpu: bool  # it sees none of its own memory, and gives the pool the whole share
    charged_for_others_bytes: int  # of its share, what goes to the rest that is on the GPU
    # Without the process's CUDA context.
    generating: Usage  # at its peak
    idle: Usage  # while the trainer works: what sleep leaves, if it sleeps
    syncing: Usage  # while weights are loaded into it
    host_bytes: int  # RAM per GPU, for sleep and swap

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layout.bytes_per_token

    @property
    def kv_blocks(self) -> int:
        return self.kv_cache_bytes // self.layout.block_bytes

    @property
    def kv_tokens(self) -> int:
        """If every layer kept every token."""
        return self.kv_blocks // len(self.layout.groups) * self.layout.block_tokens

    def holds_one_request(self) -> bool:
        """vLLM's own start-up check: the pool must hold one request of max_model_len tokens."""
        return self.kv_blocks - self.layout.reserved_blocks >= self.layout.blocks_to_admit(self.max_model_len)

    def holds_one_request_when_warm(self) -> bool:
        return replace(self, kv_cache_bytes=self.warm_kv_cache_bytes).holds_one_request()

    def concurrent_requests(self, tokens: int) -> int:
        """How many requests of this length the pool holds at once."""
        return max(0, self.kv_blocks - self.layout.reserved_blocks) // self.layout.blocks_to_hold(tokens)


@dataclass(frozen=True)
class Load:
    """One generation, as the engine receives it."""

    sequences: int
    prompt_tokens: int  # over all of them


@dataclass(frozen=True)
class _Sizing:
    """Everything that does not depend on the share."""

    setup: Setup
    layout: CacheLayout
    weights_bytes: int
    overheads: Overheads
    profiles_wrong_gpu: bool
    charged_bytes: int  # what vLLM takes off its share; the pool gets the rest


def engine_memory(
    engine: Engine,
    model: Model,
    gpu: Gpu,
    stack: Stack,
    others_bytes: int,
    *,
    beside_trainer: bool = False,
    load: Load | None = None,
    use_v1: bool | None = None,
) -> EngineMemory:
    """`others_bytes` is what else is on the GPU while vLLM profiles: the CUDA context, the trainer, other processes.

    `beside_trainer` says that an engine inside rank 0 has that rank's GPU, not a spare one. `use_v1` is
    VLLM_USE_V1, if that is set.
    """
    model = fullest_stage(model, engine.arguments.pipeline_parallel_size)
    setup = setup_of(engine, model, gpu, stack, use_v1)
    sizing = _sizing(engine, model, setup, stack, others_bytes, beside_trainer)
    overheads = sizing.overheads
    pool_bytes = _pool_bytes(sizing, gpu, others_bytes)
    warm = replace(sizing, charged_bytes=max(0, sizing.charged_bytes - overheads.compile_bytes))
    kept = {
        "engine_graphs": overheads.graph_bytes,
        "engine_runtime": overheads.non_torch_bytes + overheads.workspace_bytes,
    }
    loaded = {"engine_weights": sizing.weights_bytes, **kept}
    awake = {"engine_weights": sizing.weights_bytes, "kv_cache": pool_bytes, **kept}
    # With a warm compile cache, what compiling would have taken goes to the pool instead.
    activation_bytes = max(overheads.profiled_bytes, overheads.running_bytes) - overheads.workspace_bytes
    if sizing.profiles_wrong_gpu and load:  # nothing was set aside for the profile's worst case, so the real one counts
        sequences, tokens = min(setup.sequences, load.sequences), min(setup.batched_tokens, load.prompt_tokens)
        activation_bytes = overheads_of(
            model, replace(setup, sequences=sequences, batched_tokens=tokens), stack
        ).running_bytes
    sleeps = engine.arguments.enable_sleep_mode and engine.mode is EngineMode.COLOCATE
    offloads = sleeps and not stack.has(trl.SLEEP_DISCARDS_THE_WEIGHTS)
    checks_free_memory = stack.has(vllm.CHECKS_FREE_MEMORY) and not setup.is_extensible
    return EngineMemory(
        share=setup.share,
        max_model_len=setup.max_model_len,
        max_num_seqs=setup.sequences,
        weights_bytes=sizing.weights_bytes,
        kv_cache_bytes=pool_bytes,
        warm_kv_cache_bytes=_pool_bytes(warm, gpu, others_bytes),
        layout=sizing.layout,
        required_free_bytes=ceil(setup.share * gpu.total_bytes) if checks_free_memory else 0,
        profiles_wrong_gpu=sizing.profiles_wrong_gpu,
        charged_for_others_bytes=_charged_for_others(others_bytes, setup, stack),
        generating={**awake, "engine_activations": activation_bytes},
        idle=kept if sleeps else awake,
        syncing=loaded if sleeps else awake,
        host_bytes=sizing.weights_bytes * offloads + vllm.V0_SWAP_BYTES * setup.is_v0,
    )


def _sizing(
    engine: Engine, model: Model, setup: Setup, stack: Stack, others_bytes: int, beside_trainer: bool
) -> _Sizing:
    weights, overheads = weights_bytes(model, setup, stack), overheads_of(model, setup, stack)
    charged_bytes = weights + overheads.profiled_bytes + overheads.non_torch_bytes
    if stack.has(vllm.SHARE_COVERS_GRAPHS):
        charged_bytes += overheads.graph_bytes
    charged_bytes += _charged_for_others(others_bytes, setup, stack)
    is_wrong = engine.mode is EngineMode.RANK_ZERO and not beside_trainer and stack.has(vllm.PROFILES_THE_FIRST_GPU)
    return _Sizing(
        setup, cache_layout(model, setup, stack), weights, overheads, is_wrong, 0 if is_wrong else charged_bytes
    )


def _charged_for_others(others_bytes: int, setup: Setup, stack: Stack) -> int:
    return others_bytes if stack.has(vllm.SHARE_COVERS_THE_WHOLE_GPU) and not setup.is_v0 else 0


def _pool_bytes(sizing: _Sizing, gpu: Gpu, others_bytes: int) -> int:
    if sizing.setup.fixed_cache_bytes:
        return sizing.setup.fixed_cache_bytes
    allowed_bytes = int(sizing.setup.share * gpu.total_bytes)
    if sizing.setup.is_extensible:
        peak_margin_bytes = int(vllm.EXTENSIBLE_MARGIN_FRACTION * sizing.overheads.profiled_bytes)
        margin_bytes = max(vllm.EXTENSIBLE_MARGIN_BYTES, peak_margin_bytes)
        allowed_bytes = min(allowed_bytes, gpu.total_bytes - others_bytes - margin_bytes)
    return max(0, allowed_bytes - sizing.charged_bytes)
