"""How a script takes its settings, and which keys it declares."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.script.code import Call, Code
from grpo_launch.script.source import Definition, Meaning
from grpo_launch.upstream.argument_classes import Classes
from grpo_launch.upstream.declarations import enums_in, is_dataclass, keys_declared, last_name, literal
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.keys import keys_of_class, keys_of_trls_script

_PARSERS = ("TrlParser", "HfArgumentParser")
_PLAIN_BASES = ("object", "ABC")
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Interface:
    keys: Mapping[str, Key]
    is_complete: bool
    takes_config: bool
    takes_flags: bool
    parses_trainers_config: bool


def interface_of(code: Code, classes: Classes) -> Interface:
    trls_keys = keys_of_trls_script(classes, code.trainer)
    parsers = code.constructions_of(*_PARSERS)
    borrows_trls_parser = any(call.callee == f"{code.trainer.script_module}.make_parser" for call in code.calls)
    added_flags = [literal(argument) for call in code.calls_to("add_argument") for argument in call.node.args]
    uses_trls_method = bool(code.calls_to("parse_args_and_config"))
    reads_config_itself = "--config" in (added_flags if uses_trls_method else code.mentions)
    if not parsers and not borrows_trls_parser:
        # Whatever it does with a recipe, TRL's meaning of each key is the best guess.
        return Interface(trls_keys, False, reads_config_itself, False, False)

    reader = _DataclassReader(code, classes)
    keys = dict(trls_keys) if borrows_trls_parser else {}
    for parser in parsers:
        keys |= reader.keys_of_argument(parser)
    # A parser of its own making, flags added by hand or a second reading of the file, may give any key a use.
    is_plain = all(isinstance(parser.callee, str) for parser in parsers) and not (added_flags or reads_config_itself)
    is_complete = reader.found_all and is_plain and not _keeps_leftovers(code)
    if not reader.found_all:
        keys = trls_keys | keys
    return Interface(
        keys=keys,
        is_complete=is_complete,
        takes_config=reads_config_itself or uses_trls_method,
        takes_flags=bool(code.calls_to("parse_args_and_config", "parse_args_into_dataclasses")),
        parses_trainers_config=borrows_trls_parser or reader.found_trainers_config,
    )


class _DataclassReader:
    def __init__(self, code: Code, classes: Classes) -> None:
        self._code = code
        self._classes = classes
        self.found_all = True
        self.found_trainers_config = False

    def keys_of_argument(self, parser: Call) -> dict[str, Key]:
        argument = parser.argument("dataclass_types", 0)
        if argument is None:
            return {}
        return self._keys(self._code.project.meaning(parser.module, argument), _MAX_DEPTH)

    def _keys(self, meaning: Meaning, depth: int) -> dict[str, Key]:
        if isinstance(meaning, str):
            return self._library_keys(meaning)
        module, node = meaning.module, meaning.node
        if depth and isinstance(node, ast.Tuple | ast.List):
            parts = [self._code.project.meaning(module, element) for element in node.elts]
        elif depth and isinstance(node, ast.ClassDef):
            parts = self._code.bases_of(module, node)[::-1]  # the first base wins
        else:
            self.found_all = False
            return {}
        keys = {name: key for part in parts for name, key in self._keys(part, depth - 1).items()}
        return keys | _own_keys(meaning)

    def _library_keys(self, dotted_name: str) -> dict[str, Key]:
        package, name = dotted_name.partition(".")[0], dotted_name.rpartition(".")[2]
        # A bare name came from `from trl import *`.
        if name in self._classes and package in ("trl", "transformers", name) and ".experimental." not in dotted_name:
            self.found_trainers_config |= name == self._code.trainer.config_name
            return keys_of_class(name, self._classes)
        self.found_all &= name in _PLAIN_BASES
        return {}


def _own_keys(definition: Definition) -> dict[str, Key]:
    node = definition.node
    if isinstance(node, ast.ClassDef) and is_dataclass(node):
        return keys_declared(node, enums_in(definition.module.tree))
    return {}


def _keeps_leftovers(code: Code) -> bool:
    """Whether it asks for the keys that no dataclass declares, and gives them a name that it could use."""
    for site in code.sites:
        match site.node:
            case ast.Assign(targets=[target], value=ast.Call(keywords=keywords)):
                asks = any(one.arg == "return_remaining_strings" and literal(one.value) for one in keywords)
                if asks and not (isinstance(target, ast.Tuple) and last_name(target.elts[-1]) == "_"):
                    return True
    return False
