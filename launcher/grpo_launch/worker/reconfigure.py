"""Corrections laid onto a config that is already built, together with everything that was derived from it."""

import os
from typing import Any

from grpo_launch.planner.plan import Plan

_ALIASES = ("gradient_checkpointing", "activation_checkpointing")
_ACCUMULATION_VARIABLE = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def config_values(plan: Plan) -> dict[str, Any]:
    """What to set on the config. Running its `__post_init__` again would reject the values that it derived."""
    values = {correction.key: plan.job.value(correction.key) for correction in plan.corrections}
    for alias in set(_ALIASES) & values.keys():
        values |= dict.fromkeys(_ALIASES, values[alias])
    if plan.job.batch != plan.written.batch:
        values["steps_per_generation"] = plan.job.batch.steps_per_generation
        values["generation_batch_size"] = plan.job.batch.completions_per_generation
    return values


def reconfigure(config: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if hasattr(config, name):
            setattr(config, name, value)
    if values.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        _follow_the_batch(config)


def _follow_the_batch(config: Any) -> None:
    """DeepSpeed and accelerate each took a copy of the batch, and would train by it or reject the difference."""
    steps = config.gradient_accumulation_steps
    derived = {
        "train_micro_batch_size_per_gpu": config.per_device_train_batch_size,
        "gradient_accumulation_steps": steps,
        "train_batch_size": config.per_device_train_batch_size * steps * config.world_size,
    }
    if plugin := getattr(config, "deepspeed_plugin", None):
        deepspeed = plugin.deepspeed_config
        deepspeed.update({name: value for name, value in derived.items() if isinstance(deepspeed.get(name), int)})
    accumulation = getattr(config.accelerator_config, "gradient_accumulation_kwargs", None) or {}
    if "num_steps" in accumulation:
        accumulation["num_steps"] = steps
    if os.environ.get(_ACCUMULATION_VARIABLE, "").isdecimal():
        os.environ[_ACCUMULATION_VARIABLE] = str(steps)
