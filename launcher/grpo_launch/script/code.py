"""What a script's code mentions: its calls, its assignments and the names that hold its parsed arguments."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from grpo_launch.script.source import Definition, Meaning, Module, Project
from grpo_launch.upstream.declarations import last_name
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.trainers import TRAINERS, Trainer

PARSING_METHODS = ("parse_args_and_config", "parse_args_into_dataclasses", "parse_yaml_file", "parse_json_file")
_MAX_ANCESTORS = 32


@dataclass(frozen=True)
class Site:
    """A piece of code, and where it stands."""

    module: Module
    node: ast.AST

    def __str__(self) -> str:
        return f"{self.module.path.name}:{getattr(self.node, 'lineno', 1)}"


@dataclass(frozen=True)
class Call(Site):
    node: ast.Call
    callee: Meaning

    @property
    def name(self) -> str:
        """The name that the callee was defined with, whatever it was imported as."""
        if isinstance(self.callee, str):
            return self.callee.rpartition(".")[2]
        return getattr(self.callee.node, "name", last_name(self.node))

    def argument(self, keyword: str, position: int | None = None) -> ast.expr | None:
        by_position = self.node.args[position : position + 1] if position is not None else []
        return next((one.value for one in self.node.keywords if one.arg == keyword), next(iter(by_position), None))

    @property
    def unpacks_arguments(self) -> bool:
        starred = any(isinstance(argument, ast.Starred) for argument in self.node.args)
        return starred or any(keyword.arg is None for keyword in self.node.keywords)


class Code:
    """Scopes are not told apart: a name is taken to hold one kind of thing throughout a project."""

    def __init__(self, project: Project, stack: Stack) -> None:
        self._stack = stack
        self.project = project
        self.sites = [Site(used.module, node) for used in project.used_source() for node in ast.walk(used.node)]
        self.calls = [
            Call(site.module, site.node, project.meaning(site.module, site.node.func))
            for site in self.sites
            if isinstance(site.node, ast.Call)
        ]

    def calls_to(self, *names: str) -> list[Call]:
        return [call for call in self.calls if call.name in names]

    def constructions_of(self, *names: str) -> list[Call]:
        """Calls to one of these classes of a library, or to a subclass of one."""
        return [call for call in self.calls if not set(names).isdisjoint(self.library_bases(call.callee))]

    @cached_property
    def trainer_calls(self) -> list[Call]:
        return self._calls_of(self.trainer)

    @cached_property
    def trainer(self) -> Trainer:
        return next(iter(self.trainers), TRAINERS[0])

    @cached_property
    def trainers(self) -> list[Trainer]:
        """Those that it may build."""
        return [trainer for trainer in TRAINERS if self._stack.has_trainer(trainer) and self._calls_of(trainer)]

    @cached_property
    def other_trainer(self) -> str | None:
        """The trainer of TRL's or transformers' that it builds instead."""
        names = {last_name(site.node) for site in self.sites}
        if self.trainer_calls or any(each.class_name in names for each in TRAINERS if self._stack.has_trainer(each)):
            return None
        # One that takes rewards may be an experimental subclass, which the trainer check does see.
        calls = (call for call in self.calls if not call.argument("reward_funcs"))
        bases = (base for call in calls for base in self._ancestors(call.callee) if isinstance(base, str))
        found = (base for base in bases if base.startswith(("trl.", "transformers.")) and base.endswith("Trainer"))
        return next((base.rpartition(".")[2] for base in found), None)

    def _calls_of(self, trainer: Trainer) -> list[Call]:
        named_like_it = [one for one in self.calls if trainer.name in one.name.upper() and one.name.endswith("Trainer")]
        return list(dict.fromkeys(self.constructions_of(trainer.class_name) + named_like_it))

    def library_bases(self, meaning: Meaning) -> list[str]:
        """The names of the classes that it is, or derives from, whose source was not read."""
        return [one.rpartition(".")[2] for one in self._ancestors(meaning) if isinstance(one, str)]

    def own_methods(self, meaning: Meaning) -> set[str]:
        """The names of the methods that the project's own source gives a class."""
        classes = (one.node for one in self._ancestors(meaning) if isinstance(one, Definition))
        members = (member for node in classes if isinstance(node, ast.ClassDef) for member in node.body)
        return {member.name for member in members if isinstance(member, ast.FunctionDef)}

    def _ancestors(self, meaning: Meaning) -> list[Meaning]:
        ancestors = [meaning]
        for one in ancestors:
            if isinstance(one, Definition) and isinstance(one.node, ast.ClassDef) and len(ancestors) < _MAX_ANCESTORS:
                ancestors += self.bases_of(one.module, one.node)
        return ancestors

    @cached_property
    def inside_trainers(self) -> set[ast.AST]:
        """The code of the script's own trainer classes."""
        classes = (Definition(site.module, site.node) for site in self.sites if isinstance(site.node, ast.ClassDef))
        trainers = (
            one for one in classes if {self.trainer.class_name, "Trainer"}.intersection(self.library_bases(one))
        )
        return {node for trainer in trainers for node in ast.walk(trainer.node)}

    def bases_of(self, module: Module, node: ast.ClassDef) -> list[Meaning]:
        return [self.project.meaning(module, base) for base in node.bases]

    @cached_property
    def stores(self) -> list[tuple[Site, ast.expr, str | None]]:
        """Each attribute that is set, with its owner and its name, which is None where it is computed."""
        found: list[tuple[Site, ast.expr, str | None]] = [
            (site, site.node.value, site.node.attr)
            for site in self.sites
            if isinstance(site.node, ast.Attribute) and isinstance(site.node.ctx, ast.Store)
        ]
        for call in self.calls_to("setattr"):
            match call.node.args:
                case [owner, ast.Constant(value=str(name)), _]:
                    found.append((call, owner, name))
                case [owner, *_]:
                    found.append((call, owner, None))
        for call in self.calls_to("update"):
            match call.node.func:
                case (
                    ast.Attribute(value=ast.Attribute(value=owner, attr="__dict__"))
                    | ast.Attribute(value=ast.Call(func=ast.Name(id="vars"), args=[owner]))
                ):
                    found.append((call, owner, None))
        return found

    @cached_property
    def mentions(self) -> frozenset[str]:
        """Every attribute that is read and every piece of text, since `getattr` reads by text."""
        nodes = [site.node for site in self.sites]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return frozenset(attributes | texts)

    def is_parsed(self, node: ast.AST | None) -> bool:
        """Whether this is something that the script's parser returned."""
        return _holds(node, self._parsed_names)

    @cached_property
    def _parsed_names(self) -> set[str]:
        names = set(PARSING_METHODS)
        flows = list(self._flows())
        while added := {name for name, source in flows if _holds(source, names)} - names:
            names |= added
        return names

    def _flows(self) -> Iterator[tuple[str, ast.AST]]:
        """Each name, with an expression whose value it takes."""
        for site in self.sites:
            match site.node:
                case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value) if value:
                    targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                    yield from ((name, value) for name in map(last_name, targets) if name)
                case ast.FunctionDef(name=name, body=[*_, ast.Return(value=value)]) if value:
                    yield name, value
        for call in self.calls:
            if isinstance(call.callee, Definition) and isinstance(call.callee.node, ast.FunctionDef):
                yield from ((keyword.arg, keyword.value) for keyword in call.node.keywords if keyword.arg)
                parameters = [parameter.arg for parameter in call.callee.node.args.args]
                for index, argument in enumerate(call.node.args):
                    receivers = parameters[index : None if isinstance(argument, ast.Starred) else index + 1]
                    yield from ((parameter, argument) for parameter in receivers)


def _holds(node: ast.AST | None, names: set[str]) -> bool:
    match node:
        case ast.Starred(value=inner) | ast.Subscript(value=inner):
            return _holds(inner, names)
        case ast.Tuple(elts=elements):
            return any(_holds(element, names) for element in elements)
        case ast.Call(args=[first, *_]) if last_name(node) in ("replace", "copy", "deepcopy"):
            return _holds(first, names)
    return last_name(node) in names
