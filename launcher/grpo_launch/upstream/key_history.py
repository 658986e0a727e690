"""What became of keys that the tables show coming and going, and which keys a release parses but does not use."""

from collections.abc import Mapping

from grpo_launch.upstream.releases import VersionRange

# The names of one setting, oldest first. A recipe may use any of them for whichever the release has.
SPELLINGS = (
    ("torch_dtype", "dtype"),
    ("vllm_max_model_len", "vllm_max_model_length"),
    ("vllm_guided_decoding_regex", "vllm_structured_outputs_regex"),
    ("vllm_importance_sampling_cap", "vllm_importance_sampling_clip_max"),
    ("wandb_log_unique_prompts", "log_unique_prompts"),
    ("use_transformers_paged", "use_transformers_continuous_batching"),
    ("gradient_checkpointing", "activation_checkpointing"),
    ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"),
    ("evaluation_strategy", "eval_strategy"),
    ("no_cuda", "use_cpu"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size"),
    ("per_gpu_eval_batch_size", "per_device_eval_batch_size"),
    ("push_to_hub_model_id", "hub_model_id"),
    ("torchdynamo", "torch_compile_backend"),
    ("include_tokens_per_second", "include_num_input_tokens_seen"),
)
# A key that was folded into one that existed beside it, and so carries over in this direction only.
FOLDED_INTO = {"use_liger_loss": "use_liger_kernel", "warmup_ratio": "warmup_steps"}

_NO_ENGINE_ARGUMENT = "this release of TRL gives vLLM no such argument"
# Keys whose loss does not change what is learned, each with what happens without it.
DROPPABLE: Mapping[str, str] = {
    "fp16_backend": "torch's own mixed precision is used",
    "fp16_opt_level": "torch's own mixed precision is used",
    "gradient_checkpointing_use_reentrant": "GRPO never read it; gradient_checkpointing_kwargs has use_reentrant",
    "group_by_length": "GRPO has its own sampler",
    "half_precision_backend": "torch's own mixed precision is used",
    "include_inputs_for_metrics": "GRPO computes no such metrics",
    "jit_mode_eval": "evaluation is not traced",
    "log_completions_hub_repo": "completions are not uploaded",
    "logging_dir": "TensorBoard's folder is set by the variable TENSORBOARD_LOGGING_DIR",
    "max_prompt_length": "prompts are no longer cut, so filter the dataset if some are too long",
    "num_completions_to_print": "it only shortens the log",
    "overwrite_output_dir": "Trainer never read it",
    "ray_scope": "GRPO searches no hyperparameters",
    "save_safetensors": "models are always saved as safetensors",
    "vllm_device": "vLLM now runs on every training GPU, or as a server",
    "vllm_dtype": "vLLM takes the checkpoint's precision",
    "vllm_enable_prefix_caching": "vLLM decides",
    "vllm_enable_sleep_mode": "vLLM stays awake",
    "vllm_enforce_eager": _NO_ENGINE_ARGUMENT,
    "vllm_max_model_len": _NO_ENGINE_ARGUMENT,
    "vllm_max_model_length": _NO_ENGINE_ARGUMENT,
    "vllm_tensor_parallel_size": _NO_ENGINE_ARGUMENT,
}
# Common in published recipes, although no release has read them: the values at which they ask for nothing.
NEVER_READ: Mapping[str, tuple[object, ...]] = {
    "bias": ("none",),
    "dataset_configs": (["default"], ["train"]),
    "lora_bias": ("none",),
}

# TRL's own script, which passes ModelConfig's keys on as these arguments of from_pretrained.
LOADING_ARGUMENTS = {
    "attn_implementation": "attn_implementation",
    "dtype": "dtype",
    "model_revision": "revision",
    "torch_dtype": "dtype",
    "trust_remote_code": "trust_remote_code",
}
_BEFORE_FORWARDING = VersionRange("trl", before="0.26")
SCRIPT_IGNORES: Mapping[str, VersionRange] = {
    "attn_implementation": _BEFORE_FORWARDING,
    "dataset_streaming": VersionRange("trl", before="0.22"),
    "dtype": _BEFORE_FORWARDING,
    "load_in_4bit": _BEFORE_FORWARDING,
    "load_in_8bit": _BEFORE_FORWARDING,
    "model_revision": _BEFORE_FORWARDING,
    "torch_dtype": _BEFORE_FORWARDING,
    "trust_remote_code": VersionRange("trl", since="0.22", before="1.5"),
}
SCRIPT_BUILDS_THE_MODEL = VersionRange("trl", before="0.22")  # and the trainer then rejects model_init_kwargs
SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS = VersionRange("trl", since="0.22", before="0.26")
SCRIPT_OVERWRITES_MODEL_INIT_KWARGS = VersionRange("trl", since="0.26", before="1.14.1")
LOADING_ARGUMENT_IS_TORCH_DTYPE = VersionRange("trl", before="0.23")

# Whatever the script.
TRAINER_IGNORES: Mapping[str, VersionRange] = {
    "lora_target_parameters": VersionRange("trl", before="0.26"),
    "max_prompt_length": VersionRange("trl", since="0.26"),
    "vllm_device": VersionRange("trl", since="0.16"),
}
# Read only for an engine inside the trainer, each with the server's own name for it.
SERVER_ARGUMENTS = {
    "vllm_dtype": "dtype",
    "vllm_enable_prefix_caching": "enable_prefix_caching",
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "vllm_max_model_len": "max_model_len",
    "vllm_max_model_length": "max_model_len",
    "vllm_tensor_parallel_size": "tensor_parallel_size",
}


def other_spellings(name: str) -> list[str]:
    same = [other for names in SPELLINGS if name in names for other in names if other != name]
    return same + ([FOLDED_INTO[name]] if name in FOLDED_INTO else [])
