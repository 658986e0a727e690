"""Model states under DeepSpeed. Source: runtime/zero/stage_1_and_2.py, stage3.py and config.py."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, isfinite
from typing import Any

from grpo_launch.config.checkpointing import checkpointing_of, recomputes_layers
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import DTYPE_BYTES, FLOAT32, HALF, Loading
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.prefetching import Pass, followed_orders, is_its_own_reference
from grpo_launch.estimate.memory.training.states import BACKWARD_POINTS, Point, States, host_copy_bytes
from grpo_launch.estimate.memory.training.weights import OUTSIDE_THE_LAYERS, Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import deepspeed, transformers, trl

_FLOAT64 = 8


@dataclass(frozen=True)
class _Config:
    """Sizes in elements."""

    reduce_bucket: float
    prefetch_bucket: float
    persistence_threshold: float
    max_live: float
    max_reuse_distance: float
    sub_group: float
    overlap_comm: bool
    gradient_bytes: int
    master_bytes: int
    moment_bytes: int


def zero_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    config = _config_of(job, model, loading, trains=weights.trainable_elements > 0)
    if job.sharding.strategy is Strategy.ZERO3:
        return _stage_3(job, model, weights, loading, optimizer, config)
    return _stage_1_or_2(job, model, weights, loading, optimizer, config)


def _stage_1_or_2(
    job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer, config: _Config
) -> States:
    """Stage 0 is taken as stage 1 with nothing to share, which is what DeepSpeed's 16-bit optimizers come to."""
    elements, largest, size = weights.trainable_elements, weights.largest_trainable_elements, loading.stored_bytes
    share = elements / (1 if job.sharding.strategy is Strategy.DDP else job.ranks)
    master = share * config.master_bytes
    optimizer_bytes = master + optimizer.state_bytes(share, share * config.moment_bytes)
    bucket = config.reduce_bucket * size * (2 if config.overlap_comm else 1)
    accumulates = job.batch.accumulation_steps > 1
    is_stage_2 = job.sharding.strategy is Strategy.ZERO2
    # A rank keeps the whole gradient of every tensor that reaches into its share, the embedding's too.
    touched = min(elements, share * ceil(largest / share)) if share else 0
    common = States(
        weights=weights.total_bytes,
        accumulated_gradients=0 if is_stage_2 else elements * config.gradient_bytes,
        gradients_come_one_by_one=not is_stage_2,
        at_engine_start=weights.total_bytes if loading.bnb_bits else 0,
        loading=weights.total_bytes,
        has_master_weights=config.master_bytes == FLOAT32,
        # What trains is flattened in host memory.
        host_loading=max(host_copy_bytes(model, weights, loading), weights.trainable_bytes),
    )
    if job.sharding.offload != "none":
        # Gradients cross one tensor at a time, through a buffer on each side, and the new weights return in 16 bits.
        crossing = (largest + share + (touched if accumulates else 0)) * size
        return replace(
            common,
            buckets=largest * size,
            reducing=dict.fromkeys(BACKWARD_POINTS, bucket + largest * FLOAT32),
            host=optimizer_bytes + master + crossing,
        )

    gradients = touched * config.gradient_bytes
    if is_stage_2:  # each micro-batch reduces into a fresh partition, which is then added to the running sum
        common = replace(common, accumulated_gradients=gradients)
        reducing = dict.fromkeys(BACKWARD_POINTS, bucket + (touched * size if accumulates else 0))
    else:
        reducing = {**dict.fromkeys(BACKWARD_POINTS, bucket), Point.EMBEDDING: bucket + touched * size}
    norm = min(share, largest) * _FLOAT64  # taken one tensor at a time
    # The partition is flattened and then converted. Its 16-bit buffer stays, for the parameter group that comes next.
    converting = master + (share * config.gradient_bytes if config.gradient_bytes != config.master_bytes else 0)
    stepping = master + optimizer.step_bytes(master, share)
    return replace(
        common,
        optimizer=optimizer_bytes,
        gradients=gradients,
        reducing=reducing,
        step_buffers=max(norm, converting, stepping),
        loading=weights.total_bytes + 2 * master,
    )


