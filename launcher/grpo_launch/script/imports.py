"""A script's imports from TRL, against the release in use."""

import ast
import re
from collections.abc import Iterator
from functools import partial

from grpo_launch.config.script import MissingImport
from grpo_launch.script.code import Code, Site
from grpo_launch.system.packages import package_folder
from grpo_launch.upstream.compatibility import known_releases
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.trl.exports import is_in_folder, is_in_release


def missing_imports(code: Code, stack: Stack, *, installed: bool) -> tuple[MissingImport, ...]:
    """`installed` says that the stack is the one in this environment."""
    version = stack.versions["trl"]
    if installed and "trl" in stack.stated and (folder := package_folder("trl")):
        exists = partial(is_in_folder, package=folder)
    elif version in known_releases("trl"):
        exists = partial(is_in_release, version=version)
    else:
        return ()
    missing = tuple(
        MissingImport(place, module, name if exists(module, None) else None)
        for place, module, name in _imports_from_trl(code)
        if not exists(module, name)
    )
    return () if missing and _may_change_trl(code) else missing


def _imports_from_trl(code: Code) -> Iterator[tuple[str, str, str | None]]:
    for source, node in code.project.imports_at_start():
        for alias in node.names if not getattr(node, "level", 0) else ():
            module, name = (str(node.module), alias.name) if isinstance(node, ast.ImportFrom) else (alias.name, None)
            if module.partition(".")[0] == "trl":
                yield str(Site(source, node)), module, None if name == "*" else name


def _may_change_trl(code: Code) -> bool:
    """With a copy of its own, or by putting back what a release dropped."""
    sources = {source for source, _ in code.project.imports_at_start()}
    changed = (_changed_by(node) for source in sources for node in ast.walk(source.tree))
    return any(re.match(r"trl\b|sys\.modules", name) for name in changed) or code.project.has_its_own("trl")


def _changed_by(node: ast.AST) -> str:
    match node:
        case ast.Attribute(value=owner, ctx=ast.Store()) | ast.Subscript(value=owner, ctx=ast.Store()):
            return ast.unparse(owner)
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]):
            return ast.unparse(owner)
    return ""
