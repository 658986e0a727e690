"""The recipe keys that a release accepts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

from packaging.version import Version

from grpo_launch.stack.key import Key
from grpo_launch.stack.releases import Stack
from grpo_launch.stack.tables import entries_at, releases_in
from grpo_launch.stack.upstream import Classes

__all__ = ["Key", "classes_for", "keys_for", "keys_of_class", "keys_of_trls_script", "releases_with"]

KEYED_PACKAGES = ("transformers", "trl")

_BASES = {"GRPOConfig": "TrainingArguments", "GRPOScriptArguments": "ScriptArguments"}
_PARSED_BY_TRLS_SCRIPT = ("GRPOScriptArguments", "GRPOConfig", "ModelConfig", "DatasetMixtureConfig")

_LOG_LEVELS = ("debug", "detail", "info", "warning", "error", "critical", "passive")
_DTYPES = ("auto", "bfloat16", "float16", "float32", "half", "float")  # TRL looks the name up in torch
# Where upstream's code takes more, or less, than its annotation says.
_ALSO_ACCEPTS = {
    "datasets": ("none",),
    "debug": ("none",),
    "fsdp": ("bool", "list[str]"),
    "lora_target_modules": ("str",),  # "all-linear", or a pattern
    "resume_from_checkpoint": ("bool",),
    "scale_rewards": ("bool",),
}
_CHOICES = {
    "dtype": _DTYPES,
    "torch_dtype": _DTYPES,
    "log_level": _LOG_LEVELS,
    "log_level_replica": _LOG_LEVELS,
    "vllm_mode": ("colocate", "server"),
}
# Decided in code rather than in the declaration, which says None.
_DEFAULTS = {("GRPOConfig", "gradient_checkpointing"): True, ("TrainingArguments", "optim"): "adamw_torch"}


def keys_for(stack: Stack) -> Mapping[str, Key]:
    """Every key that TRL's own GRPO script declares on this stack."""
    return _script_keys(stack.versions["transformers"], stack.versions["trl"])


def classes_for(stack: Stack) -> Classes:
    """The argument dataclasses of this stack's transformers and TRL, as the tables have them."""
    return _classes(stack.versions["transformers"], stack.versions["trl"])


def keys_of_class(name: str, classes: Classes) -> dict[str, Key]:
    """The keys of one of upstream's dataclasses, those that it inherits included."""
    inherited = keys_of_class(_BASES[name], classes) if name in _BASES else {}
    return inherited | {key.name: _as_used(key) for key in classes.get(name, {}).values()}


def keys_of_trls_script(classes: Classes) -> dict[str, Key]:
    return {key.name: key for name in _PARSED_BY_TRLS_SCRIPT for key in keys_of_class(name, classes).values()}


@cache
def releases_with(name: str) -> Mapping[str, tuple[Version, ...]]:
    """The known releases of each package that declare a key for TRL's own script, oldest first."""
    owners = (*_PARSED_BY_TRLS_SCRIPT, *_BASES.values())
    found = {
        package: tuple(
            release
            for release in releases_in(f"{package}-keys")
            if any(f"{owner}.{name}" in entries_at(f"{package}-keys", release) for owner in owners)
        )
        for package in KEYED_PACKAGES
    }
    return {package: releases for package, releases in found.items() if releases}


@cache
def _script_keys(transformers: Version, trl: Version) -> Mapping[str, Key]:
    return MappingProxyType(keys_of_trls_script(_classes(transformers, trl)))


@cache
def _classes(*versions: Version) -> Classes:
    classes: dict[str, dict[str, Key]] = {}
    for package, version in zip(KEYED_PACKAGES, versions, strict=True):
        for dotted_name, entry in entries_at(f"{package}-keys", version).items():
            owner, name = dotted_name.split(".")
            classes.setdefault(owner, {})[name] = _key(name, owner, entry)
    return classes


def _key(name: str, owner: str, entry: Mapping[str, Any]) -> Key:
    return Key(name, owner, **{**entry, "types": tuple(entry["types"]), "choices": tuple(entry.get("choices", ()))})


def _as_used(key: Key) -> Key:
    if key.default is None and (key.owner, key.name) in _DEFAULTS:
        key = replace(key, default=_DEFAULTS[key.owner, key.name])
    if key.name in _ALSO_ACCEPTS:
        key = replace(key, types=tuple(dict.fromkeys(key.types + _ALSO_ACCEPTS[key.name])))
    return replace(key, choices=_CHOICES[key.name]) if key.name in _CHOICES else key
