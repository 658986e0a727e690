"""The seconds of one optimizer step, by phase."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from grpo_launch.config.checkpointing import recomputes_layers
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.engine.choice import is_v0, use_v1_of
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.estimate.memory.training.loading import FLOAT32, HALF, scores_old_policy, scores_with_reference
from grpo_launch.estimate.memory.training.resident import Resident, Residents, residents_of
from grpo_launch.estimate.time import constants
from grpo_launch.estimate.time.engine import generation_seconds
from grpo_launch.estimate.time.hardware import Hardware, hardware_of
from grpo_launch.estimate.time.lengths import Distribution, completion_lengths, prompt_lengths
from grpo_launch.estimate.time.passes import Passes, Shape
from grpo_launch.facts import Facts
from grpo_launch.units import ceil_div
from grpo_launch.upstream import trl

# Clipping reads and writes a gradient. Adam then reads it, and reads and writes the weight and two moments.
_OPTIMIZER_TRAFFIC = 10 * FLOAT32


def generations_per_step(job: Job) -> float:
    return job.batch.accumulation_steps / job.batch.micro_steps_between_generations


@dataclass(frozen=True)
class Step:
    job: Job
    facts: Facts
    placement: Placement
    budget: Budget
    mean_completion_tokens: int

    @property
    def seconds(self) -> float:
        return self.generation_seconds + self.training_seconds

    @property
    def seconds_by_phase(self) -> Mapping[Phase, float]:
        seconds = {Phase.GENERATE: self.generation_seconds, **self._training_phases}
        return {phase: seconds[phase] for phase in Phase if seconds.get(phase)}

    @cached_property
    def generation_seconds(self) -> float:
        """The only part that depends on vLLM's settings and memory."""
        return generations_per_step(self.job) * self._generation()

    @property
    def training_seconds(self) -> float:
        return sum(self._training_phases.values())

    @cached_property
    def _training_phases(self) -> Mapping[Phase, float]:
        generations = generations_per_step(self.job)
        return {
            Phase.WEIGHT_SYNC: min(1, generations) * self._weight_sync(),
            Phase.SCORE: generations * self._scoring(),
            Phase.BACKWARD: self.job.batch.accumulation_steps * self._micro_step(),
            Phase.OPTIMIZER_STEP: self._optimizer_step(),
        }

    def _weight_sync(self) -> float:
        engine, hardware, weights = self.job.engine, self._hardware, self._policy.resident.weights
        if engine is None:
            return 0
        rate = hardware.memory_bytes / 2 if engine.mode is EngineMode.COLOCATE else hardware.link_bytes
        tensors = sum(weight.tensor.count for weight in weights.all)
        return self._policy.gather_seconds + weights.elements * HALF / rate + tensors * constants.TENSOR_SYNC_SECONDS

    def _generation(self) -> float:
        job, memory = self.job, self.budget.engine
        if job.engine and memory is None:  # the user's own server
            return 0
        if job.engine is None or memory is None:
            return self._policy.generate_seconds(self._padded(job.batch.sequences_per_rank))
        assert self.facts.model is not None
        gpus = self.placement.engine_gpus or self.placement.trainer_gpus
        use_v1 = use_v1_of(job, job.rank_env(self.facts.machine.env))
        seconds = generation_seconds(
            job,
            self.facts.model,
            memory,
            hardware_of(gpus),
            self._prompts.mean,
            self._completions,
            is_v0=is_v0(job.stack, gpus[0].compute_capability if gpus else None, use_v1),
        )
        return seconds + constants.SLEEP_SECONDS * job.engine.arguments.enable_sleep_mode

    def _scoring(self) -> float:
        """The passes without gradients over one generation."""
        job, residents = self.job, self._residents
        scorers = [self._policy] * scores_old_policy(job)
        if scores_with_reference(job):
            scorers.append(self._passes(residents.reference) if residents.reference else self._policy)
        seconds = job.batch.steps_per_generation * sum(each.forward_seconds(self._micro_batch) for each in scorers)
        whole = Shape(job.batch.sequences_per_rank, self._micro_batch.length, 0)
        return seconds + sum(self._passes(reward).forward_seconds(whole) for reward in residents.reward_models)

    def _micro_step(self) -> float:
        shape, recomputes = self._trained_batch, recomputes_layers(self.job)
        seconds = self._policy.forward_seconds(shape) + self._policy.backward_seconds(shape, recomputes=recomputes)
        return seconds + (self._reduction() if self._shards_gradients else 0)

    def _optimizer_step(self) -> float:
        job, hardware, weights = self.job, self._hardware, self._policy.resident.weights
        strategy = job.sharding.strategy
        traffic = weights.trainable_elements * _OPTIMIZER_TRAFFIC
        if job.sharding.offload == "none":
            seconds = traffic / (1 if strategy is Strategy.DDP else job.ranks) / hardware.memory_bytes
        else:
            seconds = traffic / job.num_machines / constants.HOST_BYTES_PER_SECOND + self._shard_over_pcie()
        if strategy in (Strategy.ZERO1, Strategy.ZERO2):  # each rank has updated a part of the weights
            seconds += hardware.gather_seconds(weights.trainable_bytes, job.ranks)
        return seconds + (0 if self._shards_gradients else self._reduction())

    def _reduction(self) -> float:
        """Below stage 3, DeepSpeed all-reduces as DDP does."""
        strategy, size_bytes = self.job.sharding.strategy, self._policy.resident.weights.trainable_bytes
        rounds = 1 if strategy.shards_weights else 2
        seconds = rounds * self._hardware.gather_seconds(size_bytes, self.job.ranks)
        return seconds + (0 if self.job.sharding.offload == "none" else self._shard_over_pcie())

    def _shard_over_pcie(self) -> float:
        return self._policy.resident.weights.trainable_bytes / self.job.ranks / self._hardware.pcie_bytes

    @property
    def _shards_gradients(self) -> bool:
        """Then they are reduced after every micro-batch, and not once a step."""
        return self.job.sharding.strategy not in (Strategy.DDP, Strategy.ZERO1)

    @cached_property
    def _policy(self) -> Passes:
        return self._passes(self._residents.policy)

    @cached_property
    def _residents(self) -> Residents:
        assert self.facts.model is not None
        return residents_of(self.job, self.facts.model, self.facts.reward_models)

    @cached_property
    def _hardware(self) -> Hardware:
        return hardware_of(self.placement.trainer_gpus, machines=self.job.num_machines)

    @property
    def _completions(self) -> Distribution:
        return completion_lengths(self.mean_completion_tokens, self.budget.lengths.completion_tokens)

    @cached_property
    def _prompts(self) -> Distribution:
        return prompt_lengths(self.facts.text, self.budget.lengths)

    @property
    def _trained_batch(self) -> Shape:
        """Sorted by length and trimmed, a step's micro-batches have about the mean length, and one has the longest."""
        batch, padded = self.job.batch, self._micro_batch
        if not self.job.stack.has(trl.MICRO_BATCHES_ARE_TRIMMED):
            return padded
        mean_tokens, sorted_batches = self._completions.mean, min(batch.accumulation_steps, batch.steps_per_generation)
        longest_tokens = self._completions.longest_of(batch.micro_sequences * sorted_batches * batch.ranks)
        return replace(padded, completion_tokens=mean_tokens + (longest_tokens - mean_tokens) / sorted_batches)

    @cached_property
    def _micro_batch(self) -> Shape:
        return self._padded(self.job.batch.micro_sequences)

    def _passes(self, resident: Resident) -> Passes:
        return Passes(self.job, resident, self._hardware)

    def _padded(self, sequences: int) -> Shape:
        """TRL pads to the longest of a rank's generation, and all ranks wait for the one with the longest."""
        completions = self.job.batch.completions_per_generation
        prompts = ceil_div(completions, self.job.batch.num_generations)
        return Shape(sequences, self._prompts.longest_of(prompts), self._completions.longest_of(completions))


def step_of(job: Job, facts: Facts, placement: Placement, budget: Budget) -> Step:
    """Any GPU gets figures, so that jobs can be compared on it. `run_time` knows which are fit to be shown."""
    limit_tokens = budget.lengths.completion_tokens
    mean_tokens = job.launch.mean_completion_tokens or ceil(limit_tokens * constants.MEAN_LENGTH_FRACTION)
    return Step(job, facts, placement, budget, min(limit_tokens, mean_tokens))
