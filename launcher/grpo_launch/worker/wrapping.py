"""Putting a function of ours around a library's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from grpo_launch.worker.hooks import after_import

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """Replaces `owner.name` with the decorated function, which is given the original before the call's arguments."""

    def replace(wrapper: Function) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


def around_on_import(module: str, path: str, wrapper: Function) -> None:
    """As `around`, once the script has imported `module`. `path` is a function's name, or `Class.method`."""
    *owners, name = path.split(".")
    after_import(module, lambda loaded: around(functools.reduce(getattr, owners, loaded), name)(wrapper))


def around_train(wrapper: Function) -> None:
    around_on_import("transformers.trainer", "Trainer.train", wrapper)


def as_trainer_callback(cls: type) -> type:
    """With the base class that it could not name: it is defined before the script imports transformers."""
    return type(cls.__name__, (cls, sys.modules["transformers.trainer"].TrainerCallback), {})


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
