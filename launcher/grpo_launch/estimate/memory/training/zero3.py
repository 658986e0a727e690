"""Model states under ZeRO-3. Source: DeepSpeed's runtime/zero/stage3.py."""

from grpo_launch.config.checkpointing import checkpointing_of, recomputes_layers
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import (
    DTYPE_BYTES,
    FLOAT32,
    Loading,
    is_its_own_reference,
    scores_old_policy,
)
from grpo_launch.estimate.memory.training.module_calls import Modules, Pass
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.points import POINTS_WITH_GRADIENTS, Gathered, Point
from grpo_launch.estimate.memory.training.prefetching import gathered_in
from grpo_launch.estimate.memory.training.states import States
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.estimate.memory.training.zero_config import ZeroConfig, zero_config_of
from grpo_launch.facts.model import Model
from grpo_launch.upstream import deepspeed, transformers, trl

_PASSES_TO_SETTLE = 3  # of one kind in a row: one discards ZeRO-3's order, one is recorded, and one follows it
_ONLY_SCORING = ((Pass.SCORING, 0.0),) * _PASSES_TO_SETTLE


def zero3_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    config = zero_config_of(job, model, weights, loading)
    share = weights.trainable_elements / job.ranks
    shard = weights.total_bytes / job.ranks
    master = share * config.master_bytes
    offloads_optimizer = job.sharding.offload != "none"
    needs_no_copy = loading.stored_bytes == FLOAT32 and job.stack.has(deepspeed.ZERO3_FLOAT32_WEIGHTS_ARE_THE_MASTER)
    moments = optimizer.state_bytes(share, share * config.moment_bytes)
    optimizer_bytes = moments + (0 if needs_no_copy and not offloads_optimizer else master)
    gradients = share * config.gradient_bytes
    sub_group = _sub_group_elements(weights, config, job.ranks)
    sub_group_master = sub_group * config.master_bytes
    unconverted = sub_group * config.gradient_bytes if config.gradient_bytes != config.master_bytes else 0
    stepping = sub_group_master + max(unconverted, optimizer.step_bytes(sub_group_master, sub_group))
    offloads_weights = job.sharding.offload == "all"
    trains = weights.trainable_elements > 0
    # zero.Init shards as the model is built, in the dtype that it is loaded in. A quantized model is built whole.
    loaded = weights.total_bytes if loading.bnb_bits else 0 if offloads_weights else shard
    persistent = _persistent_elements(weights, config) * loading.stored_bytes
    second_shard = weights.total_bytes / config.second_shard_ranks if config.second_shard_ranks > 1 else 0
    modules = _modules(job, model, weights, config)
    to_generate = Gathered() if job.engine else gathered_in(_ONLY_SCORING, modules, config.limits)[1]
    passes = _passes_of_the_policy(job, 0 if offloads_optimizer else moments) if trains else _ONLY_SCORING
    to_train, to_score = gathered_in(passes, modules, config.limits)
    # A gradient waits for the next one before it is reduced. Several that share a bucket are copied for that.
    reducing = max(weights.largest_trainable_layer_elements, min(config.reduce_bucket, weights.trainable_elements))
    return States(
        weights=(0 if offloads_weights else shard) + second_shard + persistent,
        optimizer=0 if offloads_optimizer else optimizer_bytes,
        gradients=0 if offloads_optimizer else gradients,
        accumulated_gradients=0 if offloads_optimizer else gradients,
        gradients_are_permanent=True,
        buckets=config.reduce_bucket * loading.stored_bytes if trains else 0,
        reducing=dict.fromkeys(POINTS_WITH_GRADIENTS, reducing * config.trained_bytes),
        gathered_to_train=to_train,
        gathered_to_score=to_score,
        gathered_to_generate=to_generate,
        left_by_scoring=0 if is_its_own_reference(job) else to_score.at(Point.LOSS),  # that pass releases them
        step_buffers=0 if offloads_optimizer else stepping,
        at_engine_start=loaded,
        loading=loaded + weights.largest_elements * DTYPE_BYTES[loading.dtype],
        has_master_weights=config.master_bytes == FLOAT32,
        host=(optimizer_bytes + gradients + master if offloads_optimizer else 0) + (shard if offloads_weights else 0),
        host_loading=weights.largest_elements * DTYPE_BYTES[loading.dtype],
    )


def _persistent_elements(weights: Weights, config: ZeroConfig) -> float:
    """Small tensors are never released. An adapter is two of them."""
    limit = config.persistence_threshold
    own = sum(w.tensor.elements * w.tensor.count for w in weights.all if w.tensor.elements <= limit)
    return own + sum(w.adapter_elements * w.tensor.count for w in weights.all if w.adapter_elements <= 2 * limit)


def _modules(job: Job, model: Model, weights: Weights, config: ZeroConfig) -> Modules:
    return Modules(
        weights,
        len(model.layers),
        config.persistence_threshold,
        recomputes_layers=recomputes_layers(job),
        holds_the_head=job.stack.has(trl.FUSED_HEAD),
        scores_without_adapters=is_its_own_reference(job),
        saves_experts=job.stack.has(transformers.EXPERTS_ARE_GROUPED),
        keeps_recomputed_weights=_keeps_recomputed_weights(job),
    )


def _passes_of_the_policy(job: Job, moments_bytes: float) -> tuple[tuple[Pass, float], ...]:
    """The first generation is scored before the optimizer has made its moments."""

    def scoring(batches: int) -> list[Pass]:
        kinds = [Pass.SCORING] * scores_old_policy(job) + [Pass.WITHOUT_ADAPTERS] * is_its_own_reference(job)
        return [kind for kind in kinds for _ in range(min(batches, _PASSES_TO_SETTLE))]

    trainings = min(job.batch.micro_steps_between_generations, _PASSES_TO_SETTLE)
    scored = scoring(job.batch.steps_per_generation)
    generation = [*scored, *[Pass.TRAINING] * trainings]
    evaluation = [*scoring(1), Pass.SCORING] * _PASSES_TO_SETTLE * job.settings.evaluates
    passes = (*generation * _PASSES_TO_SETTLE, *evaluation, *generation)
    return tuple((kind, moments_bytes * (index < len(scored))) for index, kind in enumerate(passes))


def _keeps_recomputed_weights(job: Job) -> bool:
    checkpointing = job.stack.has(*deepspeed.ZERO3_KEEPS_RECOMPUTED_WEIGHTS) and checkpointing_of(job)
    return bool(checkpointing and checkpointing.is_reentrant)


def _sub_group_elements(weights: Weights, config: ZeroConfig, ranks: int) -> float:
    """Of the largest on a rank. It closes with the tensor that takes it past its size."""
    size = max(1, config.sub_group) * ranks
    with_an_end = (end - start // size * size for start, end in weights.trained_ends)
    return min(weights.trainable_elements, max(size + weights.largest_trainable_layer_elements, *with_an_end)) / ranks
