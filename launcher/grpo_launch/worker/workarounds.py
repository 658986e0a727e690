"""Workarounds for known upstream faults. A rank applies only those that the plan names."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from grpo_launch.worker.hooks import Harmless, after_import

ZERO3_ENGINE_INIT = "zero3-engine-init"
EARLY_PRECISION = "early-precision"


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


WORKAROUNDS: Mapping[str, Callable[[], None]] = {
    ZERO3_ENGINE_INIT: _build_the_engine_outside_zero3,
    EARLY_PRECISION: _state_the_precision_early,
}
