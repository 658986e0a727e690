"""Which of the policy's passes ZeRO-3 gathers weights ahead for. Source: zero/partitioned_param_coordinator.py.

DeepSpeed records the order in which one pass calls the modules, and prefetches for as long as later passes follow it.
A pass that departs from it discards it, and the next is recorded. With few passes to a generation, the order of a
training pass is thus discarded before another can follow it.
"""

from enum import Enum

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import has_reference_model, scores_old_policy, scores_with_reference

_PASSES_TO_SETTLE = 3  # of one kind in a row: one discards the order, one is recorded, and one follows


class Pass(Enum):
    SCORING = "scoring"  # a training pass's first half
    WITHOUT_ADAPTERS = "without adapters"  # as the reference
    TRAINING = "training"


def followed_orders(job: Job) -> set[tuple[Pass, Pass]]:
    """Pairs of a pass and the recorded one that it follows, if only through its first half."""
    followed, recorded = set(), None
    for current in _passes_of_a_generation(job) * _PASSES_TO_SETTLE:
        if recorded is None:
            recorded = current
            continue
        if (current is Pass.WITHOUT_ADAPTERS) == (recorded is Pass.WITHOUT_ADAPTERS):
            followed.add((current, recorded))
        if current is not recorded and (current, recorded) != (Pass.SCORING, Pass.TRAINING):
            recorded = None
    return followed


def is_its_own_reference(job: Job) -> bool:
    return scores_with_reference(job) and not has_reference_model(job)


def _passes_of_a_generation(job: Job) -> list[Pass]:
    scorings = min(job.batch.steps_per_generation, _PASSES_TO_SETTLE)
    return [
        *[Pass.SCORING] * scorings * scores_old_policy(job),
        *[Pass.WITHOUT_ADAPTERS] * scorings * is_its_own_reference(job),
        *[Pass.TRAINING] * min(job.batch.micro_steps_between_generations, _PASSES_TO_SETTLE),
    ]
