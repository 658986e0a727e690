"""What generation_kwargs may hold when vLLM generates. Source: SamplingParams in vLLM's sampling_params.py."""

from grpo_launch.upstream.releases import Stack, VersionRange

_ALWAYS = (
    *("allowed_token_ids", "bad_words", "detokenize", "extra_args", "frequency_penalty", "ignore_eos"),
    *("include_stop_str_in_output", "logit_bias", "logprobs", "max_tokens", "min_p", "min_tokens", "n", "output_kind"),
    *("output_text_buffer_length", "presence_penalty", "prompt_logprobs", "repetition_penalty", "seed"),
    *("skip_special_tokens", "spaces_between_special_tokens", "stop", "stop_token_ids", "temperature", "top_k"),
    "top_p",
)
# Where a release between two that were read may have made the change, the range takes it in.
_BY_RELEASE = {
    VersionRange("vllm"): _ALWAYS,
    VersionRange("vllm", before="0.12"): ("best_of", "guided_decoding"),
    VersionRange("vllm", before="0.17.1"): ("logits_processors", "truncate_prompt_tokens"),
    VersionRange("vllm", since="0.11"): ("structured_outputs", "skip_reading_prefix_cache", "flat_logprobs"),
    VersionRange("vllm", since="0.14"): ("skip_clone", "repetition_detection"),
    VersionRange("vllm", since="0.18"): ("thinking_token_budget", "logprob_token_ids"),
    VersionRange("vllm", since="0.22"): ("routed_experts_prompt_start", "stream_interval"),
    VersionRange("vllm", since="0.29"): ("trace_decode_token_ids", "watermarking"),
    VersionRange("vllm", since="0.31"): ("prompt_logprob_start", "prompt_logprob_token_ids"),
}
# vLLM's nearest argument to one of transformers' GenerationConfig.
VLLMS_NAME_FOR = {
    "bad_words_ids": "bad_words",
    "eos_token_id": "stop_token_ids",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "logit_bias",
}


def sampling_arguments(stack: Stack) -> frozenset[str]:
    return frozenset(name for versions, names in _BY_RELEASE.items() if stack.has(versions) for name in names)
