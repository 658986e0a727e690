"""The return statements in a function's source."""

import ast
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def returns_in(node: ast.AST) -> Iterator[ast.Return]:
    """Without those of the functions inside it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, FUNCTIONS):
            yield from returns_in(child)
