"""Weights, gradients and optimizer states on one rank, whatever the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import DTYPE_BYTES, FLOAT32, Loading
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.points import Gathered, Point
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import trl

_NOTHING = Gathered()


@dataclass(frozen=True)
class States:
    """Bytes on the device, except where the name says host."""

    weights: float
    optimizer: float = 0  # with master weights
    gradients: float = 0  # that the optimizer's step finds
    accumulated_gradients: float = 0  # that the backward passes build up: more, where they are reduced only at the end
    gradients_are_permanent: bool = False
    gradients_come_one_by_one: bool = False  # otherwise in one buffer, as soon as there is any
    buckets: float = 0  # permanent
    reducing: Mapping[Point, float] = field(default_factory=dict)  # buffers through which gradients are reduced
    gathered_to_train: Gathered = _NOTHING
    gathered_to_score: Gathered = _NOTHING
    gathered_to_generate: Gathered = _NOTHING
    left_by_scoring: float = 0  # gathered for a backward pass, and so there while the other models run
    step_buffers: float = 0  # beside the gradients
    at_engine_start: float = 0  # of the weights
    loading: float = 0  # the peak while they are placed and sharded
    has_master_weights: bool = False
    host: float = 0  # offloaded
    host_loading: float = 0


def replicated_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    """One process, or DistributedDataParallel."""
    used_bytes = weights.trainable_bytes - weights.unused_bytes
    largest = max(weights.all, key=lambda weight: weight.trainable_elements)
    in_float32 = weights.gradient_bytes(largest) >= FLOAT32 * largest.trainable_elements
    return States(
        weights=weights.total_bytes,
        optimizer=optimizer.state_bytes(weights.trainable_elements * weights.used_share, used_bytes),
        gradients=used_bytes,
        accumulated_gradients=used_bytes,
        gradients_come_one_by_one=True,
        # DDP's buckets are a second copy, since Trainer leaves gradient_as_bucket_view off.
        buckets=weights.trainable_bytes if job.ranks > 1 else 0,
        step_buffers=optimizer.step_bytes(used_bytes, largest.trainable_elements, in_float32=in_float32),
        at_engine_start=weights.total_bytes,
        loading=weights.total_bytes,
        has_master_weights=weights.trainable_bytes >= FLOAT32 * weights.trainable_elements,
        host_loading=0 if loads_onto_the_gpu(job) else host_copy_bytes(model, weights, loading),
    )


def loads_onto_the_gpu(job: Job) -> bool:
    """A single process passes `device_map="auto"`."""
    is_alone = job.ranks == 1 and not job.sharding.deepspeed
    return is_alone and job.stack.has(trl.LONE_PROCESS_LOADS_ONTO_THE_GPU)


def host_copy_bytes(model: Model, weights: Weights, loading: Loading) -> float:
    """Weights that keep the checkpoint's dtype stay mapped from its files, which the kernel can drop at will."""
    is_converted = loading.dtype != model.checkpoint_dtype and not loading.bnb_bits
    return weights.elements * DTYPE_BYTES[loading.dtype] if is_converted else 0
