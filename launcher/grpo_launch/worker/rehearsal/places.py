"""The user's line for a mistake that no traceback passes through."""

import ast
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress

from grpo_launch.protocol.rehearsal import Place
from grpo_launch.worker.returns import FUNCTIONS, returns_in

# By a word of the reason why nothing trains, the code that brings it about. The first that matches counts.
_FREEZING = {
    "is_trainable": r"PeftModel\w*\.from_pretrained|\w+\.load_adapter",
    "frozen": r".+\.requires_grad_?",
    "optimizer": r"optimizers|optimizer_cls_and_kwargs",
}


def only_return_of(definition: Place | None) -> Place | None:
    """Of several, any may have given the value, so the function's first line stays."""
    if definition is None:
        return None
    functions = (node for node in ast.walk(_parsed(definition.file)) if isinstance(node, FUNCTIONS))
    function = next((each for each in functions if _first_line(each) == definition.line), None)
    returns = list(returns_in(function)) if function else []
    return Place.at(definition.file, returns[0].lineno) if len(returns) == 1 else definition


def setting_named_in(message: str, files: Iterable[str]) -> Place | None:
    """Where an argument that a library complains of was given. A name without an underscore may be a plain word."""
    names, files = re.findall(r"\b[a-z]+(?:_[a-z\d]+)+\b", message), list(files)
    given = (_only(files, lambda node: isinstance(node, ast.keyword) and node.arg == name) for name in names)  # noqa: B023
    return next(filter(None, given), None)


def cause_of_freezing(reason: str, files: Iterable[str]) -> Place | None:
    pattern = next((pattern for word, pattern in _FREEZING.items() if word in reason), None)
    return _only(files, lambda node: bool(re.search(rf"(?:{pattern})$", _acted_on(node)))) if pattern else None


def running_files() -> list[str]:
    return [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _only(files: Iterable[str], matches: Callable[[ast.AST], bool]) -> Place | None:
    nodes = ((file, node) for file in set(files) for node in ast.walk(_parsed(file)))
    found = {(file, getattr(node, "lineno", 0)) for file, node in nodes if matches(node)}
    return Place.at(*found.pop()) if len(found) == 1 else None


def _acted_on(node: ast.AST) -> str:
    """What is called, assigned or passed by name."""
    match node:
        case ast.Call(func=target) | ast.Assign(targets=[ast.Attribute() as target]):
            return ast.unparse(target)
        case ast.keyword(arg=str(name)):
            return name
    return ""


def _first_line(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> int:
    return min(node.lineno for node in (function, *getattr(function, "decorator_list", ())))


def _parsed(file: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):  # it was edited since, or is no Python source
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])
