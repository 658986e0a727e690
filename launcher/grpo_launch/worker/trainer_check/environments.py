"""What a script's environments show without being disturbed, and what one shows in a process that will not train."""

import ast
import functools
import inspect
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from grpo_launch.data.live import syntax_tree_of
from grpo_launch.facts.tools import Culprit, ToolFault
from grpo_launch.findings import Place
from grpo_launch.upstream import trl
from grpo_launch.upstream.releases import Stack
from grpo_launch.worker.returns import returns_in

ROUTING_COLUMN = "environment"
_MOST_RESETS = 64
_RESET_SECONDS = 10.0  # for all of them: an environment may start a browser each time


@dataclass(frozen=True)
class Environment:
    name: str | None  # what the routing column calls it; None where there is only one
    kind: type | None  # None: only calling its factory would tell
    instance: Any = None

    def tools(self, stack: Stack) -> list[Any]:
        """Its methods, bound as TRL passes them to the chat template."""
        reserved = {"reset", "get_reward"} if stack.has(trl.ENVIRONMENT_HAS_A_REWARD) else {"reset"}
        members = inspect.getmembers(self.kind, inspect.isfunction) if self.kind else []
        return [
            MethodType(function, self)
            for name, function in members
            if not (name.startswith("_") or name in reserved or self._is_static(name))
        ]

    @property
    def may_add_to_prompts(self) -> bool:
        """False only if the source of its reset returns nothing, and all its tools were seen."""
        returns = self._returns_of_reset()
        return returns is None or any(ast.unparse(node) not in ("return", "return None") for node in returns)

    def faults(self, columns: Collection[str] | None) -> Iterator[ToolFault]:
        """`columns` are those of every row, where they are known."""
        if self.kind is None:
            return
        name, reset = self.kind.__name__, getattr(self.kind, "reset", None)
        if reset is None:
            yield ToolFault(Culprit.ENVIRONMENT, f"the environment {name} has no reset method")
        elif inspect.iscoroutinefunction(reset):
            yield ToolFault(Culprit.ENVIRONMENT, f"{name}.reset is async, but TRL does not await it", place_of(reset))
        elif (returns := self._returns_of_reset()) and all(isinstance(each.value, ast.Tuple) for each in returns):
            message = f"{name}.reset returns a tuple, which TRL cannot append to a prompt"  # as Gym's do
            yield ToolFault(Culprit.ENVIRONMENT, message, place_of(reset))
        elif columns is not None and inspect.isfunction(reset) and not self._is_static("reset"):
            passed = self._passed(dict.fromkeys(columns))
            try:
                inspect.signature(reset, follow_wrapped=False).bind(self, **passed)
            except TypeError as error:
                message = f"{name}.reset is called with {', '.join(passed)}: {error}"
                yield ToolFault(Culprit.ENVIRONMENT, message, place_of(reset))

    def first_observations(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[object]:
        """On rows from all over the data. It resets the instance, so only for one that will not be trained with."""
        deadline = time.monotonic() + _RESET_SECONDS
        for number in range(0, len(rows), -(-len(rows) // _MOST_RESETS) or 1):
            row = rows[number]
            if self.name is None or row.get(ROUTING_COLUMN) == self.name:
                yield self.instance.reset(**self._passed(row))
            if time.monotonic() > deadline:
                return

    def _returns_of_reset(self) -> list[ast.Return] | None:
        """None if its source does not tell."""
        function = syntax_tree_of(getattr(self.kind, "reset", None))
        return list(returns_in(function)) if isinstance(function, ast.FunctionDef) else None

    def _passed(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {column: value for column, value in row.items() if self.name is None or column != ROUTING_COLUMN}

    def _is_static(self, name: str) -> bool:
        return isinstance(inspect.getattr_static(self.kind, name), staticmethod)


def environments_of(factory: Any) -> list[Environment]:
    """No factory is called: that may open a session, or take a seed or a task that the run would have had."""
    return [Environment(name, _class_behind(each)) for name, each in _by_name(factory).items()]


def started_environments(factory: Any) -> list[Environment]:
    instances = {name: each() for name, each in _by_name(factory).items()}
    return [Environment(name, type(instance), instance) for name, instance in instances.items()]


def place_of(function: Callable[..., Any]) -> Place | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Place(code.co_filename, code.co_firstlineno) if code else None


def _by_name(factory: Any) -> Mapping[str | None, Any]:
    return {} if factory is None else factory if isinstance(factory, dict) else {None: factory}


def _class_behind(factory: Any) -> type | None:
    if isinstance(factory, functools.partial):
        return _class_behind(factory.func)
    # With a __new__ of its own, a class may hand out instances of another.
    return factory if inspect.isclass(factory) and not inspect.isfunction(factory.__new__) else None
