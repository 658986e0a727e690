"""The figures that no source code gives. They come from logs that others published; none was measured here.

"llm-d" is the vLLM start-ups on H100s in github.com/llm-d-incubation/llm-d-planner, accuracy/results.
"fms" is the SFT runs on A100s in github.com/foundation-model-stack/fms-acceleration, scripts/benchmarks.
"""

from grpo_launch.units import GIB, MIB

# One process's context and loaded kernels. An idle vLLM 0.31 on an A100 showed 0.7 GiB more in nvidia-smi than its
# log accounts for, torch's cached blocks included.
CUDA_CONTEXT_BYTES = int(0.6 * GIB)

# A trainer rank's communicators. Assumed to cost what those of vLLM before 0.11 did (below).
TRAINER_NCCL_BYTES = int(1.3 * GIB)

# What torch's allocator reserves beyond the live tensors, as a fraction of them. In fms, nvidia-smi less the figures
# above exceeds the tensor peak by 5, 11, 14 and 15% on one GPU (this is their median), and by 11, 12, 16, 16, 23 and
# 49% under FSDP. The last two had memory to spare: the allocator gives cached blocks back before it fails.
ALLOCATOR_SLACK_FRACTION = 0.12
# Only tensors that come and go leave blocks behind, which bounds the slack beside large frozen weights. In the same
# ten runs, the median slack is this fraction of what the peak holds beyond the tensors that outlast a step.
ALLOCATOR_SLACK_FRACTION_OF_TRANSIENTS = 0.3

# What vLLM logs as non-torch memory on one GPU: 0.09 GiB on 0.7.2, 0.13 up to 0.17, and 0.24-0.27 from 0.18.
ENGINE_NON_TORCH_BYTES = int(0.13 * GIB)
ENGINE_LARGER_NON_TORCH_BYTES = int(0.25 * GIB)

# What tensor parallelism adds to that: 1.45 GiB on 0.7.2 (A100), 1.25 on 0.10.2 (H200), 1.81-1.92 on 0.19 (llm-d).
ENGINE_COMMUNICATOR_BYTES = int(1.35 * GIB)
ENGINE_LARGER_COMMUNICATOR_BYTES = int(1.85 * GIB)
# Assumed, for want of a log: NCCL's buffers grow with its channels, and it opens far fewer over PCIe.
ENGINE_PCIE_COMMUNICATOR_BYTES = int(0.5 * GIB)

# One layer's part of one CUDA graph. Logged captures of dense models mostly give 170-330 KiB; the second model runner's
# own estimates give about 150.
GRAPH_LAYER_BYTES = MIB // 4
SECOND_RUNNER_GRAPH_LAYER_BYTES = 150 * 1024

# torch.sort over all logits: the sorted values and indices, and the radix sort's scratch, which vLLM's source does not
# show. llm-d's Qwen3-14B peaks at 5.64 GiB on 0.16, which sorts, and at 2.23 on 0.17, which does not.
SORT_BYTES_PER_LOGIT = 32

# torch's default workspace for cuBLAS on Hopper; older GPUs take less.
CUBLAS_WORKSPACE_BYTES = 32 * MIB
LARGE_CUBLAS_WORKSPACE_SINCE = (9, 0)
OLDER_CUBLAS_WORKSPACE_BYTES = (4096 * 2 + 16 * 8) * 1024  # CUBLAS_WORKSPACE_CONFIG=:4096:2:16:8
