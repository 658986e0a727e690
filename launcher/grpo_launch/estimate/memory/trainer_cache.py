"""The trainer's memory, remembered. A search asks about the same trainer under many engines and on many GPUs."""

from dataclasses import dataclass, field
from functools import lru_cache

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.lengths import Lengths
from grpo_launch.estimate.memory.trainer import TrainerMemory, trainer_memory
from grpo_launch.facts.model import Model
from grpo_launch.upstream.hardware import SdpaKernels

_ENGINE_ONLY_KEYS = ("vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_enable_sleep_mode")


@dataclass(frozen=True)
class _Trainer:
    """A job, equal to any other that has the same trainer."""

    fingerprint: tuple[object, ...]
    job: Job = field(compare=False)  # also keeps alive the objects whose ids are in the fingerprint


def remembered_trainer_memory(
    job: Job, model: Model, reward_models: tuple[Model, ...], lengths: Lengths, kernels: SdpaKernels
) -> TrainerMemory:
    recipe = [entry for entry in job.recipe.items() if entry[0] not in _ENGINE_ONLY_KEYS]
    trainer = _Trainer((repr(recipe), repr(job.launcher_config), id(job.stack), id(job.script)), job)
    return _memory(trainer, model, reward_models, lengths, kernels)


@lru_cache(maxsize=1024)
def _memory(
    trainer: _Trainer, model: Model, reward_models: tuple[Model, ...], lengths: Lengths, kernels: SdpaKernels
) -> TrainerMemory:
    sizes = (lengths.prompt_tokens, lengths.completion_tokens, lengths.image_rows)
    return trainer_memory(
        trainer.job, model, reward_models, *sizes, kernels=kernels, alike_prompts=lengths.alike_prompts
    )
