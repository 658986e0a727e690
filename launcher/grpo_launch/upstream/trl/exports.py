"""What can be imported from a release of TRL, read from its source or from the table that was made of it."""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from packaging.version import Version

from grpo_launch.upstream.tables import entries_at, releases_in
from grpo_launch.upstream.trainers import TRAINERS

_TABLE = "trl-exports"  # `module` for each module, and `module:name` for each name that one binds
_ANY_NAME = "*"
# The table lists the names of the modules that scripts draw on. Of the others it only says that they exist.
_LISTED = (
    *("trl", "trl.data_utils", "trl.import_utils", "trl.models", "trl.models.utils", "trl.rewards"),
    *("trl.extras.profiling", "trl.scripts", "trl.scripts.utils", "trl.trainer", "trl.trainer.utils"),
    *(trainer.module for trainer in TRAINERS),
)


def is_in_release(module: str, name: str | None, version: Version) -> bool:
    return _has(entries_at(_TABLE, version), module, name)


def is_in_folder(module: str, name: str | None, package: Path) -> bool:
    """`package` is an installed TRL, which may be newer than the table or patched."""
    path = package.parent.joinpath(*module.split("."))
    file = next((one for one in (path / "__init__.py", path.with_suffix(".py")) if one.is_file()), None)
    if name is None or is_in_folder(f"{module}.{name}", None, package):
        return file is not None or path.is_dir()
    try:
        return file is not None and not {name, _ANY_NAME}.isdisjoint(_names_bound(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return True


def nearest_release_with(imports: Collection[tuple[str, str | None]], version: Version) -> Version | None:
    """The first later release that has them all, or else the last earlier one."""
    having = [release for release in releases_in(_TABLE) if all(is_in_release(*each, release) for each in imports)]
    return next((release for release in having if release > version), max(having, default=None))


def exports_of_wheel(paths: Iterable[str], read: Callable[[str], str]) -> dict[str, bool]:
    entries: dict[str, bool] = {}
    for path in (path for path in paths if path.endswith(".py")):
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        entries |= {module: True, module.rpartition(".")[0] or module: True}  # a folder needs no __init__.py
        if module in _LISTED:
            entries |= {f"{module}:{name}": True for name in _names_bound(ast.parse(read(path)))}
    return entries


def _has(entries: Collection[str], module: str, name: str | None) -> bool:
    if name is None or module not in _LISTED:
        return module in entries
    return any(entry in entries for entry in (f"{module}:{name}", f"{module}:{_ANY_NAME}", f"{module}.{name}"))


def _names_bound(node: ast.AST) -> Iterator[str]:
    """Under any condition."""
    match node:
        case ast.FunctionDef(name="__getattr__"):
            yield _ANY_NAME
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.alias(name=name, asname=alias):
            yield alias or name.partition(".")[0]
        case ast.Assign(targets=[target], value=value) if "_import_structure" in ast.unparse(target):  # a lazy package
            yield from (str(each.value) for each in ast.walk(value) if isinstance(each, ast.Constant))
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names_bound(child)
