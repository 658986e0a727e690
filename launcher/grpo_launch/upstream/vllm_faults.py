"""Settings on which releases of vLLM crash."""

from grpo_launch.upstream.releases import VersionRange

# device_allocator/cumem.py: the allocator variables whose expandable segments break sleep mode. Later releases
# suspend the option around their pool.
SLEEP_BREAKS_ON_EXPANDABLE_SEGMENTS = {
    "PYTORCH_CUDA_ALLOC_CONF": VersionRange("vllm", before="0.20.2"),
    "PYTORCH_ALLOC_CONF": VersionRange(
        "vllm", since="0.11.1", before="0.31"
    ),  # from the first that pins a torch reading it
}
# The warm-up batch is max_num_batched_tokens long, even when max_num_seqs requests cannot add up to that.
WARM_UP_IGNORES_THE_BATCH = VersionRange("vllm", before="0.35")
WARM_UP_IS_KNOWN_TO_CRASH = VersionRange("vllm", since="0.23")  # TRL 1.20 says so of the releases that it supports
# engine/arg_utils.py: the V0 engine, chosen by VLLM_USE_V1=0 or an old GPU, chunks prefill only for long contexts.
HAS_V0_ENGINE = VersionRange("vllm", before="0.11")
# v1/engine/llm_engine.py raises on VLLM_USE_V1=0. Later releases no longer read the variable.
REJECTS_ASKING_FOR_V0 = VersionRange("vllm", since="0.11", before="0.11.1")
V0_CHUNKS_PREFILL_ABOVE_TOKENS = 32768
V1_NEEDS_COMPUTE_CAPABILITY = (8, 0)
# v1/engine/processor.py holds a prompt to the tokenizer's ids, though the model can sample any row of its embedding.
REJECTS_SPARE_ROWS = VersionRange("vllm", before="0.10.2")
