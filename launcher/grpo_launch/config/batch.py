"""Batch arithmetic, as the release does it."""

from dataclasses import dataclass

from grpo_launch.config.settings import Settings
from grpo_launch.upstream import trl
from grpo_launch.upstream.releases import Stack


@dataclass(frozen=True)
class Batch:
    ranks: int
    micro_sequences: int  # in one forward and backward pass on one rank
    eval_sequences: int  # in one evaluation pass on one rank
    accumulation_steps: int
    steps_per_generation: int  # micro-batches that one generation serves
    num_iterations: int  # how often each of them is trained on
    num_generations: int

    @property
    def sequences_per_rank(self) -> int:
        """One rank's share of a generation."""
        return self.micro_sequences * self.steps_per_generation

    @property
    def micro_steps_between_generations(self) -> int:
        return self.steps_per_generation * self.num_iterations

    @property
    def completions_per_generation(self) -> int:
        return self.sequences_per_rank * self.ranks

    @property
    def completions_per_step(self) -> int:
        return self.micro_sequences * self.accumulation_steps * self.ranks


def batch_of(settings: Settings, ranks: int, stack: Stack) -> Batch:
    """Values below one are taken as one, so that a recipe which the checks refuse can still be budgeted."""
    num_generations = max(1, settings.num_generations)
    per_row = num_generations if stack.has(trl.BATCH_COUNTS_PROMPTS) else 1
    micro_sequences = max(1, settings.per_device_train_batch_size) * per_row
    accumulation_steps = max(1, settings.gradient_accumulation_steps)
    if not stack.has(trl.GENERATION_SPANS_ACCUMULATION):
        steps_per_generation = 1
    elif settings.generation_batch_size:
        steps_per_generation = settings.generation_batch_size // (micro_sequences * ranks)
    else:
        steps_per_generation = settings.steps_per_generation or accumulation_steps
    return Batch(
        ranks=ranks,
        micro_sequences=micro_sequences,
        eval_sequences=max(1, settings.per_device_eval_batch_size) * per_row,
        accumulation_steps=accumulation_steps,
        steps_per_generation=max(1, steps_per_generation),
        num_iterations=max(1, settings.num_iterations),
        num_generations=num_generations,
    )
