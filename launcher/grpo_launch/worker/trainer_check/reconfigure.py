"""Corrections laid onto a config that is already built, together with everything that was derived from it."""

import os
from typing import Any

from grpo_launch.planner.plan import Plan
from grpo_launch.upstream.trl.settings import CHECKPOINTING_KEYS
from grpo_launch.worker.trainer_check.job import deepspeed_batch

_ACCUMULATION_VARIABLE = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def config_values(plan: Plan) -> dict[str, Any]:
    """What to set on the config. Running its `__post_init__` again would reject the values that it derived."""
    values = {correction.key: plan.job.value(correction.key) for correction in plan.corrections}
    for alias in set(CHECKPOINTING_KEYS) & values.keys():
        values |= dict.fromkeys(CHECKPOINTING_KEYS, values[alias])
    if plan.job.batch != plan.written.batch:
        values["steps_per_generation"] = plan.job.batch.steps_per_generation
    return values


def reconfigure(config: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if hasattr(config, name):
            setattr(config, name, value)
    if "steps_per_generation" in values and hasattr(config, "generation_batch_size"):
        micro_batches = values["steps_per_generation"] * config.world_size
        config.generation_batch_size = config.per_device_train_batch_size * micro_batches
    if values.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        _follow_the_batch(config)


def _follow_the_batch(config: Any) -> None:
    """DeepSpeed and accelerate each took a copy of the batch, and would train by it or reject the difference."""
    steps, derived = config.gradient_accumulation_steps, deepspeed_batch(config)
    if plugin := getattr(config, "deepspeed_plugin", None):
        deepspeed = plugin.deepspeed_config
        deepspeed.update({name: value for name, value in derived.items() if isinstance(deepspeed.get(name), int)})
    accumulation = getattr(config.accelerator_config, "gradient_accumulation_kwargs", None) or {}
    if "num_steps" in accumulation:
        accumulation["num_steps"] = steps
    if os.environ.get(_ACCUMULATION_VARIABLE, "").isdecimal():
        os.environ[_ACCUMULATION_VARIABLE] = str(steps)
