"""What upstream's constructors reject, by release.

Sources: the trainers and their configs in TRL; TrainingArguments and optimization.py in transformers; torch's
DataLoader.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from grpo_launch.upstream.releases import VersionRange

Lookup = Callable[[str], Any]  # the value that the script will see for a key; None if it has no such key
_ALWAYS = VersionRange("trl")


@dataclass(frozen=True)
class Constraint:
    keys: tuple[str, ...]  # it can only be broken if the first of them is written
    is_broken: Callable[[Lookup], object]
    message: str
    help: str
    versions: VersionRange = _ALWAYS
    suggests: Mapping[str, Any] = field(default_factory=dict)


_ACCELERATOR_KEYS = {
    "dispatch_batches", "even_batches", "gradient_accumulation_kwargs", "non_blocking", "split_batches",
    "use_configured_state", "use_seedable_sampler",
}  # fmt: skip
_TRACKERS = {
    "azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "flyte", "kubeflow", "mlflow", "neptune",
    "swanlab", "tensorboard", "trackio", "wandb",
}  # fmt: skip
_DEBUG_OPTIONS = {"tpu_metrics_debug", "underflow_overflow"}
_CANDIDATES = 512  # TRL's own example of a top_k that leaves sampling all but unchanged


def corrects_sampling(value: Lookup) -> bool:
    return bool(value("use_vllm") and value("vllm_importance_sampling_correction"))


def mapping_of(value: Lookup, name: str) -> Mapping[str, Any]:
    found = value(name)
    return found if isinstance(found, Mapping) else {}


def _both(first: str, second: str) -> Constraint:
    return Constraint(
        (first, second), lambda v: v(first) and v(second), f"{first} and {second} are both on", "Keep one."
    )


def _apex_needs_fp16(key: str) -> Constraint:
    return Constraint(
        (key, "bf16"), lambda v: v(key) == "apex" and not v("fp16"), "apex supports only fp16", f"Remove {key}."
    )


def _whole_steps(name: str) -> Constraint:
    steps, strategy = f"{name}_steps", f"{name}_strategy"
    return Constraint(
        (steps,),
        lambda v: v(strategy) == "steps" and (v(steps) or 0) > 1 and v(steps) % 1,
        f"{steps} is neither a whole number nor a ratio below 1",
        "Write one or the other.",
    )


def _saves_between_evaluations(value: Lookup) -> bool:
    save, evaluate = value("save_steps"), value("eval_steps") or value("logging_steps")
    if not (evaluate and value("save_strategy") == value("eval_strategy") == "steps" and save % evaluate):
        return False
    return not (save < 1 and evaluate < 1) or bool(save * 1_000_000 % (evaluate * 1_000_000))


def _names_no_tracker(value: Lookup) -> bool:
    names = value("report_to")
    names = [names] if isinstance(names, str) else names or []
    return names not in (["all"], ["none"]) and not _TRACKERS.issuperset(names)


def _changes_what_generate_returns(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("return_dict_in_generate")) or arguments.get("num_return_sequences") not in (None, 1)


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


CONSTRAINTS = (
    _both("fp16", "bf16"),
    _both("fp16_full_eval", "bf16_full_eval"),
    _both("load_in_8bit", "load_in_4bit"),
    *map(_whole_steps, ("logging", "eval", "save")),
    Constraint(
        ("logging_steps",),
        lambda v: (
            v("logging_steps") == 0
            and (v("logging_strategy") == "steps" or (v("eval_strategy") == "steps" and not v("eval_steps")))
        ),
        "logging_steps is 0, so a strategy of `steps` has no interval",
        'Set it above 0. To log nothing, write logging_strategy: "no".',
    ),
    Constraint(
        ("load_best_model_at_end", "save_strategy", "eval_strategy"),
        lambda v: v("load_best_model_at_end") and v("save_strategy") not in ("best", v("eval_strategy")),
        "load_best_model_at_end needs the same save_strategy and eval_strategy",
        "Make them the same.",
        suggests={"load_best_model_at_end": False},
    ),
    Constraint(
        ("load_best_model_at_end", "save_steps", "eval_steps"),
        lambda v: v("load_best_model_at_end") and _saves_between_evaluations(v),
        "load_best_model_at_end needs save_steps to be a multiple of eval_steps",
        "Make it one, with both as steps or both as ratios.",
    ),
    Constraint(
        ("lr_scheduler_type", "eval_strategy"),
        lambda v: v("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy") and v("eval_strategy") == "no",
        "this lr_scheduler_type follows an evaluation metric, but nothing is evaluated",
        "Set eval_strategy, or take another scheduler.",
    ),
    Constraint(
        ("lr_scheduler_type", "lr_scheduler_kwargs"),
        lambda v: (
            str(v("lr_scheduler_type")).endswith("with_min_lr")
            and sum(mapping_of(v, "lr_scheduler_kwargs").get(name) is not None for name in ("min_lr", "min_lr_rate"))
            != 1
        ),
        "this lr_scheduler_type needs exactly one of min_lr and min_lr_rate in lr_scheduler_kwargs",
        "Write, for example, lr_scheduler_kwargs: {min_lr_rate: 0.1}.",
    ),
    Constraint(
        ("lr_scheduler_type", "lr_scheduler_kwargs"),
        lambda v: (
            v("lr_scheduler_type") == "warmup_stable_decay"
            and "num_decay_steps" not in mapping_of(v, "lr_scheduler_kwargs")
        ),
        "this lr_scheduler_type needs num_decay_steps in lr_scheduler_kwargs",
        "Write, for example, lr_scheduler_kwargs: {num_decay_steps: 100}.",
    ),
    Constraint(
        ("save_strategy", "metric_for_best_model"),
        lambda v: v("save_strategy") == "best" and not (v("metric_for_best_model") or v("load_best_model_at_end")),
        "save_strategy: best needs a metric_for_best_model",
        "Name one, such as eval_reward, and set eval_strategy.",
    ),
    Constraint(
        ("num_train_epochs", "max_steps"),
        lambda v: v("num_train_epochs") == 0 and v("max_steps") <= 0,
        "with no epochs and no max_steps, no step would be taken",
        "Set one of them above 0.",
    ),
    Constraint(
        ("dataloader_prefetch_factor", "dataloader_num_workers"),
        lambda v: v("dataloader_prefetch_factor") is not None and not v("dataloader_num_workers"),
        "dataloader_prefetch_factor needs worker processes",
        "Set dataloader_num_workers, or remove it.",
        suggests={"dataloader_prefetch_factor": None},
    ),
    Constraint(
        ("dataloader_persistent_workers", "dataloader_num_workers"),
        lambda v: v("dataloader_persistent_workers") and not v("dataloader_num_workers"),
        "dataloader_persistent_workers needs worker processes",
        "Set dataloader_num_workers, or remove it.",
        suggests={"dataloader_persistent_workers": False},
    ),
    Constraint(
        ("accelerator_config",),
        lambda v: mapping_of(v, "accelerator_config").keys() - _ACCELERATOR_KEYS,
        "accelerator_config has a key that transformers does not know",
        f"It takes {', '.join(sorted(_ACCELERATOR_KEYS))}. An accelerate file goes in launch.config_file.",
    ),
    Constraint(
        ("accelerator_config",),
        lambda v: isinstance(v("accelerator_config"), str) and not v("accelerator_config").endswith(".json"),
        "accelerator_config is neither a mapping nor a JSON file",
        "An accelerate file goes in launch.config_file.",
    ),
    *map(_apex_needs_fp16, ("half_precision_backend", "fp16_backend")),
    Constraint(
        ("report_to",),
        _names_no_tracker,
        "report_to names something that transformers has no tracker for",
        f"Write none, or any of {', '.join(sorted(_TRACKERS))}.",
    ),
    Constraint(
        ("report_to",),
        lambda v: v("report_to") is None,
        "report_to has no value, which transformers takes for the name of a tracker",
        "Write report_to: none.",
        VersionRange("transformers", since="5.0"),
        {"report_to": "none"},
    ),
    Constraint(
        ("debug",),
        lambda v: isinstance(v("debug"), str) and set(v("debug").split()) - _DEBUG_OPTIONS,
        "debug is not a switch, but a list of transformers' debugging aids",
        f"It takes {' and '.join(sorted(_DEBUG_OPTIONS))}.",
    ),
    Constraint(
        ("include_tokens_per_second",),
        lambda v: v("include_tokens_per_second"),
        "include_tokens_per_second counts the batch's input_ids, but GRPO's batch is a list of rows",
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
        ("auto_find_batch_size",),
        lambda v: v("auto_find_batch_size"),
        "GRPO rejects auto_find_batch_size, since halving the batch would break up its groups",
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
