"""The models that a training rank holds."""

from dataclasses import dataclass, replace

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.fsdp import fsdp_states
from grpo_launch.estimate.memory.training.loading import (
    DTYPE_BYTES,
    HALF,
    Loading,
    has_reference_model,
    is_mixed_precision,
    loading_of,
)
from grpo_launch.estimate.memory.training.lora import lora_of
from grpo_launch.estimate.memory.training.optimizers import optimizer_of
from grpo_launch.estimate.memory.training.states import States, host_copy_bytes, replicated_states
from grpo_launch.estimate.memory.training.weights import Weights, weights_of
from grpo_launch.estimate.memory.training.zero import zero_states
from grpo_launch.estimate.memory.training.zero3 import zero3_states
from grpo_launch.facts.model import Model, Role
from grpo_launch.upstream import trl


@dataclass(frozen=True)
class Resident:
    model: Model
    loading: Loading
    weights: Weights
    states: States


@dataclass(frozen=True)
class Residents:
    policy: Resident
    reference: Resident | None
    reward_models: tuple[Resident, ...]

    @property
    def all(self) -> tuple[Resident, ...]:
        return (self.policy, *([self.reference] if self.reference else []), *self.reward_models)


def residents_of(job: Job, model: Model, reward_models: tuple[Model, ...], *, has_images: bool = False) -> Residents:
    loading = loading_of(job, model)
    weights = replace(weights_of(job, model, loading, lora_of(job, model)), sees_images=has_images)
    return Residents(
        policy=Resident(model, loading, weights, _states(job, model, weights, loading)),
        reference=_reference(job, model, loading, has_images=has_images) if has_reference_model(job) else None,
        reward_models=tuple(_reward_model(job, reward_model) for reward_model in reward_models),
    )


def _states(job: Job, model: Model, weights: Weights, loading: Loading) -> States:
    if job.sharding.strategy is Strategy.ZERO3:
        return zero3_states(job, model, weights, loading, optimizer_of(job))
    if job.sharding.deepspeed:
        return zero_states(job, model, weights, loading, optimizer_of(job))
    if job.sharding.strategy.is_fsdp:
        return fsdp_states(job, model, weights, loading, optimizer_of(job))
    return replicated_states(job, model, weights, loading, optimizer_of(job))


def _reference(job: Job, model: Model, loading: Loading, *, has_images: bool) -> Resident:
    weights = replace(weights_of(job, model, loading, None, trains=False), sees_images=has_images)
    if job.sharding.strategy.is_fsdp and not job.stack.has(trl.FSDP_SHARDS_THE_REFERENCE):
        return _unsharded(model, loading, weights)
    return Resident(model, loading, weights, _states(job, model, weights, loading))


def _reward_model(job: Job, model: Model) -> Resident:
    """A classifier: it has no language head, and is never quantized or sharded by FSDP."""
    model = replace(model, tensors=tuple(tensor for tensor in model.tensors if tensor.role is not Role.HEAD))
    loading = replace(loading_of(job, model), bnb_bits=None)
    strategy = job.sharding.strategy
    prepared = job.sharding.deepspeed and job.stack.has(trl.DEEPSPEED_PREPARES_REWARD_MODELS)
    if prepared or strategy is Strategy.ZERO3:
        weights = replace(weights_of(job, model, loading, None, trains=False), classifies=True)
        return Resident(model, loading, weights, _states(job, model, weights, loading))
    size = DTYPE_BYTES[loading.dtype]
    autocast = is_mixed_precision(job) and not job.sharding.deepspeed
    loading = replace(
        loading, autocast=autocast, stored_bytes=size, stream_bytes=size, compute_bytes=HALF if autocast else size
    )
    # Nothing freezes its parameters, so autocast caches their copies as it does the policy's.
    return _unsharded(model, loading, weights_of(job, model, loading, None))


def _unsharded(model: Model, loading: Loading, weights: Weights) -> Resident:
    states = States(weights.total_bytes, host_loading=host_copy_bytes(model, weights, loading))
    return Resident(model, loading, weights, states)
