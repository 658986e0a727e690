"""Weights, gradients and optimizer states on one rank, whatever the batch."""

from dataclasses import dataclass

from grpo_launch.memory.training.loading import Loading
from grpo_launch.memory.training.optimizers import Optimizer
from grpo_launch.memory.training.weights import Weights
from grpo_launch.recipe.job import Job


@dataclass(frozen=True)
class States:
    """Bytes on the device, except where the name says host."""

    weights: float
    optimizer: float = 0  # with master weights
    gradients: float = 0  # from the first backward pass to the optimizer's step
    gradients_are_permanent: bool = False
    gradients_come_one_by_one: bool = False  # otherwise in one buffer, as soon as there is any
    buckets: float = 0  # permanent
    backward_buffers: float = 0
    gathered: float = 0  # other ranks' shards during a pass
    step_buffers: float = 0  # beside the gradients
    at_engine_start: float = 0  # of the weights
    loading: float = 0  # the peak while they are placed and sharded
    has_master_weights: bool = False
    host: float = 0  # offloaded
    host_loading: float = 0


def replicated_states(job: Job, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    """One process, or DistributedDataParallel."""
    used_bytes = weights.trainable_bytes - weights.unused_bytes
    used_share = used_bytes / weights.trainable_bytes if used_bytes else 0
    return States(
        weights=weights.total_bytes,
        optimizer=optimizer.state_bytes(weights.trainable_elements * used_share, used_bytes),
        gradients=used_bytes,
        gradients_come_one_by_one=True,
        # DDP's buckets are a second copy, since Trainer leaves gradient_as_bucket_view off.
        buckets=weights.trainable_bytes if job.ranks > 1 else 0,
        step_buffers=optimizer.step_bytes(used_bytes, weights.largest_trainable_elements),
        at_engine_start=weights.total_bytes,
        loading=weights.total_bytes,
        has_master_weights=weights.trainable_bytes >= 4 * weights.trainable_elements,
        host_loading=0 if loading.bnb_bits else weights.total_bytes,
    )
