"""Weights, gradients and optimizer states on one rank, whatever the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import DTYPE_BYTES, FLOAT32, Loading
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import trl


class Point(Enum):
    """Where a pass is, in the order in which it gets there."""

    FORWARD = "forward"
    HEAD = "head"
    LAST_LAYER = "last layer"
    FIRST_LAYER = "first layer"
    EMBEDDING = "embedding"


BACKWARD_POINTS = (Point.LAST_LAYER, Point.FIRST_LAYER, Point.EMBEDDING)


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
    gathered: Mapping[Point, float] = field(default_factory=dict)  # weights that were collected from all ranks
    gathers_only_layers_to_come: bool = False  # in the forward pass: none is kept for the backward pass
    gathered_to_score: float = 0  # the most of them in passes without gradients
    gathered_to_generate: float = 0
    step_buffers: float = 0  # beside the gradients
    at_engine_start: float = 0  # of the weights
    loading: float = 0  # the peak while they are placed and sharded
    has_master_weights: bool = False
    host: float = 0  # offloaded
    host_loading: float = 0

    def gathered_beside(self, point: Point, stored_bytes: float, all_weights_bytes: float) -> float:
        """Layers that are gathered ahead have stored no activations yet, so only their excess over those counts."""
        gathered = self.gathered.get(point, 0)
        if point is not Point.FORWARD or not self.gathers_only_layers_to_come:
            return gathered
        ahead = max(0, gathered - self.gathered[Point.HEAD])
        return gathered - ahead * min(1, stored_bytes / all_weights_bytes)


def replicated_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    """One process, or DistributedDataParallel."""
    used_bytes = weights.trainable_bytes - weights.unused_bytes
    used_share = used_bytes / weights.trainable_bytes if used_bytes else 0
    return States(
        weights=weights.total_bytes,
        optimizer=optimizer.state_bytes(weights.trainable_elements * used_share, used_bytes),
        gradients=used_bytes,
        accumulated_gradients=used_bytes,
        gradients_come_one_by_one=True,
        # DDP's buckets are a second copy, since Trainer leaves gradient_as_bucket_view off.
        buckets=weights.trainable_bytes if job.ranks > 1 else 0,
        step_buffers=optimizer.step_bytes(used_bytes, weights.largest_trainable_elements),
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
