"""A DeepSpeed JSON, from a file, from the recipe or from an accelerate file's own keys."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grpo_launch.config.bad_setting import bad_setting
from grpo_launch.config.dotted import leaves, value_at, with_value
from grpo_launch.config.files import locate_config
from grpo_launch.config.flags import guess_value
from grpo_launch.config.json_file import parse_json
from grpo_launch.config.launch import Offload
from grpo_launch.config.sharding import AUTO, ZERO_STAGES, Sharding, Strategy, is_offloaded
from grpo_launch.config.text import Document, Source, read_source
from grpo_launch.findings import Place
from grpo_launch.upstream.key import show

# accelerate's own keys for DeepSpeed: where each goes in the JSON, and its default (its DeepSpeedPlugin).
INLINE_KEYS: Mapping[str, tuple[str, Any]] = {
    "gradient_accumulation_steps": ("gradient_accumulation_steps", AUTO),
    "gradient_clipping": ("gradient_clipping", AUTO),
    "zero_stage": ("zero_optimization.stage", 2),
    "offload_optimizer_device": ("zero_optimization.offload_optimizer.device", "none"),
    "offload_param_device": ("zero_optimization.offload_param.device", "none"),
    "offload_optimizer_nvme_path": ("zero_optimization.offload_optimizer.nvme_path", None),
    "offload_param_nvme_path": ("zero_optimization.offload_param.nvme_path", None),
    "zero3_save_16bit_model": ("zero_optimization.stage3_gather_16bit_weights_on_model_save", False),
}
_DEVICES = ("none", "cpu", "nvme", None)


def read_deepspeed(value: Any, named_at: Place | None) -> Document:
    """transformers takes a path, JSON text or a mapping."""
    if isinstance(value, Mapping):
        return Document(with_numbers(value), {key: named_at for key, _ in leaves(value) if named_at})
    if not isinstance(value, str):
        help = "Give the path of a JSON file."
        raise bad_setting(f"{value!r} is no DeepSpeed configuration", help=help, key="deepspeed", place=named_at)
    if value.lstrip().startswith("{"):
        return read_deepspeed(parse_json(Source(str(named_at), value)).values, named_at)
    return parse_json(read_source(locate_config(value), "DeepSpeed file", named_at))


def with_numbers(config: Mapping[str, Any]) -> dict[str, Any]:
    """For settings written in YAML, which reads DeepSpeed's customary `5e8` as text."""

    def meant(value: Any) -> Any:
        if isinstance(value, Mapping):
            return with_numbers(value)
        return number if isinstance(value, str) and isinstance(number := guess_value(value), float) else value

    return {name: meant(value) for name, value in config.items()}


def with_inline_keys(document: Document | None, inline: Mapping[str, Any], places: Mapping[str, Place]) -> Document:
    """What accelerate makes of its own keys: a whole JSON, or the values for the "auto" of the user's."""
    config = document.values if document else {"train_batch_size": AUTO, "train_micro_batch_size_per_gpu": AUTO}
    config_places = dict(document.places) if document else {}
    for name, (dotted_key, default) in INLINE_KEYS.items():
        value = inline.get(name)
        if isinstance(value, str) and not name.endswith("path"):  # they travel as text, so quotes change nothing
            value = guess_value(value.lower())
        value = default if value is None else value
        if value is not None and (document is None or value_at(config, dotted_key) == AUTO):
            config = with_value(config, dotted_key, value)
            if name in places:
                config_places[dotted_key] = places[name]
    return replace(document or Document(), values=config, places=config_places)


def deepspeed_sharding(document: Document, named_at: Place | None) -> Sharding:
    config = document.values
    if not isinstance(config.get("zero_optimization"), Mapping):
        message = "the DeepSpeed configuration has no zero_optimization section, which accelerate demands"
        help = 'Add one, as in "zero_optimization": {"stage": 2}.'
        place = document.places.get("zero_optimization", named_at)
        raise bad_setting(message, help=help, key="zero_optimization", place=place)
    stage = _one_of(document, "zero_optimization.stage", (0, 1, 2, 3)) or 0
    for part in ("optimizer", "param"):
        _one_of(document, f"zero_optimization.offload_{part}.device", _DEVICES)
    strategy = ZERO_STAGES[int(stage)]
    return Sharding(strategy, _offload(config, strategy), deepspeed=config)


def batch_values(micro_batch: int, accumulation_steps: int, ranks: int) -> dict[str, int]:
    """What transformers derives from the recipe for the JSON."""
    return {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation_steps,
        "train_batch_size": micro_batch * accumulation_steps * ranks,
    }


def following(config: Mapping[str, Any], values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The JSON with "auto" wherever it repeats one of these values, so that it follows when they are corrected."""
    return {**config, **{key: AUTO for key, value in values.items() if key in config and config[key] == value}}


def _offload(config: Mapping[str, Any], strategy: Strategy) -> Offload:
    # Weights offloaded without the optimizer have no name here. They are budgeted as on the GPU, which errs safely.
    if not strategy.is_deepspeed or not is_offloaded(config, "optimizer"):
        return "none"
    return "all" if strategy is Strategy.ZERO3 and is_offloaded(config, "param") else "optimizer"


def _one_of(document: Document, dotted_key: str, choices: tuple[Any, ...]) -> Any:
    value = value_at(document.values, dotted_key)
    if value not in choices and (value is not None or dotted_key in document.places):
        help = f"Write one of {', '.join(map(json.dumps, choices))}."
        message = f"DeepSpeed's {dotted_key} cannot be {show(value)}"
        raise bad_setting(message, help=help, key=dotted_key, place=document.places.get(dotted_key))
    return value
