"""The sizes in DeepSpeed's config that memory depends on. Source: runtime/zero/config.py."""

from dataclasses import dataclass
from math import isfinite

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import (
    FLOAT32,
    HALF,
    Loading,
    is_mixed_precision,
)
from grpo_launch.estimate.memory.training.prefetching import Limits
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.facts.model import Model


@dataclass(frozen=True)
class ZeroConfig:
    """Sizes in elements."""

    reduce_bucket: float
    persistence_threshold: float
    limits: Limits
    sub_group: float
    second_shard_ranks: float  # ZeRO++ shards the weights once more, over so many
    overlap_comm: bool
    trained_bytes: int  # these are of one element
    gradient_bytes: int
    master_bytes: int
    moment_bytes: int


def zero_config_of(job: Job, model: Model, weights: Weights, loading: Loading) -> ZeroConfig:
    zero = job.sharding.deepspeed_section("zero_optimization")
    bf16 = job.sharding.deepspeed_section("bf16")
    accumulates_in = job.sharding.deepspeed_section("data_types").get("grad_accum_dtype")
    hidden = model.hidden_size

    def size(name: str, default: float, auto: float | None = None) -> float:
        """`auto` is what transformers fills in, which it has not yet done when TRL prepares its frozen models."""
        value = zero.get(f"stage3_{name}", zero.get(name, default))
        try:
            return float(value) if isfinite(float(value)) and float(value) >= 0 else default
        except (TypeError, ValueError):
            return auto if auto and weights.trainable_elements else default

    trained_bytes = weights.adapter_bytes if weights.lora else loading.stored_bytes
    overlap_comm = zero.get("overlap_comm")
    return ZeroConfig(
        reduce_bucket=size("reduce_bucket_size", 5e8, hidden**2),
        persistence_threshold=size("param_persistence_threshold", 1e5, 10 * hidden),
        limits=Limits(
            prefetch_bucket=size("prefetch_bucket_size", 5e7, 0.9 * hidden**2),
            max_live=size("max_live_parameters", 1e9),
            max_reuse_distance=size("max_reuse_distance", 1e9),
        ),
        sub_group=size("sub_group_size", 1e9),
        second_shard_ranks=size("zero_hpz_partition_size", 1),
        overlap_comm=job.sharding.strategy is Strategy.ZERO3 if overlap_comm is None else bool(overlap_comm),
        trained_bytes=trained_bytes,
        gradient_bytes=FLOAT32 if accumulates_in == "fp32" or not is_mixed_precision(job) else trained_bytes,
        master_bytes=HALF if bf16.get("bf16_master_weights_and_grads") else FLOAT32,
        moment_bytes=HALF if bf16.get("bf16_optimizer_states") else FLOAT32,
    )
