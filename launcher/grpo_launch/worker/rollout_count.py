"""Naming a rollout_func that returns the wrong number of completions. TRL would go on, and blame a reward."""

import functools
from collections.abc import Callable, Mapping, Sized
from importlib.metadata import version
from types import ModuleType
from typing import Any

from grpo_launch.units import plural
from grpo_launch.upstream.trainers import GRPO
from grpo_launch.upstream.trl import SERVER_ROLLOUT_GETS_UNIQUE_PROMPTS
from grpo_launch.worker.hooks import after_import
from grpo_launch.worker.wrapping import around

# A trainer that replaces one of these may pair completions with prompts in a way of its own.
_PAIRING_METHODS = ("_generate_single_turn", "_generate", "_generate_and_score_completions", "_calculate_rewards")


class MiscountedCompletionsError(ValueError):
    """`explain` knows it by this name."""

    def __init__(self, message: str, rollout_func: Callable[..., Any] | None = None) -> None:
        super().__init__(message)
        self.rollout_func = rollout_func


def install() -> None:
    after_import(GRPO.module, _guard)


def _guard(module: ModuleType) -> None:
    base = getattr(module, GRPO.class_name)

    @around(base, "__init__")
    def _(construct: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        pairs_as_trl = all(getattr(type(trainer), name, None) is getattr(base, name, None) for name in _PAIRING_METHODS)
        if getattr(trainer, "rollout_func", None) is not None and pairs_as_trl:
            trainer.rollout_func = _Counted(trainer.rollout_func, functools.partial(_completions_per_prompt, trainer))


class _Counted:
    """A rollout_func may be an object that the script goes on to use, so its attributes show through."""

    def __init__(self, rollout_func: Callable[..., Any], completions_per_prompt: Callable[[], int]) -> None:
        self.__wrapped__, self._completions_per_prompt = rollout_func, completions_per_prompt

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, prompts: Sized, *args: Any, **kwargs: Any) -> Any:
        given, expected = len(prompts), len(prompts) * self._completions_per_prompt()
        output = self.__wrapped__(prompts, *args, **kwargs)
        completions = output.get("completion_ids") if isinstance(output, Mapping) else None
        if isinstance(completions, Sized) and len(completions) != expected:
            name = getattr(self.__wrapped__, "__name__", type(self.__wrapped__).__name__)
            rule = "one for each, as they are repeated already" if given == expected else f"{expected}"
            counts = f"{plural(len(completions), 'completion')} for {plural(given, 'prompt')}"
            message = f"the rollout_func {name} returned {counts}, but TRL needs {rule}"
            raise MiscountedCompletionsError(message, self.__wrapped__)
        return output


def _completions_per_prompt(trainer: Any) -> int:
    is_served = trainer.use_vllm and trainer.vllm_mode == "server"
    if not (is_served and SERVER_ROLLOUT_GETS_UNIQUE_PROMPTS.covers(version("trl"))):
        return 1
    in_evaluation = None if trainer.model.training else getattr(trainer, "num_generations_eval", None)
    return int(in_evaluation or trainer.num_generations)
