"""Putting a function of ours around a library's."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """Replaces `owner.name` with the decorated function, which is given the original before the call's arguments."""

    def replace(wrapper: Function) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    pass
