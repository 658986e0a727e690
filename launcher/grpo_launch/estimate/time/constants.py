"""The figures that neither a data sheet nor source code gives. None was measured here.

"foundry" is the training benchmarks in github.com/mosaicml/llm-foundry, scripts/train/benchmarking.
"qwen" is Qwen2.5's speed benchmark, of one sequence on an A100, in github.com/QwenLM/Qwen2.5, docs/source/benchmark.
"""

# The part of its peak FLOP/s that a GPU reaches. In foundry, models of 7B and more, which do little but multiply
# matrices, mostly reach 60 to 77% on an A100 and 40 to 59% on an H100. The rest of their work is counted apart here.
MATMUL_EFFICIENCY = 0.75
FAST_GPU_MATMUL_EFFICIENCY = 0.55
FAST_GPU_FLOPS = 500e12

# The part of its peak that memory or a link reaches. In qwen, vLLM takes 6.4 ms more a token for 7B than for 1.5B,
# with as many layers and 11 GB more to read: 84%.
BANDWIDTH_EFFICIENCY = 0.8

# The host's time to launch one layer's kernels in transformers. In qwen, 0.5B, 1.5B and 3B all take 0.88 to 0.90 ms.
LAYER_LAUNCH_SECONDS = 0.9e-3
# What each adapter adds. Published runs on A100s with 7 adapters in each of 28 layers take 0.08 s a token.
ADAPTER_LAUNCH_SECONDS = 0.28e-3
# Assumed to be like an adapter: dequantizing a projection, one expert of a loop, or ZeRO-3's hooks on a projection.
WRAPPER_LAUNCH_SECONDS = ADAPTER_LAUNCH_SECONDS

# What an iteration of vLLM takes for each layer, beyond reading it. In qwen, 0.11 to 0.13 ms on the V0 engine.
V0_LAYER_SECONDS = 0.12e-3
# Assumed: V1 overlaps the host's part with the GPU's.
V1_LAYER_SECONDS = 0.05e-3
# Assumed: scheduling, sampling and detokenizing one token, which caps an engine at 15,000 or 50,000 tokens a second.
V0_TOKEN_SECONDS = 1 / 15_000
V1_TOKEN_SECONDS = 1 / 50_000
# Falling asleep and waking. vLLM's blog on sleep mode (2025-10-26) reports 0.1 to 2.6 s for small models.
SLEEP_SECONDS = 1.0
# Assumed: one call of vLLM's load_weights, or one request to its server.
TENSOR_SYNC_SECONDS = 2e-3

# Assumed, as a plan knows neither the network nor the host's memory. Each is for one machine.
NETWORK_BYTES_PER_SECOND = 100e9
HOST_BYTES_PER_SECOND = 50e9
# Assumed: one small all-reduce.
NVLINK_LATENCY_SECONDS = 10e-6
PCIE_LATENCY_SECONDS = 40e-6

# Completion lengths are taken to be log-normal, with this deviation of the logarithm, and cut off at the limit.
# Assumed. Uncut, the longest of 8 is then 2.3 times the mean; two published runs log 1.9 and 2.6.
LENGTH_SIGMA = 0.7
# The mean length as a part of the limit, where nobody states it. Eight published runs have 0.27 to 0.93, median 0.51.
MEAN_LENGTH_FRACTION = 0.5
SHORT_LENGTH_FRACTION = 0.25

# A step is expected within this factor of its estimate, either way. A judgement: hosts alone differ twofold.
ERROR_FACTOR = 1.8
