"""The trainer's tensors on one rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from grpo_launch.config.checkpointing import recomputes_layers
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.conversations import history_tokens
from grpo_launch.estimate.memory.phases import Phase, Usage
from grpo_launch.estimate.memory.training import passes
from grpo_launch.estimate.memory.training.head import HeadCost, head_cost
from grpo_launch.estimate.memory.training.layers import Layers
from grpo_launch.estimate.memory.training.loading import (
    FLOAT32,
    HALF,
    Attention,
    gathers_for_generation,
    is_mixed_precision,
    scores_old_policy,
    scores_with_reference,
    while_training,
)
from grpo_launch.estimate.memory.training.passes import Moment
from grpo_launch.estimate.memory.training.points import POINTS_WITH_GRADIENTS, Gathered
from grpo_launch.estimate.memory.training.resident import Resident, Residents, residents_of
from grpo_launch.estimate.memory.training.sdpa import (
    SdpaPath,
    UnpaddedRows,
    lacks_a_fused_kernel,
    trains_without_padding,
    unpadded_rows,
)
from grpo_launch.estimate.memory.training.states import States, loads_onto_the_gpu
from grpo_launch.estimate.memory.training.tower import Tower, TowerCost, heaviest_images, pixel_values, stored_bytes
from grpo_launch.estimate.memory.training.transfers import (
    checkpoint_bytes,
    host_usage,
    reference_sync_bytes,
    saving_bytes,
    sync_bytes,
)
from grpo_launch.facts.images import Image, RowImages
from grpo_launch.facts.model import Model
from grpo_launch.protocol.padding import Padding
from grpo_launch.units import round_up
from grpo_launch.upstream import trl
from grpo_launch.upstream.hardware import ALL_SDPA_KERNELS, SdpaKernels


@dataclass(frozen=True)
class TrainerMemory:
    # Live tensors at each phase's peak, from the second step on. No CUDA context, NCCL, allocator slack or vLLM.
    # ENGINE_START holds what is already resident while vLLM profiles. It and WEIGHT_SYNC exist only with vLLM.
    # With `use_cpu` all of this is host memory, on top of `host`.
    phases: Mapping[Phase, Usage]
    host: Usage  # RAM per rank at its peak, without vLLM's
    checkpoint_bytes: int  # one checkpoint on disk, over all ranks
    load_dtype: str
    has_master_weights: bool  # the optimizer updates float32 copies of the trainable weights
    padding: Padding
    math_phases: frozenset[Phase]  # those in which SDPA takes its math kernel

    @property
    def peak_bytes(self) -> int:
        return max(sum(usage.values()) for usage in self.phases.values())


def trainer_memory(
    job: Job,
    model: Model,
    reward_models: tuple[Model, ...],
    prompt_tokens: int,
    completion_tokens: int,
    image_rows: tuple[RowImages, ...] = (),
    *,
    kernels: SdpaKernels = ALL_SDPA_KERNELS,
    alike_prompts: int = 1,
) -> TrainerMemory:
    residents = residents_of(job, model, reward_models, has_images=bool(image_rows))
    policy = residents.policy
    multiple = _length_multiple(job, policy, kernels)
    lengths = _padded(prompt_tokens, multiple), _padded(completion_tokens, multiple)
    unpadded = unpadded_rows(job, prompt_tokens, completion_tokens, alike_prompts, multiple)
    step = _Step(job, residents, *lengths, image_rows, kernels, unpadded, pads_to_a_multiple=multiple > 1)
    phases = {
        Phase.LOAD: step.load(),
        Phase.ENGINE_START: step.engine_start(),
        Phase.WEIGHT_SYNC: step.weight_sync(),
        Phase.GENERATE: step.generate(),
        Phase.SCORE: step.score(),
        Phase.BACKWARD: step.backward(),
        Phase.OPTIMIZER_STEP: step.optimizer_step(),
        Phase.SAVE: step.save(),
    }
    if job.engine is None:
        del phases[Phase.ENGINE_START], phases[Phase.WEIGHT_SYNC]
    return TrainerMemory(
        phases={phase: _whole_bytes(usage) for phase, usage in phases.items()},
        host=_whole_bytes(host_usage(job, residents)),
        checkpoint_bytes=ceil(checkpoint_bytes(job, policy)),
        load_dtype=policy.loading.dtype,
        has_master_weights=policy.states.has_master_weights,
        padding=step.padding,
        math_phases=step.math_phases,
    )


_Sizes = Mapping[str, float]


@dataclass(frozen=True)
class _Step:
    """The phases of a training step after the first, when the optimizer's states exist."""

    job: Job
    residents: Residents
    prompt_tokens: int
    completion_tokens: int
    image_rows: tuple[RowImages, ...]
    kernels: SdpaKernels
    unpadded_rows: UnpaddedRows
    pads_to_a_multiple: bool

    @property
    def policy(self) -> Resident:
        return self.residents.policy

    @cached_property
    def between_steps(self) -> _Sizes:
        states = self.policy.states
        return {
            "policy_weights": states.weights,
            "gradients": states.gradients if states.gradients_are_permanent else 0,
            "optimizer": states.optimizer,
            "buckets": states.buckets,
            "pixels": self._kept_pixel_bytes,  # the last generation's stay until the next has been scored
            **self._frozen_models(),
        }

    @cached_property
    def during_rollout(self) -> _Sizes:
        """A generation that does not line up with the optimizer's steps finds gradients there."""
        batch, states = self.job.batch, self.policy.states
        if batch.micro_steps_between_generations % batch.accumulation_steps:
            return {**self.between_steps, "gradients": states.accumulated_gradients}
        return self.between_steps

    @cached_property
    def training_policy(self) -> Resident:
        return replace(self.policy, loading=while_training(self.job, self.policy.loading))

    @cached_property
    def training_layers(self) -> Layers:
        layers = self._layers(self.training_policy, self.job.batch.micro_sequences, self._length)
        needs_no_mask = trains_without_padding(self.job) and not (self.pads_to_a_multiple or self.image_rows)
        if needs_no_mask and layers.sdpa_path is SdpaPath.MASKED:
            return replace(layers, sdpa_path=SdpaPath.CAUSAL)
        return layers

    @cached_property
    def prefill_layers(self) -> Layers:
        """Of transformers' `generate`."""
        sequences = max(self.job.batch.sequences_per_rank, self._evaluation_sequences)
        length = self.prompt_tokens + history_tokens(self.job, self.completion_tokens)
        return self._layers(self.policy, sequences, length, has_completions=False)

    @property
    def padding(self) -> Padding:
        math_rows = self._math_rows(self.training_policy).with_completions
        return Padding(math_rows, spares_training=self.training_layers.sdpa_path is SdpaPath.CAUSAL)

    @property
    def math_phases(self) -> frozenset[Phase]:
        passes = dict.fromkeys((Phase.SCORE, Phase.BACKWARD), self.training_layers)
        passes |= {} if self.job.engine else {Phase.GENERATE: self.prefill_layers}
        return frozenset(phase for phase, layers in passes.items() if layers.sdpa_path is SdpaPath.MATH)

    def _math_rows(self, resident: Resident) -> UnpaddedRows:
        falls_back = lacks_a_fused_kernel(self.job, resident.model, resident.loading, self.kernels)
        return self.unpadded_rows if falls_back else UnpaddedRows(0, 0)

    def load(self) -> _Sizes:
        return {"policy_weights": self.policy.states.loading, **self._frozen_models()}

    def engine_start(self) -> _Sizes:
        """The other models are on the GPU by then only if they were built there."""
        others = dict(self._frozen_models())
        if self.job.sharding.strategy is not Strategy.ZERO3:
            others = {"reference_model": others["reference_model"]} if loads_onto_the_gpu(self.job) else {}
        return {"policy_weights": self.policy.states.at_engine_start, **others}

    def weight_sync(self) -> _Sizes:
        return {**self.during_rollout, "gathered_weights": sync_bytes(self.job, self.policy)}

    def generate(self) -> _Sizes:
        if self.job.engine is not None:
            return self.during_rollout
        policy, job, prefill = self.policy, self.job, self.prefill_layers
        sequences = prefill.sequences
        moments = passes.generation_moments(prefill, self._tower(prefill).cost(), self.completion_tokens)
        if gathers_for_generation(job):
            return self._peak(moments, Gathered(), sequences, also_gathered=policy.weights.total_bytes)
        return self._peak(moments, policy.states.gathered_to_generate, sequences)

    def score(self) -> _Sizes:
        """The passes without gradients: old and reference log-probabilities, reward models and evaluation."""
        policy = self._policy_scoring() if _scores_first(self.job) else self.during_rollout
        # Beside the last generation's pixels and this one's, the images are logged; then the pixels are dealt out.
        copies = max(self._gathered_image_bytes(), self._kept_pixel_bytes)
        dealing = {**self.during_rollout, "pixels": 2 * self._kept_pixel_bytes + copies}
        return _largest([policy, dealing, *map(self._reward_scoring, self.residents.reward_models)])

    def backward(self) -> _Sizes:
        job, states = self.job, self.policy.states
        accumulates = job.batch.accumulation_steps > 1
        layers = self.training_layers
        checkpointing = recomputes_layers(job)
        moments = passes.training_moments(
            layers,
            self._tower(layers).cost(checkpointing=checkpointing),
            self._head(layers),
            self._scoring_moments(job.batch.micro_sequences) if _scores_within_the_loss(job) else (),
            checkpointing=checkpointing,
            accumulates=accumulates or not states.gradients_come_one_by_one,
        )
        return _largest(
            {
                **self.between_steps,
                "gradients": _gradients_at(moment, states, accumulates=accumulates) + moment.fresh_gradients,
                "pixels": self._kept_pixel_bytes or self._pixel_bytes(job.batch.micro_sequences),
                "buckets": states.buckets + states.reducing.get(moment.point, 0),
                "gathered_weights": states.gathered_to_train.at(moment.point, moment.of_earlier_layers),
                **_transients(moment),
            }
            for moment in moments
        )

    def optimizer_step(self) -> _Sizes:
        states = self.policy.states
        stepping = {**self.between_steps, "gradients": states.gradients, "optimizer_buffers": states.step_buffers}
        syncing = {**self.between_steps, "gathered_weights": reference_sync_bytes(self.job, self.residents)}
        return _largest([stepping, syncing])

    def save(self) -> _Sizes:
        return {**self.between_steps, "gathered_weights": saving_bytes(self.job, self.policy)}

    def _policy_scoring(self) -> _Sizes:
        job = self.job
        sequences = max(job.batch.micro_sequences, self._evaluation_sequences)
        if scores_with_reference(job) and job.stack.has(trl.REFERENCE_PASS_IS_NOT_SPLIT):
            sequences = max(sequences, job.batch.sequences_per_rank)
        moments = self._scoring_moments(sequences, repeats=job.batch.sequences_per_rank > sequences)
        peaks = [self._peak(moments, self.policy.states.gathered_to_score, sequences)]
        if reference := self.residents.reference:
            peaks.append(
                self._peak(moments, reference.states.gathered_to_score, sequences, self.policy.states.left_by_scoring)
            )
        return _largest(peaks)

    def _scoring_moments(self, sequences: int, *, repeats: bool = False) -> list[Moment]:
        layers = self._layers(self.policy, sequences, self._length)
        return passes.inference_moments(
            layers,
            self._tower(layers).cost(),
            self._head(layers),
            builds_cache=self.job.stack.has(trl.SCORING_BUILDS_A_KV_CACHE),
            repeats=repeats,
        )

    def _reward_scoring(self, reward: Resident) -> _Sizes:
        """A reward model takes a rank's whole generation at once."""
        layers = self._layers(reward, max(self.job.batch.sequences_per_rank, self._evaluation_sequences), self._length)
        builds_cache = not self.job.stack.has(trl.REWARD_MODELS_BUILD_NO_CACHE)
        moments = passes.inference_moments(layers, TowerCost(), HeadCost(), builds_cache=builds_cache)
        return self._peak(moments, reward.states.gathered_to_score, also_gathered=self.policy.states.left_by_scoring)

    @property
    def _length(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def _evaluation_sequences(self) -> int:
        return self.job.batch.eval_sequences if self.job.settings.evaluates else 0

    def _frozen_models(self) -> _Sizes:
        reference = self.residents.reference
        return {
            "reference_model": reference.states.weights if reference else 0,
            "reward_models": sum(reward.states.weights for reward in self.residents.reward_models),
        }

    def _layers(self, resident: Resident, sequences: int, length: int, *, has_completions: bool = True) -> Layers:
        rows = self._math_rows(resident)
        takes_math = sequences <= (rows.with_completions if has_completions else rows.of_prompts)
        return Layers(
            resident.model,
            resident.weights,
            resident.loading,
            sequences,
            length,
            self.job.stack,
            SdpaPath.MATH if takes_math else SdpaPath.MASKED,
            fused_kernels=resident.model is self.policy.model and bool(self.job.value("use_liger_kernel")),
        )

    def _tower(self, text: Layers) -> Tower:
        return Tower(text, self._images(text.sequences))

    def _images(self, sequences: int) -> tuple[Image, ...]:
        return heaviest_images(self.image_rows, sequences, max(1, self.job.batch.num_generations))

    @cached_property
    def _kept_pixel_bytes(self) -> int:
        keeps = self.job.stack.has(trl.KEEPS_A_GENERATIONS_PIXELS)
        return self._pixel_bytes(self.job.batch.sequences_per_rank) if keeps else 0

    def _pixel_bytes(self, sequences: int) -> int:
        """Under DeepSpeed, Trainer casts them as it moves them."""
        element_bytes = HALF if self.job.sharding.deepspeed and is_mixed_precision(self.job) else FLOAT32
        return pixel_values(self.policy.model, self._images(sequences)) * element_bytes

    def _gathered_image_bytes(self) -> int:
        """To log the prompts, every rank's images are gathered through the GPU at their stored size."""
        images = self._images(self.job.batch.sequences_per_rank)
        gathers = self.job.ranks > 1 and self.job.value("log_multimodal") is not False
        return (self.job.ranks + 1) * stored_bytes(images) if gathers else 0

    def _head(self, layers: Layers) -> HeadCost:
        length = self.completion_tokens
        if self.job.settings.use_cpu and self.job.stack.has(trl.FUSED_HEAD):
            length += self.prompt_tokens  # without Triton it scores every position
        return head_cost(self.job, layers.model, layers.weights, layers.loading, layers.sequences, length)

    def _peak(
        self, moments: Iterable[Moment], gathered: Gathered, sequences_with_images: int = 0, also_gathered: float = 0
    ) -> _Sizes:
        return _largest(
            {
                **self.during_rollout,
                "pixels": 2 * self._kept_pixel_bytes or self._pixel_bytes(sequences_with_images),
                "gathered_weights": also_gathered + gathered.at(moment.point, moment.of_earlier_layers),
                **_transients(moment),
            }
            for moment in moments
        )


def _scores_first(job: Job) -> bool:
    """Whether the policy or its reference makes a pass without gradients, other than within the loss."""
    reference_scores = scores_with_reference(job) and not _scores_within_the_loss(job)
    return reference_scores or scores_old_policy(job) or job.settings.evaluates


def _scores_within_the_loss(job: Job) -> bool:
    return scores_with_reference(job) and any(map(job.stack.has, trl.REFERENCE_PASS_IS_IN_THE_LOSS))


def _gradients_at(moment: Moment, states: States, *, accumulates: bool) -> float:
    if accumulates:
        return states.accumulated_gradients
    if states.gradients_come_one_by_one:
        return states.accumulated_gradients * moment.finished_share
    return (
        states.accumulated_gradients if states.gradients_are_permanent or moment.point in POINTS_WITH_GRADIENTS else 0
    )


def _transients(moment: Moment) -> _Sizes:
    return {
        "weight_casts": moment.weight_casts,
        "activations": moment.activations,
        "logits": moment.logits,
        "generation_cache": moment.kv_cache,
    }


def _largest(usages: Iterable[_Sizes]) -> _Sizes:
    return max(usages, key=lambda usage: sum(usage.values()))


def _whole_bytes(usage: _Sizes) -> Usage:
    return {component: ceil(size) for component, size in usage.items() if size > 0}


def _length_multiple(job: Job, policy: Resident, kernels: SdpaKernels) -> int:
    multiple = job.value("pad_to_multiple_of")
    if multiple == "auto":
        return trl.SDPA_LENGTH_MULTIPLE if kernels.has_cudnn and policy.loading.attention is Attention.SDPA else 1
    return int(multiple) if str(multiple).isdecimal() and int(multiple) > 0 else 1


def _padded(tokens: int, multiple: int) -> int:
    return round_up(max(1, tokens), multiple)
