"""The trainer's tensors on one rank."""

from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.facts.model import Model
from grpo_launch.memory.phases import Phase, Usage
from grpo_launch.recipe.job import Job


@dataclass(frozen=True)
class TrainerMemory:
    # Live tensors at each phase's peak, from the second step on. No CUDA context, NCCL, allocator slack or vLLM.
    # ENGINE_START holds what is already resident while vLLM profiles.
    phases: Mapping[Phase, Usage]
    host: Usage  # RAM per rank at its peak, without vLLM's
    checkpoint_bytes: int  # one checkpoint on disk, over all ranks
    load_dtype: str
    has_master_weights: bool  # the optimizer updates float32 copies of the trainable weights


def trainer_memory(
    job: Job, model: Model, reward_models: tuple[Model, ...], prompt_tokens: int, completion_tokens: int
) -> TrainerMemory:
    raise NotImplementedError
