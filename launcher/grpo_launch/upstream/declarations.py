"""The keys that a dataclass declares, read from its syntax tree: nothing is imported or run."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from grpo_launch.upstream.key import ANY, Key

Enums = Mapping[str, tuple[Any, ...]]  # the values of each enum, by its name

_SCALARS = {"bool": "bool", "int": "int", "float": "float", "str": "str", "Path": "str", "None": "none"}
_MAPPINGS = {"dict", "Dict", "Mapping"}
_SEQUENCES = {"list", "List", "Sequence"}
_FIELD_FUNCTIONS = {"field", "HfArg"}
_HELP_CHARACTERS = 160


def last_name(node: ast.AST | None) -> str:
    """`Config` for `trl.Config`, `Config(...)` and `Config[...]`; empty if there is no name."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return last_name(inner)
    return ""


def literal(node: ast.AST | None) -> Any:
    """The value of a literal, or None for anything that would have to be run."""
    try:
        return ast.literal_eval(node) if isinstance(node, ast.expr) else None
    except (ValueError, TypeError, RecursionError):
        return None


def enums_in(module: ast.Module) -> dict[str, tuple[Any, ...]]:
    return {
        node.name: tuple(literal(line.value) for line in node.body if isinstance(line, ast.Assign))
        for node in module.body
        if isinstance(node, ast.ClassDef) and any(last_name(base).endswith("Enum") for base in node.bases)
    }


def is_dataclass(node: ast.ClassDef) -> bool:
    return any(last_name(decorator) == "dataclass" for decorator in node.decorator_list)


def keys_declared(node: ast.ClassDef, enums: Enums, owner: str | None = None) -> dict[str, Key]:
    """The class's own fields that an argument parser would offer; those of its bases are not among them."""
    keys = (_key(line, owner or node.name, enums) for line in node.body if isinstance(line, ast.AnnAssign))
    return {key.name: key for key in keys if key is not None}


def _key(line: ast.AnnAssign, owner: str, enums: Enums) -> Key | None:
    if not isinstance(line.target, ast.Name) or last_name(line.annotation) in ("ClassVar", "KW_ONLY"):
        return None
    arguments = _field_arguments(line.value)
    if literal(arguments.get("init")) is False:
        return None
    members = list(_union_members(line.annotation))
    choices = [choice for member in members for choice in _choices(member, enums)]
    declared_choices = literal(arguments.get("choices"))
    choices += declared_choices if isinstance(declared_choices, list | tuple) else []
    types = tuple(dict.fromkeys(kind for member in members for kind in _types(member, enums)))

    # `Literal["a"] | str` admits any text, whereas transformers converts the text of `Strategy | str` to the enum.
    is_open = "str" in map(last_name, members) and any(last_name(member) == "Literal" for member in members)
    return Key(
        name=line.target.id,
        owner=owner,
        default=_default(arguments),
        types=types,
        choices=tuple(choice for choice in choices if isinstance(choice, str)) if not is_open else (),
        required=not {"default", "default_factory"} & arguments.keys() and "bool" not in types,
        help=_first_sentence(literal(arguments.get("help"))),
    )


def _field_arguments(value: ast.expr | None) -> dict[str, ast.expr]:
    """The arguments of `field(...)`, with those of its `metadata` among them."""
    if not isinstance(value, ast.Call) or last_name(value) not in _FIELD_FUNCTIONS:
        return {} if value is None else {"default": value}
    arguments = {keyword.arg: keyword.value for keyword in value.keywords if keyword.arg}
    if isinstance(metadata := arguments.get("metadata"), ast.Dict):
        for name, entry in zip(metadata.keys, metadata.values, strict=True):
            arguments.setdefault(str(literal(name)), entry)
    return arguments


def _default(arguments: Mapping[str, ast.expr]) -> Any:
    match arguments.get("default_factory"):
        case ast.Lambda(body=body):
            return literal(body)
        case ast.Name(id="list"):
            return []
        case ast.Name(id="dict"):
            return {}
    return literal(arguments.get("default"))


def _union_members(annotation: ast.expr) -> Iterator[ast.expr]:
    match annotation:
        case ast.Constant(value=str(text)):
            try:
                yield from _union_members(ast.parse(text, mode="eval").body)
            except (SyntaxError, ValueError):
                yield ast.Name("Any")
        case ast.Constant(value=None):
            yield ast.Name("None")
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            yield from _union_members(left)
            yield from _union_members(right)
        case ast.Subscript(slice=inner) if last_name(annotation) in ("Union", "Optional"):
            for member in _elements(inner):
                yield from _union_members(member)
            if last_name(annotation) == "Optional":
                yield ast.Name("None")
        case _:
            yield annotation


def _elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _choices(member: ast.expr, enums: Enums) -> tuple[Any, ...]:
    if isinstance(member, ast.Subscript) and last_name(member) == "Literal":
        return tuple(literal(element) for element in _elements(member.slice))
    return enums.get(last_name(member), ())


def _types(member: ast.expr, enums: Enums) -> list[str]:
    name = last_name(member)
    if choices := _choices(member, enums):
        return ["none" if choice is None else _SCALARS.get(type(choice).__name__, ANY) for choice in choices]
    if name in _MAPPINGS:
        return ["dict"]
    if name in _SEQUENCES:
        item = _types(member.slice, enums) if isinstance(member, ast.Subscript) else []
        return [f"list[{item[0] if len(set(item)) == 1 else ANY}]"]
    return [_SCALARS.get(name, ANY)]


def _first_sentence(text: Any) -> str:
    if not isinstance(text, str):
        return ""
    sentence = " ".join(text.replace("%%", "%").split()).partition(". ")[0].rstrip(".")
    return f"{sentence}." if 0 < len(sentence) <= _HELP_CHARACTERS else ""
