"""Workarounds for known upstream faults. A rank applies only those that the plan names."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from grpo_launch.worker.hooks import after_import, harmless
from grpo_launch.worker.wrapping import Function, around_on_import

WORKAROUNDS: dict[str, Callable[[], None]] = {}  # by the name that a finding gives as its workaround's `patch`


def _workaround(name: str, module: str, path: str) -> Callable[[Function], None]:
    """Applying it puts the decorated function around `path` of `module`, as `around_on_import` does."""
    return lambda wrapper: WORKAROUNDS.update({name: partial(around_on_import, module, path, wrapper)})


@_workaround("zero3-engine-init", "vllm.entrypoints.llm", "LLM.__init__")
def _build_the_engine_outside_zero3(construct: Function, *args: Any, **kwargs: Any) -> None:
    """Keep the trainer's ZeRO-3 configuration away from vLLM's copy of the model.

    vLLM builds some architectures through transformers, which shards every model made while that configuration is
    registered. The engine then fails with "Cannot copy out of meta tensor".
    """
    with ExitStack() as stack:
        with harmless("the workaround zero3-engine-init"):
            if integration := sys.modules.get("transformers.integrations.deepspeed"):  # else nothing is registered
                stack.enter_context(patch.object(integration, "_hf_deepspeed_config_weak_ref", None))
        construct(*args, **kwargs)


@_workaround("early-precision", "transformers.training_args", "TrainingArguments.__post_init__")
def _state_the_precision_early(finish: Function, config: Any) -> None:
    """Set accelerate's variable before the config reads it for DeepSpeed, as other releases of transformers do."""
    if config.fp16 or config.bf16:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16" if config.fp16 else "bf16"
    finish(config)


@_workaround("float32-rope", "deepspeed.runtime.engine", "DeepSpeedEngine._configure_distributed_model")
def _keep_rope_in_float32(cast: Function, engine: Any, model: Any) -> None:
    """Put the rotary frequencies back once DeepSpeed has cast the model, buffers and all."""
    kept = [
        (layer, name, buffer.detach())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
        if "inv_freq" in name
    ]
    cast(engine, model)
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.to(getattr(layer, name).device))


@_workaround("lone-rank-variables", "vllm.entrypoints.llm", "LLM.__init__")
def _give_the_engine_a_rank(construct: Function, *args: Any, **kwargs: Any) -> None:
    """Set what vLLM's external launcher reads. Any earlier, accelerate would take the process for one of a group."""
    lone_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ.update({**lone_rank, **os.environ})
    construct(*args, **kwargs)


@_workaround("generate-uncheckpointed", "transformers.generation.utils", "GenerationMixin.generate")
def _generate_without_checkpointing(generate: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """As later releases of TRL do. A layer that checkpoints drops the KV cache, which `generate` goes on relying on."""
    layers = [layer for layer in model.modules() if getattr(layer, "gradient_checkpointing", False)]
    for layer in layers:
        layer.gradient_checkpointing = False
    try:
        return generate(model, *args, **kwargs)
    finally:
        for layer in layers:
            layer.gradient_checkpointing = True


@_workaround("expand-images-once", "vllm.multimodal.processing", "BaseMultiModalProcessor._apply_prompt_updates")
def _expand_images_once(expand: Function, processor: Any, token_ids: list[int], updates: Mapping[str, Any]) -> Any:
    """Leave a prompt as it is if vLLM's own search finds every image's tokens in it already."""
    found = processor._find_mm_placeholders(token_ids, updates)
    is_expanded = all(len(found.get(modality, ())) == len(items) for modality, items in updates.items())
    return (token_ids, found) if is_expanded else expand(processor, token_ids, updates)


def _take_siglip_weights_by_either_name(module: ModuleType) -> None:
    """Put back the level that transformers has dropped from the names of a SigLIP tower's weights."""
    level, load = "vision_model.", getattr(module.SiglipVisionModel, "load_weights", None)

    def load_by_either_name(tower: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        renamed = ((level + name.removeprefix(level), value) for name, value in weights)
        return load(tower, renamed) if load else module.AutoWeightsLoader(tower).load_weights(renamed)

    module.SiglipVisionModel.load_weights = load_by_either_name


# Some releases have no such method to wrap.
WORKAROUNDS["siglip-names"] = partial(
    after_import, "vllm.model_executor.models.siglip", _take_siglip_weights_by_either_name
)
