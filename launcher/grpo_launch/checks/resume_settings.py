"""A run that resumes says from where, and applies or refuses each setting that differs from the checkpoint's."""

import json
import os
from collections.abc import Iterator
from typing import Any

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.experiment import COMPLETIONS_PER_GENERATION, COMPLETIONS_PER_STEP, DIGEST_MARK, experiment_of
from grpo_launch.config.job import Job
from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint
from grpo_launch.findings import Rule, Severity, Skipped
from grpo_launch.upstream.safe_corrections import TORCH_ADAMW

RESUMING = Rule(
    "resuming",
    Severity.NOTE,
    cause="The run goes on from a checkpoint, and not from the model that the recipe names.",
    fix="To start afresh instead, choose another output_dir.",
)
RESUME_CHANGES_SETTINGS = Rule(
    "resume-changes-settings",
    Severity.WARNING,
    cause="Settings differ from those that saved the checkpoint. The new values hold from its step on.",
    fix="Put the old values back, unless the change is meant.",
)
RESUME_SETTING_CONFLICTS = Rule(
    "resume-setting-conflicts",
    Severity.ERROR,
    cause="The checkpoint fixes the model, the adapter, the optimizer and the position in the data. A new value for "
    "one of them would be ignored, fail to load, or skip the wrong rows.",
    fix="Put the old value back, or start afresh in another output_dir.",
)

_MODEL_KEYS = ("model_name_or_path", "model_revision", "use_peft", "load_in_4bit", "load_in_8bit")
_ADAPTER_KEYS = ("lora_", "use_dora", "use_rslora")  # by their start
_OPTIMIZER_KEYS = (
    *("optim", "optim_args", "optim_target_modules"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_DATA_ORDER_KEYS = (
    *("dataset_name", "dataset_config", "dataset_train_split", "datasets", "shuffle_dataset", "seed", "data_seed"),
    *("num_generations", "num_iterations", COMPLETIONS_PER_STEP, COMPLETIONS_PER_GENERATION),
)
_SCHEDULE_KEYS = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs")
_SCHEDULES_WITH_STATE = ("reduce_lr_on_plateau", "greedy")  # the others are a function of the step
_PATH_KEYS = ("model_name_or_path", "dataset_name")
_WRITTEN_AS = {
    COMPLETIONS_PER_STEP: ("per_device_train_batch_size", "gradient_accumulation_steps"),
    COMPLETIONS_PER_GENERATION: ("generation_batch_size", "steps_per_generation"),
}


@check
def settings_match_the_checkpoints(context: CheckContext) -> Iterator[Outcome]:
    job, checkpoint = context.job, context.facts.checkpoint
    if checkpoint is None or checkpoint.defect:
        return
    yield RESUMING.found(f"the run resumes from {checkpoint.path}, at step {checkpoint.step:,}", keys=[RESUME_KEY])
    origin = checkpoint.origin
    before = origin and (origin.trainer if job.script.has_built_its_trainer else origin.recipe)
    if not before:
        yield Skipped("the checkpoint's settings", f"{checkpoint.path} holds no record of them")
        return
    applied = {}
    for key, old, new in _differences(before, experiment_of(job)):
        change = f"{key} was {_shown(old)} and is now {_shown(new)}"
        change = f"{key} has changed" if DIGEST_MARK in change else change
        if reason := _why_it_is_fixed(key, before, job, checkpoint):
            yield RESUME_SETTING_CONFLICTS.found(
                f"since {checkpoint.path} was saved, {change}",
                keys=_WRITTEN_AS.get(key, [key]),
                notes=[reason],
                severity=Severity.WARNING if job.script.resumes_by_itself else None,  # that is the script's to decide
            )
        else:
            applied[key] = change
    if applied:
        message = f"from step {checkpoint.step:,} on, the run has a new {', '.join(applied)}"
        yield RESUME_CHANGES_SETTINGS.found(message, keys=applied, notes=applied.values())


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Of the keys that both releases have."""
    has_adapter = before.get("use_peft") and now.get("use_peft")
    for key, new in now.items():
        old = before.get(key, new)
        if old == new or (key.startswith(_ADAPTER_KEYS) and not has_adapter):
            continue
        if key in _PATH_KEYS and _is_one_path(str(old), str(new)):
            continue
        if key == "optim" and TORCH_ADAMW.issuperset((old, new)):
            continue  # one rule, with one state
        if key == COMPLETIONS_PER_GENERATION and (old, new) == (
            before[COMPLETIONS_PER_STEP],
            now[COMPLETIONS_PER_STEP],
        ):
            continue  # it only follows the step's
        yield key, old, new


def _is_one_path(one: str, other: str) -> bool:
    """`data`, `./data/` and `/home/me/data` are taken as one, and so is a link to it."""
    short, long = sorted(map(os.path.normpath, (one, other)), key=len)
    return os.path.realpath(short) == os.path.realpath(long) or (long.startswith("/") and long.endswith(f"/{short}"))


def _why_it_is_fixed(key: str, before: dict[str, Any], job: Job, checkpoint: Checkpoint) -> str | None:
    if key == "model_name_or_path" and _is_one_path(str(job.value(key)), str(checkpoint.path)):
        return None
    if key in _MODEL_KEYS or key.startswith(_ADAPTER_KEYS):
        return "the checkpoint's weights belong to the old model and adapter"
    if key in _DATA_ORDER_KEYS and not job.value("ignore_data_skip"):
        return "the rows to skip are counted from the step; with `ignore_data_skip: true` the data starts over instead"
    if not checkpoint.strategies:
        return None
    if key in _OPTIMIZER_KEYS:
        return "the optimizer and its settings are restored from the checkpoint"
    schedules = (before.get("lr_scheduler_type"), job.value("lr_scheduler_type"))
    has_state = any(name in _SCHEDULES_WITH_STATE for name in schedules) or "layerwise" in str(job.value("optim"))
    if key in _SCHEDULE_KEYS and (has_state or "scheduler" in (job.sharding.deepspeed or {})):
        return "this scheduler restores its rate from the checkpoint"
    return None


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
