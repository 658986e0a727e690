"""Model states under ZeRO-1 and ZeRO-2. Source: DeepSpeed's runtime/zero/stage_1_and_2.py."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import (
    FLOAT32,
    Loading,
)
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.points import POINTS_WITH_GRADIENTS, Point
from grpo_launch.estimate.memory.training.states import States, host_copy_bytes
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.estimate.memory.training.zero_config import zero_config_of
from grpo_launch.facts.model import Model
from grpo_launch.units import round_up
from grpo_launch.upstream import deepspeed

_FLOAT64 = 8


def zero_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    """Stage 0 is taken as stage 1 with nothing to share, which is what DeepSpeed's 16-bit optimizers come to."""
    config = zero_config_of(job, model, weights, loading)
    elements, largest, size = weights.trainable_elements, weights.largest_trainable_elements, config.trained_bytes
    share = ceil(elements / (1 if job.sharding.strategy is Strategy.DDP else job.ranks))
    master = share * config.master_bytes
    optimizer_bytes = master + optimizer.state_bytes(share, share * config.moment_bytes)
    bucket = config.reduce_bucket * size * (2 if config.overlap_comm else 1)
    accumulates = job.batch.accumulation_steps > 1
    is_stage_2 = job.sharding.strategy is Strategy.ZERO2
    touched = min(elements, _touched_elements(weights.trained_ends, share))
    common = States(
        weights=weights.total_bytes,
        accumulated_gradients=0 if is_stage_2 else elements * weights.used_share * config.gradient_bytes,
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
            reducing=dict.fromkeys(POINTS_WITH_GRADIENTS, bucket + largest * FLOAT32),
            host=optimizer_bytes + master + crossing,
        )

    sums_in_place = config.gradient_bytes > size and job.stack.has(deepspeed.ZERO_SUMS_FLOAT32_GRADIENTS_IN_PLACE)
    gradients = (share if sums_in_place else touched) * config.gradient_bytes
    if is_stage_2:  # each micro-batch reduces into a fresh partition, which is then added to the running sum
        common = replace(common, accumulated_gradients=gradients)
        fresh_bytes = size * (accumulates or sums_in_place)
        reducing = dict.fromkeys(POINTS_WITH_GRADIENTS, bucket + touched * fresh_bytes)
        # A rank makes it when its own tensors' turn comes, which at first is only the last rank's.
        of_the_last_rank = _touched_elements(weights.trained_ends[-1:], share)
        reducing[Point.LAYERS_BACKWARD] = bucket + max(0, 2 * of_the_last_rank - touched) * fresh_bytes
        reducing[Point.EMBEDDING_BACKWARD] += largest * FLOAT32 * sums_in_place
    else:
        reducing = dict.fromkeys(Point if accumulates else POINTS_WITH_GRADIENTS, bucket)
    # A full bucket is copied to be reduced. One that takes most of the model fills only in the first layers.
    copy = min(config.reduce_bucket, elements) * size
    reducing[Point.FIRST_LAYER_BACKWARD] += copy
    reducing[Point.LAYERS_BACKWARD] += copy * (2 * config.reduce_bucket < elements)
    # Stage 1 takes its partition out of the whole gradients, once they are all there.
    partitioning = 0 if is_stage_2 else common.accumulated_gradients + bucket
    norm = min(share, largest) * _FLOAT64  # taken one tensor at a time
    # The partition is flattened and then converted. Its 16-bit buffer stays, for the parameter group that comes next.
    flattened = 0 if sums_in_place else master
    converting = flattened + (share * config.gradient_bytes if config.gradient_bytes != config.master_bytes else 0)
    stepping = flattened + optimizer.step_bytes(master, share)
    return replace(
        common,
        optimizer=optimizer_bytes,
        gradients=gradients,
        reducing=reducing,
        step_buffers=max(partitioning, norm, converting, stepping),
        loading=weights.total_bytes + 2 * master,
    )


def _touched_elements(tensors: Sequence[tuple[int, int]], share: int) -> int:
    """A rank keeps the whole gradient of every tensor that reaches into its share."""
    with_starts = (end - start // share * share for start, end in tensors)
    with_ends = (round_up(end, share) - start for start, end in tensors)
    return max(share, *with_starts, *with_ends) if share else 0
