"""The figures that no source code gives. All come from logs that others published; none was measured for this project.

"llm-d" is the vLLM start-up logs of github.com/llm-d-incubation/llm-d-planner (accuracy/results), on H100s.
"""

from grpo_launch.units import GIB, MIB

# One process's context, kernels and library handles. vLLM 0.31 on an A100 showed 74,143 MiB in nvidia-smi with 71.7 GiB
# of weights, pool, graphs and non-torch memory accounted for.
CUDA_CONTEXT_BYTES = int(0.6 * GIB)

# A trainer rank's communicators. Assumed to cost what vLLM's did before it added symmetric-memory buffers (below).
TRAINER_NCCL_BYTES = int(1.3 * GIB)

# What torch's caching allocator reserves beyond the live tensors, as a fraction of them.
ALLOCATOR_SLACK_FRACTION = 0.1

# What vLLM logs as non-torch memory on one GPU: 0.09 GiB on 0.7.2, and in llm-d 0.13 up to 0.17 and 0.24-0.27 from 0.18.
ENGINE_NON_TORCH_BYTES = int(0.13 * GIB)
ENGINE_LARGER_NON_TORCH_BYTES = int(0.25 * GIB)

# What tensor parallelism adds to that: 1.45 GiB on 0.7.2 (A100), 1.25 on 0.10.2 (H200), and in llm-d 1.81-1.92 on 0.19.
# These cards have NVLink; without it less is likely.
ENGINE_COMMUNICATOR_BYTES = int(1.35 * GIB)
ENGINE_LARGER_COMMUNICATOR_BYTES = int(1.85 * GIB)

# One layer's part of one CUDA graph. Logged captures of dense models mostly give 170-330 KiB; the second model runner's
# own estimates give about 150.
GRAPH_LAYER_BYTES = MIB // 4
SECOND_RUNNER_GRAPH_LAYER_BYTES = 150 * 1024

# torch.sort over all logits: the sorted values and indices, and the radix sort's scratch, which vLLM's source does not
# show. llm-d's Qwen3-14B peaks at 5.64 GiB on 0.16, which sorts, and at 2.23 on 0.17, which does not.
SORT_BYTES_PER_LOGIT = 32

# torch's default workspace for cuBLAS on Hopper; older cards take less.
CUBLAS_WORKSPACE_BYTES = 32 * MIB
