"""vLLM's memory on one of its GPUs."""

from dataclasses import dataclass

from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.model import Model
from grpo_launch.memory.phases import Usage
from grpo_launch.recipe.engine import Engine
from grpo_launch.stack.releases import Stack


@dataclass(frozen=True)
class EngineMemory:
    share: float  # gpu_memory_utilization, with vLLM's default filled in
    max_model_len: int  # with vLLM's default filled in
    weights_bytes: int
    kv_bytes_per_token: int
    kv_cache_bytes: int  # never negative
    kv_tokens: int
    required_free_bytes: int  # what vLLM's start-up check demands; 0 where it has none
    # Without the process's CUDA context.
    generating: Usage  # at its peak
    idle: Usage  # while the trainer works: what sleep leaves, if it sleeps
    syncing: Usage  # while weights are loaded into it
    host_bytes: int  # RAM per GPU, for sleep and swap

    def holds_one_request(self) -> bool:
        """vLLM's own start-up check: the pool must hold one request of max_model_len tokens."""
        raise NotImplementedError

    def concurrent_requests(self, tokens: int) -> int:
        """How many requests of this length the pool holds at once."""
        raise NotImplementedError


def engine_memory(engine: Engine, model: Model, gpu: Gpu, stack: Stack, others_bytes: int) -> EngineMemory:
    """`others_bytes` is what else is on the GPU while vLLM profiles: the trainer's tensors, and other processes."""
    raise NotImplementedError


def share_for(
    engine: Engine, model: Model, gpu: Gpu, stack: Stack, others_bytes: int, *, requests: int, tokens: int
) -> float:
    """The smallest share whose pool holds `requests` of `tokens` each, and one of max_model_len. May exceed 1."""
    raise NotImplementedError
