"""The JSON Schema of a recipe, so that an editor checks and completes it as it is typed."""

from collections.abc import Mapping
from typing import Any

from grpo_launch.config.launch import TOP_LEVEL_KEYS, Launch
from grpo_launch.upstream.key import ANY, Key
from grpo_launch.upstream.releases import Stack

Schema = dict[str, Any]

_JSON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string", "dict": "object"}
# Editors read YAML 1.2 and TRL reads 1.1, so one takes `1e-6` for text and the other `yes`. TRL converts both.
_AS_TEXT = {
    "bool": "[Tt]rue|[Ff]alse|[Yy]es|[Nn]o|TRUE|FALSE|YES|NO",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|inf",
    "dict": r"\{[\s\S]*\}\s*",
}
_HAS_A_SCRIPT = {
    "required": ["launch"],
    "properties": {"launch": {"type": "object", "required": ["script"], "properties": {"script": {"type": "string"}}}},
}


def recipe_schema(keys: Mapping[str, Key], stack: Stack) -> Schema:
    launch = Launch.model_json_schema()
    properties = {
        "launch": {**launch, "type": ["object", "null"], "description": "The settings of grpo-launch itself."},
        "env": {"type": ["object", "null"], "description": "Environment variables, set in every rank."},
        "accelerate_config": {"type": "string", "description": "An accelerate file, or the name of one of TRL's."},
        **{name: launch["properties"][name] for name in TOP_LEVEL_KEYS},
        **{name: _key_schema(key) for name, key in sorted(keys.items())},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the newest that editors commonly understand
        "title": f"GRPO recipe for {stack.label('trl')} and {stack.label('transformers')}",
        "type": "object",
        "properties": properties,
        "if": _HAS_A_SCRIPT,  # which may declare keys of its own
        "else": {"properties": dict.fromkeys(properties, True), "additionalProperties": False},
    }


def _key_schema(key: Key) -> Schema:
    schema: Schema = {"description": key.help} if key.help else {}
    if key.default is not None:
        schema["default"] = key.default
    if ANY in key.types:
        return schema
    forms = [form for kind in key.types if kind != "none" for form in _forms(kind, key.choices)]
    if _may_be_empty(key):
        forms.append({"type": "null"})
    return {**schema, **(forms[0] if len(forms) == 1 else {"anyOf": forms})}


def _forms(kind: str, choices: tuple[Any, ...]) -> list[Schema]:
    if kind == ANY:
        return [{}]
    if kind.startswith("list["):
        return [{"type": "array", "items": {"anyOf": _forms(kind[5:-1], choices)}}]
    if kind == "str" and choices:
        return [{"enum": list(choices)}]
    as_text = [{"type": "string", "pattern": f"^({_AS_TEXT[kind]})$"}] if kind in _AS_TEXT else []
    return [{"type": _JSON_TYPES[kind]}, *as_text]


def _may_be_empty(key: Key) -> bool:
    try:
        key.parse(None)
    except ValueError:
        return False
    return True
