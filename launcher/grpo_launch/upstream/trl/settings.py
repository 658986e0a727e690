"""What each release of TRL accepts: keys that came and went, keys that it ignores, and settings that it rejects."""

from collections.abc import Callable, Mapping
from typing import Any

from packaging.version import Version

from grpo_launch.upstream.constraints import Constraint, Lookup, corrects_sampling, mapping_of
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import RLOO
from grpo_launch.upstream.transformers import settings as transformers_settings

CHECKPOINTING_KEYS = ("gradient_checkpointing", "activation_checkpointing")
# The names of one setting, oldest first. A recipe may use any of them for whichever the release has.
SPELLINGS = (
    ("torch_dtype", "dtype"),
    ("vllm_max_model_len", "vllm_max_model_length"),
    ("vllm_guided_decoding_regex", "vllm_structured_outputs_regex"),
    ("vllm_importance_sampling_cap", "vllm_importance_sampling_clip_max"),
    ("wandb_log_unique_prompts", "log_unique_prompts"),
    ("use_transformers_paged", "use_transformers_continuous_batching"),
    CHECKPOINTING_KEYS,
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
    "gradient_checkpointing_use_reentrant": "TRL never read it; gradient_checkpointing_kwargs has use_reentrant",
    "group_by_length": "the trainer has its own sampler",
    "half_precision_backend": "torch's own mixed precision is used",
    "include_inputs_for_metrics": "TRL computes no such metrics",
    "jit_mode_eval": "evaluation is not traced",
    "log_completions_hub_repo": "completions are not uploaded",
    "logging_dir": "TensorBoard's folder is set by the variable TENSORBOARD_LOGGING_DIR",
    "max_prompt_length": "prompts are no longer cut, so filter the dataset if some are too long",
    "num_completions_to_print": "it only shortens the log",
    "overwrite_output_dir": "Trainer never read it",
    "ray_scope": "TRL searches no hyperparameters",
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
_BEFORE_FORWARDING = VersionRange("trl", before="0.26").but(RLOO, before="1.5")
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

# Whatever the script.
TRAINER_IGNORES: Mapping[str, VersionRange] = {
    "lora_target_parameters": VersionRange("trl", before="0.26"),
    "max_prompt_length": VersionRange("trl", since="0.26").but(RLOO, since="0.27"),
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


_CANDIDATES = 512  # TRL's own example of a top_k that leaves sampling all but unchanged


def _clip_bounds(value: Lookup) -> tuple[Any, Any]:
    cap = value("vllm_importance_sampling_cap")
    upper = value("vllm_importance_sampling_clip_max") if cap is None else cap
    return value("vllm_importance_sampling_clip_min"), upper


def _limit_is_summed(key: str) -> Constraint:
    return Constraint(
        (key, "vllm_mode"),
        lambda v: v(key) is None and v("use_vllm") and v("vllm_mode") == "colocate",
        f"{key} has no value, but the colocated engine's length is the sum of the two limits",
        "Give it one, or use trl 0.20 or later.",
        VersionRange("trl", since="0.18", before="0.20"),
    )


def _needs_top_k(key: str, is_on: Callable[[Lookup], object], since: str) -> Constraint:
    return Constraint(
        (key, "top_k"),
        lambda v: corrects_sampling(v) and v("top_k") == 0 and is_on(v),
        f"with vLLM's importance sampling correction, {key} needs a top_k",
        f"Set top_k: {_CANDIDATES}, or vllm_importance_sampling_correction: false.",
        VersionRange("trl", since=since),
        {"top_k": _CANDIDATES},
    )


def _without_liger(key: str, is_on: Callable[[Lookup], object], since: str, before: str) -> list[Constraint]:
    """The fused loss is chosen by use_liger_loss until 0.25, and by use_liger_kernel too from then on."""

    def rule(switch: str, versions: VersionRange) -> Constraint:
        message = f"Liger's fused loss does not support this {key}"
        advice = f"Turn {switch} off, or use trl {before} or later."
        return Constraint((switch, key), lambda v: v(switch) and is_on(v), message, advice, versions, {switch: False})

    return [
        rule("use_liger_loss", VersionRange("trl", since, before)),
        rule("use_liger_kernel", VersionRange("trl", max(since, "0.25", key=Version), before)),
    ]


def _changes_what_generate_returns(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("return_dict_in_generate")) or arguments.get("num_return_sequences") not in (None, 1)


CONSTRAINTS = (
    *transformers_settings.CONSTRAINTS,  # a trainer's config derives from TrainingArguments
    Constraint(
        ("num_generations",),
        lambda v: v("num_generations") is None,
        "num_generations has no value",
        "Set it to 2 or more.",
    ),
    Constraint(
        ("pad_to_multiple_of",),
        lambda v: isinstance(v("pad_to_multiple_of"), str) and v("pad_to_multiple_of") not in ("auto", "none", "null"),
        "pad_to_multiple_of is neither a number nor auto",
        "Write one of those, or null.",
    ),
    Constraint(
        ("include_tokens_per_second",),
        lambda v: v("include_tokens_per_second"),
        "include_tokens_per_second counts the batch's input_ids, but the batch is a list of rows",
        "Remove it.",
        suggests={"include_tokens_per_second": False},
    ),
    Constraint(
        ("generation_kwargs", "use_vllm"),
        lambda v: not v("use_vllm") and _changes_what_generate_returns(mapping_of(v, "generation_kwargs")),
        "with num_return_sequences or return_dict_in_generate, generate returns something that TRL cannot read",
        "Remove it from generation_kwargs; num_generations sets the completions of a prompt.",
    ),
    Constraint(
        ("auto_find_batch_size",),
        lambda v: v("auto_find_batch_size"),
        "TRL rejects auto_find_batch_size, since halving the batch would break up its groups",
        "Remove it: grpo-launch fits the micro-batch before the run.",
        VersionRange("trl", since="1.9"),
        {"auto_find_batch_size": False},
    ),
    Constraint(
        ("log_completions_hub_repo", "log_completions"),
        lambda v: v("log_completions_hub_repo") is not None and not v("log_completions"),
        "log_completions_hub_repo is set, but no completions are logged",
        "Set log_completions: true, or remove it.",
    ),
    Constraint(
        ("parallelism_config",),
        lambda v: v("parallelism_config") is not None,
        "parallelism_config is a Python object, which a recipe cannot express",
        "Remove it, and choose the sharding with launch.strategy.",
    ),
    Constraint(
        ("sync_ref_model", "beta"),
        lambda v: v("sync_ref_model") and v("beta") == 0,
        "sync_ref_model is on, but with beta 0 there is no reference model",
        "Set beta, or turn it off.",
        VersionRange("trl", since="0.16"),
        {"sync_ref_model": False},
    ),
    Constraint(
        ("sync_ref_model", "use_peft"),
        lambda v: v("sync_ref_model") and v("use_peft"),
        "sync_ref_model is on, but with PEFT there is no separate reference model",
        "Turn one of them off.",
        VersionRange("trl", since="0.19"),
        {"sync_ref_model": False},
    ),
    Constraint(
        ("vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"),
        lambda v: None not in _clip_bounds(v) and _clip_bounds(v)[0] >= _clip_bounds(v)[1],
        "vllm_importance_sampling_clip_min is not below the upper bound",
        "Lower it, or raise vllm_importance_sampling_clip_max.",
    ),
    Constraint(
        ("vllm_importance_sampling_mode", "vllm_importance_sampling_clip_max"),
        lambda v: (
            v("vllm_importance_sampling_correction")
            and str(v("vllm_importance_sampling_mode")).endswith("truncate")
            and _clip_bounds(v) == (None, None)
        ),
        "this vllm_importance_sampling_mode truncates, but has no bound",
        "Set vllm_importance_sampling_clip_max.",
        VersionRange("trl", since="1.6"),
    ),
    Constraint(
        ("loss_type", "vllm_importance_sampling_mode"),
        lambda v: (
            v("loss_type") == "vespo"
            and corrects_sampling(v)
            and v("vllm_importance_sampling_mode").startswith("sequence")
        ),
        "the vespo loss needs importance sampling by token",
        "Set vllm_importance_sampling_mode to token_mask or token_truncate.",
        suggests={"vllm_importance_sampling_mode": "token_mask"},
    ),
    *map(_limit_is_summed, ("max_prompt_length", "max_completion_length")),
    Constraint(
        ("use_transformers_continuous_batching",),
        lambda v: v("use_transformers_continuous_batching"),
        "continuous batching needs transformers 5.8 or later",
        "Upgrade transformers, or turn it off.",
        VersionRange("transformers", before="5.8"),
    ),
    Constraint(
        ("accelerator_config", "dataset_streaming"),
        lambda v: mapping_of(v, "accelerator_config").get("dispatch_batches") and v("dataset_streaming"),
        "a streamed dataset needs dispatch_batches off",
        "Remove it from accelerator_config.",
        VersionRange("trl", since="1.9"),
    ),
    _needs_top_k("top_p", lambda v: v("top_p") < 1, "1.17"),
    _needs_top_k("min_p", lambda v: (v("min_p") or 0) > 0, "1.17"),
    _needs_top_k("vllm_structured_outputs_regex", lambda v: v("vllm_structured_outputs_regex") is not None, "1.18"),
    _needs_top_k("generation_kwargs", lambda v: "structured_outputs" in mapping_of(v, "generation_kwargs"), "1.18"),
    Constraint(
        ("repetition_penalty", "vllm_importance_sampling_correction"),
        lambda v: corrects_sampling(v) and v("repetition_penalty") != 1,
        "vLLM applies repetition_penalty to the log-probabilities that the importance sampling correction compares",
        "Remove it, or set vllm_importance_sampling_correction: false.",
        VersionRange("trl", since="1.18"),
        {"vllm_importance_sampling_correction": False},
    ),
    *_without_liger("use_peft", lambda v: v("use_peft"), "0.17", "0.18"),
    *_without_liger("loss_type", lambda v: v("loss_type") != "bnpo", "0.17", "0.18"),
    *_without_liger("delta", lambda v: v("delta") is not None, "0.18", "1.4"),
    *_without_liger("importance_sampling_level", lambda v: v("importance_sampling_level") != "token", "0.20", "1.0"),
    *_without_liger("top_entropy_quantile", lambda v: v("top_entropy_quantile") < 1, "0.20", "1.14"),
    *_without_liger("off_policy_mask_threshold", lambda v: v("off_policy_mask_threshold") is not None, "0.27", "1.14"),
    *_without_liger("entropy_coef", lambda v: v("entropy_coef") or v("use_adaptive_entropy"), "1.8", "1.14"),
    Constraint(
        ("liger_kernel_config", "use_liger_kernel"),
        lambda v: v("use_liger_kernel") and mapping_of(v, "liger_kernel_config").get("fused_linear_cross_entropy"),
        "Liger's fused_linear_cross_entropy would replace the trainer's fused head",
        "Remove it from liger_kernel_config.",
        VersionRange("trl", since="1.15"),
    ),
)
