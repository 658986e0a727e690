"""How each release starts a run and its server. Sources: TRL's cli and scripts/vllm_serve.py, training_args.py."""

from grpo_launch.upstream.releases import VersionRange

# Before this, `trl grpo` starts accelerate with its defaults and hands it no flag.
CLI_TAKES_LAUNCHER_FLAGS = VersionRange("trl", since="0.29")
CLI_PREFERS_TORCHRUN = VersionRange("trl", since="1.18")
FSDP_KEY_MEANS_FSDP2 = VersionRange("transformers", since="5.10")
# DeepSpeed's "auto" precision is filled in from the launcher's variable, before the config has set that variable.
DEEPSPEED_PRECISION_IS_THE_LAUNCHERS = VersionRange("transformers", since="4.57", before="5.0")

# Before, `trl vllm-serve` was a server of TRL's own, without vLLM's OpenAI endpoints.
SERVER_IS_VLLMS_OWN = VersionRange("trl", since="1.11")
SERVER_NEEDS_SCALE_OUT = (VersionRange("trl", since="1.14"), VersionRange("vllm", since="0.30"))
SERVER_CAPS_LOGPROBS = VersionRange("trl", since="1.18")
SERVER_DEFAULT_SHARE = 0.9  # TRL's in every release; vLLM's own default varies

# What TRL's own server can be given, besides the model and the address.
TRL_SERVER_ARGUMENTS = {
    "revision": VersionRange("trl"),
    "tensor_parallel_size": VersionRange("trl"),
    "gpu_memory_utilization": VersionRange("trl"),
    "dtype": VersionRange("trl"),
    "max_model_len": VersionRange("trl"),
    "enable_prefix_caching": VersionRange("trl"),
    "data_parallel_size": VersionRange("trl", since="0.17"),
    "enforce_eager": VersionRange("trl", since="0.17"),
    "log_level": VersionRange("trl", since="0.17"),
    "kv_cache_dtype": VersionRange("trl", since="0.18"),
    "trust_remote_code": VersionRange("trl", since="0.19"),
    "vllm_model_impl": VersionRange("trl", since="0.21"),
    "distributed_executor_backend": VersionRange("trl", since="1.1"),
    "speculative_config": VersionRange("trl", since="1.3"),
}
# vLLM's name for an argument that TRL's own server spells differently.
VLLM_SPELLINGS = {"vllm_model_impl": "model_impl", "log_level": "uvicorn_log_level"}

# `_get_all_zero_checkpoint_names` wants every rank's shard to exist, though a rank reads only its own.
ZERO_RESUME_NEEDS_EVERY_SHARD = VersionRange("deepspeed", since="0.19.9")
