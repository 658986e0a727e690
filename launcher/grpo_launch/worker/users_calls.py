"""Which of a script's tools, environments or rollout_func a trainer is waiting for. Another thread asks."""

import asyncio
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_MOST_NAMES = 3


def awaited_by(trainer: Any, frame: FrameType | None) -> str | None:
    """`frame` is the innermost of the thread that trains."""
    labels = dict(_labels(trainer))
    if not labels:
        return None
    # An async tool is on no thread's stack while it waits.
    loop = getattr(trainer, "async_loop", None)
    stacks = [_callers(frame), *(_awaits(task.get_coro()) for task in (asyncio.all_tasks(loop) if loop else ()))]
    outermost = (next((labels[code] for code in stack if code in labels), None) for stack in stacks)
    return " and ".join(sorted(set(filter(None, outermost)))[:_MOST_NAMES]) or None


def _labels(trainer: Any) -> Iterator[tuple[CodeType, str]]:
    functions = [(tool, "the tool") for tool in getattr(trainer, "tools", None) or ()]
    functions.append((getattr(trainer, "rollout_func", None), "the rollout_func"))
    for function, role in functions:
        if code := code_of(function):
            yield code, f"{role} {getattr(function, '__name__', code.co_name)}"
    for kind in set(map(type, getattr(trainer, "environments", None) or ())):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if code := code_of(method):
                yield code, f"the environment's {kind.__name__}.{name}"


def code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(getattr(function, "func", function))  # a partial's
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _callers(frame: FrameType | None) -> list[CodeType]:
    """Outermost first."""
    codes = []
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes[::-1]


def _awaits(coroutine: Any) -> list[CodeType]:
    codes = []
    while inspect.iscoroutine(coroutine):
        codes.append(coroutine.cr_code)
        coroutine = coroutine.cr_await
    return codes
