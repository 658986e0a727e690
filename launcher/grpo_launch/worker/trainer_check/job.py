"""The recipe that a live config amounts to."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from grpo_launch.config.deepspeed import batch_values, deepspeed_sharding, following, read_deepspeed
from grpo_launch.config.flags import guess_value
from grpo_launch.config.fsdp import fsdp_of_recipe, fsdp_sharding
from grpo_launch.config.job import Job
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Rollouts, Script
from grpo_launch.config.sharding import Sharding
from grpo_launch.findings import Dependency
from grpo_launch.secrets import is_secret_key
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.keys import keys_for
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.trl.settings import CHECKPOINTING_KEYS
from grpo_launch.worker.trainer_check.arguments import TrainerArguments

# Read from the objects that they were turned into, or of no concern to a plan.
_NOT_TAKEN = ("deepspeed", "fsdp", "fsdp_config", "accelerator_config", "model_init_kwargs", "generation_batch_size")
_DEFAULTS_THAT_VARY = (*CHECKPOINTING_KEYS, "optim")  # left unset, these would be planned as another value
_MOSTLY = 0.5  # with less frozen, as a vision tower is, a budget for all the weights is still near enough


def live_job(
    given: TrainerArguments,
    stack: Stack,
    launch: Mapping[str, Any],
    launcher_config: LauncherConfig,
    overrides: Mapping[Dependency, str],
    rollouts: Rollouts,
) -> Job:
    """A value that equals its default counts as unset. `launch` and `launcher_config` say how the ranks began."""
    keys = keys_for(stack.training_with(given.trainer))
    recipe = {}
    for name in config_keys(given.args):
        with suppress(ValueError):  # the config has turned it into an object of its own
            value = _plain(getattr(given.args, name))
            is_taken = name in keys and name not in _NOT_TAKEN and not is_secret_key(name, value)
            if (
                is_taken
                and (value != keys[name].default or name in _DEFAULTS_THAT_VARY)
                and _is_as_a_recipe_has_it(keys[name], value)
            ):
                recipe[name] = value
    if recipe.get("steps_per_generation") == given.args.gradient_accumulation_steps:
        del recipe["steps_per_generation"]
    if "activation_checkpointing" in recipe:
        recipe.pop("gradient_checkpointing", None)

    recipe |= {"model_name_or_path": given.model_name, "model_init_kwargs": _loading(given), **_lora(given)}
    if rollouts.is_custom:
        overrides = {
            **overrides,
            Dependency.DATA: "a rollout_func chooses its prompts and how long its completions are",
        }
    if (frozen_share := given.frozen_share) > _MOSTLY:
        overrides = {
            **overrides,
            Dependency.LORA: f"{frozen_share:.0%} of the weights are frozen, but budgeted as trained",
        }
    script = Script(
        "the script",
        is_module=False,
        trainer=given.trainer,
        takes_config=False,
        takes_flags=False,
        overrides=overrides,
        rollouts=rollouts,
        has_built_its_trainer=True,
        builds_its_model=not isinstance(given.model, str),
        checkpoints_its_model=given.model_checkpoints,
        own_optimizer=given.own_optimizer,
        has_own_loss=given.has_own_loss,
    )
    launcher_config = dataclasses.replace(launcher_config, launcher_is_fixed=True)
    return Job({**recipe, "launch": dict(launch)}, stack, script, launcher_config)


def _is_as_a_recipe_has_it(key: Key, value: Any) -> bool:
    """A choice that is not listed counts too, or it would be planned as the default."""
    is_a_choice = isinstance(value, str) and key.choices
    return bool(is_a_choice or key.parse(value) == value)


def config_keys(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config) if field.init]


def live_sharding(config: Any, stack: Stack) -> Sharding | None:
    """What the config or the environment of this process has chosen. None: plain data parallel."""
    if plugin := getattr(config, "deepspeed_plugin", None):
        # transformers has filled the batch in from the config, and it is filled in again after a correction.
        left_open = following(plugin.deepspeed_config, deepspeed_batch(config))
        return deepspeed_sharding(read_deepspeed(left_open, None), None)
    if config.deepspeed:  # under --inspect, which keeps DeepSpeed from starting
        return deepspeed_sharding(read_deepspeed(_plain(config.deepspeed), None), None)
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        names = (name for name in os.environ if name.startswith("FSDP_"))
        return fsdp_sharding({name.lower(): guess_value(os.environ[name]) for name in names})
    return fsdp_of_recipe(_plain(config.fsdp), config.fsdp_config, stack, None) if config.fsdp else None


def deepspeed_batch(config: Any) -> dict[str, int]:
    return batch_values(config.per_device_train_batch_size, config.gradient_accumulation_steps, config.world_size)


def _loading(given: TrainerArguments) -> dict[str, Any]:
    """`from_pretrained`'s arguments that bear on memory, as they were or will be given."""
    model, written = given.model, given.loading_arguments
    if isinstance(model, str):
        names = ("dtype", "torch_dtype", "attn_implementation", "revision")
        loading = {name: _as_text(written[name]) for name in names if name in written}
        quantization = given.quantization_config or written.get("quantization_config")
    else:
        loading = {
            "dtype": _as_text(model.dtype),
            "attn_implementation": getattr(model.config, "_attn_implementation", None),
        }
        quantization = getattr(model.config, "quantization_config", None)
    stated = quantization if isinstance(quantization, dict) else written
    bits = {name: True for name in ("load_in_4bit", "load_in_8bit") if getattr(quantization, name, stated.get(name))}
    return {**loading, **bits}


def _as_text(value: Any) -> str | None:
    """A torch dtype becomes the name that a recipe has for it."""
    return value if value is None or isinstance(value, str) else str(value).removeprefix("torch.")


def _lora(given: TrainerArguments) -> dict[str, Any]:
    adapters = getattr(given.model, "peft_config", None) or {}
    config = given.peft_config or next(iter(adapters.values()), None)
    bits = {name: True for name in _loading(given) if name.startswith("load_in_")}
    if config is None:
        return bits
    names = {
        "lora_r": "r",
        "lora_target_modules": "target_modules",
        "lora_target_parameters": "target_parameters",
        "lora_modules_to_save": "modules_to_save",
        "lora_dropout": "lora_dropout",
        "use_dora": "use_dora",
    }
    values = {key: _plain(getattr(config, name, None)) for key, name in names.items()}
    return {"use_peft": True, **bits, **{key: value for key, value in values.items() if value is not None}}


def _plain(value: Any) -> Any:
    """Raises ValueError for what a recipe could not hold."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(type(value).__name__)
