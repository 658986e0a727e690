"""Workarounds for known upstream faults. A rank applies only those that the plan names."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from grpo_launch.worker.hooks import Harmless, after_import

ZERO3_ENGINE_INIT = "zero3-engine-init"
EARLY_PRECISION = "early-precision"
LONE_RANK_VARIABLES = "lone-rank-variables"
FLOAT32_ROPE = "float32-rope"
GENERATE_UNCHECKPOINTED = "generate-uncheckpointed"
EXPAND_IMAGES_ONCE = "expand-images-once"
SIGLIP_NAMES = "siglip-names"


def _build_the_engine_outside_zero3() -> None:
    """Keep the trainer's ZeRO-3 configuration away from vLLM's copy of the model.

    vLLM builds some architectures through transformers, which shards every model made while that configuration is
    registered. The engine then fails with "Cannot copy out of meta tensor".
    """

    def wrap_constructor(module: ModuleType) -> None:
        construct = module.LLM.__init__

        @functools.wraps(construct)
        def construct_unsharded(*args: Any, **kwargs: Any) -> None:
            with ExitStack() as stack:
                with Harmless(f"the workaround {ZERO3_ENGINE_INIT}"):
                    stack.enter_context(_deepspeed_config_hidden())
                construct(*args, **kwargs)

        module.LLM.__init__ = construct_unsharded

    after_import("vllm.entrypoints.llm", wrap_constructor)


@contextmanager
def _deepspeed_config_hidden() -> Iterator[None]:
    integration: Any = sys.modules.get("transformers.integrations.deepspeed")
    if integration is None:  # never imported, so nothing is registered
        yield
        return
    registered = integration._hf_deepspeed_config_weak_ref
    integration._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = registered


def _state_the_precision_early() -> None:
    """Set accelerate's variable before the config reads it for DeepSpeed, as other releases of transformers do."""

    def wrap_post_init(module: ModuleType) -> None:
        finish = module.TrainingArguments.__post_init__

        @functools.wraps(finish)
        def finish_with_precision(config: Any) -> None:
            if config.fp16 or config.bf16:
                os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16" if config.fp16 else "bf16"
            finish(config)

        module.TrainingArguments.__post_init__ = finish_with_precision

    after_import("transformers.training_args", wrap_post_init)


def _keep_rope_in_float32() -> None:
    """Put the rotary frequencies back once DeepSpeed has cast the model, buffers and all."""

    def wrap_cast(module: ModuleType) -> None:
        cast = module.DeepSpeedEngine._configure_distributed_model

        @functools.wraps(cast)
        def cast_all_but_rope(engine: Any, model: Any) -> None:
            kept = [
                (layer, name, buffer.detach())
                for layer in model.modules()
                for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
                if "inv_freq" in name
            ]
            cast(engine, model)
            for layer, name, buffer in kept:
                setattr(layer, name, buffer.to(getattr(layer, name).device))

        module.DeepSpeedEngine._configure_distributed_model = cast_all_but_rope

    after_import("deepspeed.runtime.engine", wrap_cast)


def _give_the_engine_a_rank() -> None:
    """Set what vLLM's external launcher reads. Any earlier, accelerate would take the process for one of a group."""
    lone_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}

    def wrap_constructor(module: ModuleType) -> None:
        construct = module.LLM.__init__

        @functools.wraps(construct)
        def construct_as_a_rank(*args: Any, **kwargs: Any) -> None:
            os.environ.update({**lone_rank, **os.environ})
            construct(*args, **kwargs)

        module.LLM.__init__ = construct_as_a_rank

    after_import("vllm.entrypoints.llm", wrap_constructor)


def _generate_without_checkpointing() -> None:
    """As later releases of TRL do. A layer that checkpoints drops the KV cache, which `generate` goes on relying on."""

    def wrap_generate(module: ModuleType) -> None:
        generate = module.GenerationMixin.generate

        @functools.wraps(generate)
        def generate_with_the_cache(model: Any, *args: Any, **kwargs: Any) -> Any:
            layers = [layer for layer in model.modules() if getattr(layer, "gradient_checkpointing", False)]
            for layer in layers:
                layer.gradient_checkpointing = False
            try:
                return generate(model, *args, **kwargs)
            finally:
                for layer in layers:
                    layer.gradient_checkpointing = True

        module.GenerationMixin.generate = generate_with_the_cache

    after_import("transformers.generation.utils", wrap_generate)


def _expand_images_once() -> None:
    """Leave a prompt as it is if vLLM's own search finds every image's tokens in it already."""

    def wrap_expansion(module: ModuleType) -> None:
        expand = module.BaseMultiModalProcessor._apply_prompt_updates

        @functools.wraps(expand)
        def expand_unless_expanded(processor: Any, token_ids: list[int], updates: Mapping[str, Any]) -> Any:
            found = processor._find_mm_placeholders(token_ids, updates)
            is_expanded = all(len(found.get(modality, ())) == len(items) for modality, items in updates.items())
            return (token_ids, found) if is_expanded else expand(processor, token_ids, updates)

        module.BaseMultiModalProcessor._apply_prompt_updates = expand_unless_expanded

    after_import("vllm.multimodal.processing", wrap_expansion)


def _take_siglip_weights_by_either_name() -> None:
    """Put back the level that transformers has dropped from the names of a SigLIP tower's weights."""
    level = "vision_model."

    def wrap_loading(module: ModuleType) -> None:
        load = getattr(module.SiglipVisionModel, "load_weights", None)

        def load_by_either_name(tower: Any, weights: Iterable[tuple[str, Any]]) -> Any:
            renamed = ((level + name.removeprefix(level), value) for name, value in weights)
            return load(tower, renamed) if load else module.AutoWeightsLoader(tower).load_weights(renamed)

        module.SiglipVisionModel.load_weights = load_by_either_name

    after_import("vllm.model_executor.models.siglip", wrap_loading)


WORKAROUNDS: Mapping[str, Callable[[], None]] = {
    ZERO3_ENGINE_INIT: _build_the_engine_outside_zero3,
    EARLY_PRECISION: _state_the_precision_early,
    LONE_RANK_VARIABLES: _give_the_engine_a_rank,
    FLOAT32_ROPE: _keep_rope_in_float32,
    GENERATE_UNCHECKPOINTED: _generate_without_checkpointing,
    EXPAND_IMAGES_ONCE: _expand_images_once,
    SIGLIP_NAMES: _take_siglip_weights_by_either_name,
}