def _stage_3(
    job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer, config: _Config
) -> States:
    share = weights.trainable_elements / job.ranks
    shard = weights.total_bytes / job.ranks
    master = share * config.master_bytes
    offloads_optimizer = job.sharding.offload != "none"
    needs_no_copy = loading.stored_bytes == FLOAT32 and job.stack.has(deepspeed.ZERO3_FLOAT32_WEIGHTS_ARE_THE_MASTER)
    optimizer_bytes = optimizer.state_bytes(share, share * config.moment_bytes)
    optimizer_bytes += 0 if needs_no_copy and not offloads_optimizer else master
    gradients = share * config.gradient_bytes
    # A sub-group closes with the tensor that takes it past its size.
    sub_group = min(share, config.sub_group + weights.largest_trainable_elements / job.ranks)
    sub_group_master = sub_group * config.master_bytes
    unconverted = sub_group * config.gradient_bytes if config.gradient_bytes != config.master_bytes else 0
    stepping = sub_group_master + max(unconverted, optimizer.step_bytes(sub_group_master, sub_group))
    offloads_weights = job.sharding.offload == "all"
    trains = weights.trainable_elements > 0
    # zero.Init shards as the model is built, in the dtype that it is loaded in. A quantized model is built whole.
    loaded = weights.total_bytes if loading.bnb_bits else 0 if offloads_weights else shard
    gathering = _Gathering(job, model, weights, config)
    return States(
        weights=(0 if offloads_weights else shard) + _persistent_elements(weights, config) * loading.stored_bytes,
        optimizer=0 if offloads_optimizer else optimizer_bytes,
        gradients=0 if offloads_optimizer else gradients,
        accumulated_gradients=0 if offloads_optimizer else gradients,
        gradients_are_permanent=True,
        buckets=config.reduce_bucket * loading.stored_bytes if trains else 0,
        reducing=dict.fromkeys(BACKWARD_POINTS, weights.largest_trainable_elements * loading.stored_bytes),
        gathered={point: gathering.while_training(point) * loading.stored_bytes for point in Point},
        gathers_only_layers_to_come=gathering.prefetches_only_forward,
        gathered_to_score=gathering.while_scoring() * loading.stored_bytes,
        gathered_to_generate=gathering.ahead(Point.FORWARD, is_misled=False) * loading.stored_bytes,
        step_buffers=0 if offloads_optimizer else stepping,
        at_engine_start=loaded,
        loading=loaded + weights.largest_elements * DTYPE_BYTES[loading.dtype],
        has_master_weights=config.master_bytes == FLOAT32,
        host=(optimizer_bytes + gradients + master if offloads_optimizer else 0) + (shard if offloads_weights else 0),
        host_loading=weights.largest_elements * DTYPE_BYTES[loading.dtype],
    )


def _persistent_elements(weights: Weights, config: _Config) -> float:
    """Small tensors are never released. An adapter is two of them."""
    limit = config.persistence_threshold
    own = sum(w.tensor.elements * w.tensor.count for w in weights.all if w.tensor.elements <= limit)
    return own + sum(w.adapter_elements * w.tensor.count for w in weights.all if w.adapter_elements <= 2 * limit)


