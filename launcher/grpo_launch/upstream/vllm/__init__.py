"""How each release of vLLM sizes its memory, and what it needs. The comments name the files in its source."""

from dataclasses import dataclass

from grpo_launch.units import GIB, MIB
from grpo_launch.upstream.releases import Stack, VersionRange
from grpo_launch.upstream.tables import entries_at

# worker/worker.py, v1/worker/gpu_worker.py
PROFILES_THE_FIRST_GPU = VersionRange("vllm", before="0.7.3")  # whichever it was given: uniproc_executor.py
ONLY_V0_BY_DEFAULT = VersionRange("vllm", before="0.8")
SHARE_COVERS_THE_WHOLE_GPU = VersionRange("vllm", before="0.9.1")  # V1 only
CHECKS_FREE_MEMORY = VersionRange("vllm", since="0.9.1")
TAKES_A_CACHE_SIZE = VersionRange("vllm", since="0.10.2")
SHARE_COVERS_GRAPHS = VersionRange("vllm", since="0.20")
LOADS_WITHOUT_SPLITTING_BLOCKS = VersionRange("vllm", since="0.21")
UNSPLIT_BLOCK_BYTES = 20 * 2**20
# Steps in the logs of real start-ups; see estimate/memory/constants.py.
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


# The V1 engine starts a process of its own, which inherits torchrun's TORCHELASTIC_USE_AGENT_STORE and so waits for a
# store that nobody serves. TRL's colocated engine runs in the rank, and is immune.
ENGINE_STARTS_A_PROCESS = VersionRange("vllm", since="0.8")
# config/parallel.py: "Offline data parallel mode is not supported/useful for dense models".
REPLICAS_NEED_EXPERTS = VersionRange("vllm", since="0.14")


def builder_of(architecture: str, stack: Stack) -> str | None:
    """Whose model code vLLM's registry names for an architecture: "vllm", "transformers", or None if it has none."""
    return entries_at("vllm-architectures", stack.versions["vllm"]).get(architecture)


# device_allocator/cumem.py: the allocator variables whose expandable segments break sleep mode. Later releases
# suspend the option around their pool.
SLEEP_BREAKS_ON_EXPANDABLE_SEGMENTS = {
    "PYTORCH_CUDA_ALLOC_CONF": VersionRange("vllm", before="0.20.2"),
    "PYTORCH_ALLOC_CONF": VersionRange("vllm", since="0.11.1", before="0.31"),  # once its torch reads it
}
# The warm-up batch is max_num_batched_tokens long, even when max_num_seqs requests cannot add up to that.
WARM_UP_IGNORES_THE_BATCH = VersionRange("vllm", before="0.35")
WARM_UP_IS_KNOWN_TO_CRASH = VersionRange("vllm", since="0.23")  # TRL 1.20 says so of the releases that it supports
# multimodal/processing, in the form that the workaround for expanded image placeholders is written for.
EXPANSION_RETURNS_NO_TEXT = VersionRange("vllm", since="0.11.1")
# engine/arg_utils.py: the V0 engine, chosen by VLLM_USE_V1=0 or an old GPU, chunks prefill only for long contexts.
HAS_V0_ENGINE = VersionRange("vllm", before="0.11")
V0_CHUNKS_PREFILL_ABOVE_TOKENS = 32768
V1_NEEDS_COMPUTE_CAPABILITY = (8, 0)
# v1/engine/llm_engine.py raises on VLLM_USE_V1=0. Later releases no longer read the variable.
REJECTS_ASKING_FOR_V0 = VersionRange("vllm", since="0.11", before="0.11.1")
# v1/engine/processor.py holds a prompt to the tokenizer's ids, though the model can sample any row of its embedding.
REJECTS_SPARE_ROWS = VersionRange("vllm", before="0.10.2")

# config/model.py, platforms/, layers/quantization/ and device_communicators/shm_broadcast.py.
AUTO_DTYPE_KEEPS_UNSUPPORTED_BF16 = VersionRange("vllm", before="0.9")  # later releases fall back to float16
REFUSES_FLOAT16_THAT_OVERFLOWS = VersionRange("vllm", since="0.9.1")  # and without bf16, "auto" is float32 for those
FP8_NEEDS_AMPERE = VersionRange("vllm", before="0.11")  # Turing is enough by 0.17
DEVICE_IDS_MUST_BE_INTEGERS = VersionRange("vllm", before="0.24")  # UUIDs work by 0.32
TARGET_DEVICE_PICKS_THE_BACKEND = VersionRange("vllm", since="0.32")  # earlier, the variable only steers a build
SERVER_CHECKS_SHARED_MEMORY = VersionRange("vllm", since="0.32")
SERVER_QUEUE_BYTES = 10 * 16 * MIB  # the first of the queues between a server and its tensor-parallel workers
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # config/lora.py: what max_lora_rank may be
