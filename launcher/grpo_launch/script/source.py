"""A script's source and that of the project modules it uses. Files are parsed, never imported."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

from grpo_launch.units import MIB
from grpo_launch.upstream.trainers import TRAINERS

MAX_SOURCE_BYTES = 4 * MIB
MAX_MODULES = 200
_MAX_HOPS = 16  # of re-exports; it also ends a cycle of imports

# What these do is known or beside the point, so their source is not read.
_LIBRARIES = frozenset(sys.stdlib_module_names) | {
    "accelerate", "datasets", "deepspeed", "huggingface_hub", "numpy", "peft", "torch", "transformers", "trl",
    "unsloth", "vllm",
}  # fmt: skip
# The user's project may be installed too. Any other installed file is not worth the time that parsing takes.
_MENTIONS_TRAINING = re.compile("|".join([r"\btrl\b", *(trainer.name for trainer in TRAINERS)]).encode())


class UnreadableSourceError(Exception):
    """The message says why."""


@dataclass(frozen=True, eq=False)
class Module:
    path: Path
    tree: ast.Module

    @cached_property
    def bindings(self) -> dict[str, list[ast.AST]]:
        """The statements that bind each name, in any scope. `*` has the star imports."""
        found: dict[str, list[ast.AST]] = {}
        for node in ast.walk(self.tree):
            for name in _names_bound(node):
                found.setdefault(name, []).append(node)
        return found

    def binding(self, name: str, line: int | None = None) -> ast.AST | None:
        """The last statement above `line` that binds a name, or else the first one."""
        nodes = self.bindings.get(name, [])
        above = [node for node in nodes if line is None or getattr(node, "lineno", 0) < line]
        return max(above, key=lambda node: getattr(node, "lineno", 0), default=next(iter(nodes), None))

    @property
    def is_library(self) -> bool:
        return _is_installed(self.path)


@dataclass(frozen=True)
class Definition:
    module: Module
    node: ast.AST  # a class, a function, the value of an assignment, or the whole module


# What a name stands for: source that was found, or else its dotted name, such as "trl.ModelConfig".
Meaning = Definition | str


class Project:
    """Finds what a name stands for, through the imports of the files beside and above a script."""

    def __init__(self, script: Path) -> None:
        self._roots = search_roots(script.resolve().parent)
        self._modules: dict[Path, Module | None] = {}
        self.main = read_module(script)
        self._modules[script.resolve()] = self.main

    def meaning(self, module: Module, node: ast.AST, hops: int = _MAX_HOPS) -> Meaning:
        match node:
            case ast.Name(id=name):
                return self._lookup(module, name, hops, node.lineno) or name
            case ast.Attribute(value=value, attr=name):
                owner = self.meaning(module, value, hops)
                return self._member(owner, name, hops)
        return Definition(module, node)

    def used_source(self) -> list[Definition]:
        """The script, and every class and function of its project that it names, directly or through another."""
        found = [Definition(self.main, self.main.tree)]
        for definition in found:
            for node in ast.walk(definition.node):
                if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                    meaning = self.meaning(definition.module, node)
                    if isinstance(meaning, Definition) and self._is_project_code(meaning) and meaning not in found:
                        found.append(meaning)
        return found

    def imports_at_start(self) -> Iterator[tuple[Module, ast.Import | ast.ImportFrom]]:
        """Those that are sure to run: under no condition, in the script and in the project modules that it imports."""
        modules = [self.main]
        for module in modules:
            for node in _unconditional_imports(module.tree.body, is_main=module is self.main):
                yield module, node
                level = getattr(node, "level", 0)
                found = (self._import(module, name, level) for name in _modules_run_by(node))
                sources = dict.fromkeys(one.module for one in found if isinstance(one, Definition))
                modules += [source for source in sources if source not in modules and not source.is_library]

    def has_its_own(self, package: str) -> bool:
        """Whether a folder of the project's comes before the installed package."""
        return any(_module_file(root, [package]) for root in self._roots if not _is_installed(root))

    def _is_project_code(self, meaning: Definition) -> bool:
        if meaning.module is self.main:
            return False
        is_code = isinstance(meaning.node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        return is_code and (self.main.is_library or not meaning.module.is_library)

    def _member(self, owner: Meaning, name: str, hops: int) -> Meaning:
        if isinstance(owner, str):
            return f"{owner}.{name}"
        if not isinstance(owner.node, ast.Module):
            return f"?.{name}"
        submodule = self._load(_module_file(owner.module.path.parent, [name]))
        is_package = owner.module.path.name == "__init__.py"
        if submodule and is_package and name not in owner.module.bindings:
            return Definition(submodule, submodule.tree)
        return self._lookup(owner.module, name, hops - 1) or f"?.{name}"

    def _lookup(self, module: Module, name: str, hops: int, line: int | None = None) -> Meaning | None:
        if hops <= 0:
            return None
        if node := module.binding(name, line):
            match node:
                case ast.Import(names=aliases):
                    alias = next(one for one in aliases if (one.asname or one.name.partition(".")[0]) == name)
                    return self._import(module, alias.name if alias.asname else name, 0)
                case ast.ImportFrom(names=aliases):
                    imported = next(one.name for one in aliases if (one.asname or one.name) == name)
                    return self._import_from(module, node, imported, hops - 1)
                case ast.Assign(value=value):
                    return self.meaning(module, value, hops - 1)
            return Definition(module, node)
        stars = (node for node in module.bindings.get("*", []) if isinstance(node, ast.ImportFrom))
        sources = (self._import(module, star.module or "", star.level) for star in stars)
        found = (self._lookup(source.module, name, hops // 2) for source in sources if isinstance(source, Definition))
        return next(filter(None, found), None)

    def _import_from(self, module: Module, node: ast.ImportFrom, name: str, hops: int) -> Meaning:
        source = node.module or ""
        submodule = self._import(module, f"{source}.{name}".lstrip("."), node.level)
        package = self._import(module, source, node.level)
        if isinstance(package, str) or package.module is module:  # a folder without __init__.py, or `from . import x`
            return submodule
        return self._member(package, name, hops)

    def _import(self, module: Module, dotted_name: str, level: int) -> Meaning:
        parts = [part for part in dotted_name.split(".") if part]
        if level:
            folders = module.path.resolve().parents
            path = _module_file(folders[level - 1], parts) if level <= len(folders) else None
        else:
            path = None if parts[0] in _LIBRARIES else find_module(dotted_name, self._roots)
        found = self._load(path)
        return Definition(found, found.tree) if found else dotted_name

    def _load(self, path: Path | None) -> Module | None:
        if path is None:
            return None
        path = path.resolve()
        if path not in self._modules and len(self._modules) < MAX_MODULES:
            try:
                is_relevant = not _is_installed(path) or _MENTIONS_TRAINING.search(path.read_bytes())
                self._modules[path] = read_module(path) if is_relevant else None
            except (UnreadableSourceError, OSError):
                self._modules[path] = None
        return self._modules.get(path)


def read_module(path: Path) -> Module:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise UnreadableSourceError(f"it is over {MAX_SOURCE_BYTES // MIB} MiB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as a bad escape in a pattern: Python will say so when it runs
            return Module(path, ast.parse(path.read_bytes()))
    except OSError as error:
        raise UnreadableSourceError(error.strerror or "it cannot be opened") from None
    except SyntaxError as error:
        raise UnreadableSourceError(f"line {error.lineno or 1} is not Python that can be parsed here") from None
    except (ValueError, RecursionError, MemoryError):
        raise UnreadableSourceError("it is not Python that can be parsed here") from None


def search_roots(folder: Path) -> list[Path]:
    """Where Python would look, and where a project that is installed in the training environment usually lies."""
    python_path = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    above = list(folder.parents)[:2]
    return [folder, *python_path, Path.cwd(), Path.cwd() / "src", *above, *(parent / "src" for parent in above)]


def find_module(dotted_name: str, roots: list[Path]) -> Path | None:
    parts = dotted_name.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    found = next(filter(None, (_module_file(root, parts) for root in roots)), None)
    return found or next(filter(None, (_module_file(root, parts) for root in _installed_roots(parts[0]))), None)


def _unconditional_imports(body: list[ast.stmt], *, is_main: bool) -> Iterator[ast.Import | ast.ImportFrom]:
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif is_main and isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _unconditional_imports(node.body, is_main=False)


def _modules_run_by(node: ast.Import | ast.ImportFrom) -> Iterator[str]:
    """Each name, which may be a module's, and the packages on the way to it."""
    above = [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
    for alias in node.names:
        yield from accumulate(".".join([*above, alias.name]).split("."), lambda package, name: f"{package}.{name}")


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _installed_roots(top_name: str) -> list[Path]:
    try:
        spec = find_spec(top_name)  # for a name without dots, this imports nothing
    except (ImportError, ValueError):
        return []
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(location).parent for location in locations if location]


def _module_file(root: Path, parts: list[str]) -> Path | None:
    base = root.joinpath(*parts)
    candidates = [base / "__init__.py", *([base.with_suffix(".py")] if parts else [])]
    return next((path for path in candidates if os.path.isfile(path)), None)


def _names_bound(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            yield name
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            yield from (alias.asname or alias.name.partition(".")[0] for alias in aliases)
        case ast.Assign(targets=targets):
            yield from (target.id for target in targets if isinstance(target, ast.Name))