@dataclass(frozen=True)
class _Gathering:
    """Elements that ZeRO-3 has gathered."""

    job: Job
    model: Model
    weights: Weights
    config: _Config

    def while_training(self, point: Point) -> float:
        job, weights = self.job, self.weights
        if point is Point.FIRST_LAYER and weights.lora and _keeps_recomputed_weights(job):
            return weights.elements
        if (Pass.TRAINING, Pass.TRAINING) in self._followed:
            # A pass without adapters comes in between, and releases what scoring kept.
            is_misled = (Pass.SCORING, Pass.TRAINING) in self._followed and not is_its_own_reference(job)
            elements = self.ahead(point, is_misled=is_misled)
        elif point is Point.FORWARD and self.prefetches_only_forward:
            elements = self.ahead(point, is_misled=False)
        else:
            elements = self._in_use(point)
        if not recomputes_layers(job) and job.stack.has(transformers.EXPERTS_ARE_GROUPED):
            # The grouped product saves views of the experts, which outlive their release.
            elements += sum(w.tensor.elements * w.tensor.count for w in weights.all if w.tensor.is_expert_matrix)
        return min(weights.elements, elements)

    @property
    def prefetches_only_forward(self) -> bool:
        """A training pass follows a scoring pass's order, which ends at the head."""
        return (Pass.TRAINING, Pass.SCORING) in self._followed and (Pass.TRAINING, Pass.TRAINING) not in self._followed

    def while_scoring(self) -> float:
        evaluates = self.job.settings.evaluates
        if evaluates or any(current is not Pass.TRAINING for current, _ in self._followed):
            repeats = evaluates or self.job.batch.steps_per_generation > 1
            is_misled = repeats and (Pass.SCORING, Pass.TRAINING) in self._followed
            return self.ahead(Point.FORWARD, is_misled=is_misled)
        return max(map(self._in_use, (Point.FORWARD, Point.HEAD)))

    def ahead(self, point: Point, *, is_misled: bool) -> float:
        """What is kept for reuse, what is prefetched, and what is in use.

        `is_misled`: a scoring pass kept weights for a backward pass that never came, and the limit forgets them.
        """
        weights, config = self.weights, self.config
        # A tensor's next use, in the backward pass, is twice its distance from the model's end away.
        reused = config.max_reuse_distance / 2
        # Every module prefetches another bucket, so the prefetcher runs ahead until it meets its limit.
        prefetched = config.max_live if config.prefetch_bucket else 0
        # It stops only past the limit, by a whole tensor: on the way to the head, by that one.
        meets_the_head = point is Point.FORWARD and not (self._holds_the_head or is_misled)
        overshoot = weights.largest_elements if meets_the_head else weights.largest_layer_elements
        ends = (Point.HEAD, Point.EMBEDDING)
        running = weights.largest_elements if point in ends else weights.largest_layer_elements
        most = max(reused + running, prefetched + overshoot, self._in_use(point))
        return min(weights.elements, most + prefetched * is_misled)

    def _in_use(self, point: Point) -> float:
        weights = self.weights
        head = weights.head.tensor.elements if self._holds_the_head else 0
        if point is Point.HEAD:
            return weights.largest_elements
        if point in (Point.FORWARD, Point.EMBEDDING):
            embedding = 0 if head and weights.head_is_embedding else weights.embedding.tensor.elements
            return head + max(embedding, weights.largest_layer_elements)
        if weights.lora and recomputes_layers(self.job):  # frozen weights stay until their layer's backward pass ends
            inside = (w.tensor for w in weights.all if w.tensor.role not in OUTSIDE_THE_LAYERS)
            return head + sum(tensor.elements * tensor.count for tensor in inside) / max(1, len(self.model.layers))
        return head + weights.largest_layer_elements

    @property
    def _holds_the_head(self) -> bool:
        """The fused head reads its weight in the model's own forward, so DeepSpeed gathers it for the whole pass."""
        return self.job.stack.has(trl.FUSED_HEAD)

    @cached_property
    def _followed(self) -> set[tuple[Pass, Pass]]:
        return followed_orders(self.job) if self.weights.trainable_elements else {(Pass.SCORING, Pass.SCORING)}


def _keeps_recomputed_weights(job: Job) -> bool:
    checkpointing = job.stack.has(*deepspeed.ZERO3_KEEPS_RECOMPUTED_WEIGHTS) and checkpointing_of(job)
    return bool(checkpointing and checkpointing.is_reentrant)


def _config_of(job: Job, model: Model, loading: Loading, *, trains: bool) -> _Config:
    zero = _section(job.sharding.deepspeed, "zero_optimization")
    bf16 = _section(job.sharding.deepspeed, "bf16")
    accumulates_in = _section(job.sharding.deepspeed, "data_types").get("grad_accum_dtype")
    hidden = model.hidden_size

    def size(name: str, default: float, auto: float | None = None) -> float:
        """`auto` is what transformers fills in, which it has not yet done when TRL prepares its frozen models."""
        value = zero.get(f"stage3_{name}", zero.get(name, default))
        try:
            return float(value) if isfinite(float(value)) and float(value) >= 0 else default
        except (TypeError, ValueError):
            return auto if auto and trains else default

    overlap_comm = zero.get("overlap_comm")
    return _Config(
        reduce_bucket=size("reduce_bucket_size", 5e8, hidden**2),
        prefetch_bucket=size("prefetch_bucket_size", 5e7, 0.9 * hidden**2),
        persistence_threshold=size("param_persistence_threshold", 1e5, 10 * hidden),
        max_live=size("max_live_parameters", 1e9),
        max_reuse_distance=size("max_reuse_distance", 1e9),
        sub_group=size("sub_group_size", 1e9),
        overlap_comm=job.sharding.strategy is Strategy.ZERO3 if overlap_comm is None else bool(overlap_comm),
        gradient_bytes=FLOAT32 if accumulates_in == "fp32" else loading.stored_bytes,
        master_bytes=HALF if bf16.get("bf16_master_weights_and_grads") else FLOAT32,
        moment_bytes=HALF if bf16.get("bf16_optimizer_states") else FLOAT32,
    )


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name)
    return section if isinstance(section, Mapping) else {}
