"""How each release of vLLM sizes its memory. The comments name the files in its source."""

from dataclasses import dataclass

from grpo_launch.units import GIB
from grpo_launch.upstream.releases import Stack, VersionRange

# worker/worker.py, v1/worker/gpu_worker.py
PROFILES_THE_FIRST_GPU = VersionRange(
    "vllm", before="0.7.3"
)  # executor/uniproc_executor.py, whichever device it was given
ONLY_V0_BY_DEFAULT = VersionRange("vllm", before="0.8")
SHARE_COVERS_THE_WHOLE_GPU = VersionRange("vllm", before="0.9.1")  # V1 only
CHECKS_FREE_MEMORY = VersionRange("vllm", since="0.9.1")
TAKES_A_CACHE_SIZE = VersionRange("vllm", since="0.10.2")
SHARE_COVERS_GRAPHS = VersionRange("vllm", since="0.20")
LOADS_WITHOUT_SPLITTING_BLOCKS = VersionRange("vllm", since="0.21")
UNSPLIT_BLOCK_BYTES = 20 * 2**20
# Steps in the logs of real start-ups; see memory/constants.py.
LARGER_NON_TORCH = VersionRange("vllm", since="0.18")
LARGER_COMMUNICATORS = VersionRange("vllm", since="0.11")

# v1/worker/extensible_kv_cache.py: the pool is sized after warm-up, from what is really free.
EXTENSIBLE_CACHE = VersionRange("vllm", since="0.34")
EXTENSIBLE_MARGIN_BYTES = GIB
EXTENSIBLE_MARGIN_FRACTION = 0.75  # of the activation peak, where that is more

# config/compilation.py: benchmarking combined kernels gives each of their inputs a random twin.
COMPILE_COPIES_THE_EMBEDDING = VersionRange("vllm", since="0.11.1")
GRAPH_SIZES_FOLLOW_SEQUENCES = VersionRange("vllm", since="0.10")
CAPTURES_WHOLE_DECODE_GRAPHS = VersionRange("vllm", since="0.11")
SPARSER_LARGE_GRAPHS = VersionRange("vllm", since="0.11.1")
LARGEST_GRAPH_TOKENS = 512

# v1/sample/ops/topk_topp_sampler.py, v1/worker/workspace.py, v1/worker/gpu/model_runner.py
SAMPLES_WITHOUT_SORTING = VersionRange("vllm", since="0.17")
EXPERT_WORKSPACE_STAYS = VersionRange("vllm", since="0.13")
SECOND_RUNNER_PROFILES_SAMPLING = VersionRange("vllm", since="0.33")
# config/vllm.py: the models that get the second model runner.
_SECOND_RUNNER_FOR_DENSE = VersionRange("vllm", since="0.25")
_SECOND_RUNNER_FOR_ALL = VersionRange("vllm", since="0.29")

# mla_attention.py: the largest input, which the profiling run uses.
LATENT_CHUNK_TOKENS = 64 * 1024

# v1/core/kv_cache_utils.py and kv_cache_planning.py, config/cache.py, platforms/cuda.py
GROUPS_MIXED_LAYERS = VersionRange("vllm", since="0.9.1")
GROUPS_CHUNKED_LAYERS = VersionRange("vllm", since="0.14")
CACHES_LATENTS = VersionRange("vllm", since="0.7.1")
TWO_BATCHES_IN_FLIGHT = VersionRange("vllm", since="0.26")
CACHES_LINEAR_PREFIXES = VersionRange("vllm", since="0.28")
LARGER_BLOCKS = VersionRange("vllm", since="0.34")

# config/model.py, engine/arg_utils.py
YARN_EXTENDS_THE_CONTEXT = VersionRange("vllm", before="0.30")
DEFAULT_CONTEXT_TOKENS = 2048  # for a config that names none
# It chunks a long prefill only on the device "cuda", and TRL gives an engine in rank 0 one such as "cuda:1".
NUMBERED_DEVICE_IS_NOT_CHUNKED = VersionRange("vllm", before="0.8")
V0_BATCHED_TOKENS = 2048
V0_SWAP_BYTES = 4 * GIB
BATCHED_TOKENS_FIT_THE_BATCH = VersionRange("vllm", since="0.11.1")
_A100_COUNTS_AS_SMALL = VersionRange("vllm", since="0.9.1")
_LARGEST_GPUS_BATCH_MORE = VersionRange("vllm", since="0.28")

# How TRL drives it.
TRL_SERVES_THROUGH_THE_LLM_CLASS = VersionRange("trl", before="1.11")
TRL_ASKS_FOR_PROCESSED_LOGPROBS = VersionRange("trl", since="0.24")
TRL_SLEEP_KEEPS_WEIGHTS_IN_RAM = VersionRange("trl", before="0.25")
TRL_COLOCATES_WITHOUT_EXTENSIBLE_CACHE = VersionRange("trl", since="1.20")


@dataclass(frozen=True)
class BatchDefaults:
    sequences: int
    tokens: int


def uses_second_runner(stack: Stack, family_since: str | None, *, is_dense: bool) -> bool:
    general = _SECOND_RUNNER_FOR_DENSE if is_dense else _SECOND_RUNNER_FOR_ALL
    return stack.has(general) or (family_since is not None and stack.has(VersionRange("vllm", since=family_since)))


def batch_defaults(stack: Stack, gpu_name: str, gpu_bytes: int, *, is_api_server: bool) -> BatchDefaults:
    """The V1 engine's max_num_seqs and max_num_batched_tokens."""
    if gpu_bytes >= 160 * GIB and stack.has(_LARGEST_GPUS_BATCH_MORE):
        return BatchDefaults(1024, 16384)
    if gpu_bytes >= 70 * GIB and not ("a100" in gpu_name.lower() and stack.has(_A100_COUNTS_AS_SMALL)):
        return BatchDefaults(1024, 8192 if is_api_server else 16384)
    return BatchDefaults(256, 2048 if is_api_server else 8192)
