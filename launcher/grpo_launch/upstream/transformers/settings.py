"""The settings that transformers rejects. Sources: training_args.py, optimization.py, and torch's DataLoader."""

from grpo_launch.upstream.constraints import Constraint, Lookup, mapping_of
from grpo_launch.upstream.releases import VersionRange

_ACCELERATOR_KEYS = {
    "dispatch_batches", "even_batches", "gradient_accumulation_kwargs", "non_blocking", "split_batches",
    "use_configured_state", "use_seedable_sampler",
}  # fmt: skip
_TRACKERS = {
    "azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "flyte", "kubeflow", "mlflow", "neptune",
    "swanlab", "tensorboard", "trackio", "wandb",
}  # fmt: skip
_DEBUG_OPTIONS = {"tpu_metrics_debug", "underflow_overflow"}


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
)
