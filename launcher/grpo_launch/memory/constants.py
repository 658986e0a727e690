"""The figures that were measured on real GPUs by others, because no source code gives them."""

from grpo_launch.units import GIB

CUDA_CONTEXT_BYTES = int(0.55 * GIB)
TRAINER_NCCL_BYTES = int(1.0 * GIB)
ALLOCATOR_SLACK_FRACTION = 0.1
