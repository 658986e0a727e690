"""The recipe keys that a release accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import Any

from packaging.version import Version

from grpo_launch.upstream.argument_classes import Classes
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.tables import changes_in, entries_at, releases_in
from grpo_launch.upstream.trainers import TRAINERS, Trainer

KEYED_PACKAGES = ("transformers", "trl")

_BASES = {
    **{trainer.config_name: "TrainingArguments" for trainer in TRAINERS},
    **{trainer.script_arguments_name: "ScriptArguments" for trainer in TRAINERS},
}

_LOG_LEVELS = ("debug", "detail", "info", "warning", "error", "critical", "passive")
_DTYPES = ("auto", "bfloat16", "float16", "float32", "half", "float")  # TRL looks the name up in torch
# Where upstream's code takes more, or less, than its annotation says.
_ALSO_ACCEPTS = {
    "debug": ("none",),
    "deepspeed": ("dict",),
    "accelerator_config": ("dict",),
    "fsdp": ("bool", "list[str]"),
    "lora_target_modules": ("str",),  # "all-linear", or a pattern
    "report_to": ("str", "list[str]"),
    "resume_from_checkpoint": ("bool",),
    "scale_rewards": ("bool",),
}
_ACCEPTS_ONLY = {"include_num_input_tokens_seen": ("bool",)}  # the parser makes `str | bool` a switch
_CHOICES = {
    "dtype": _DTYPES,
    "torch_dtype": _DTYPES,
    "log_level": _LOG_LEVELS,
    "log_level_replica": _LOG_LEVELS,
    "vllm_mode": ("colocate", "server"),
}
# Decided in code rather than in the declaration, which says None.
_DEFAULTS = {
    **{(trainer.config_name, "gradient_checkpointing"): True for trainer in TRAINERS},
    ("TrainingArguments", "optim"): "adamw_torch",
}


@dataclass(frozen=True)
class Absence:
    package: str
    release: Version  # the first that has the key, or the first that no longer has it
    key: Key  # as the nearest release declares it
    is_newer: bool

    def __str__(self) -> str:
        return f"{'arrived' if self.is_newer else 'was removed'} in {self.package} {self.release}"


def keys_for(stack: Stack) -> Mapping[str, Key]:
    """Every key that TRL's own script declares, for this stack's trainer."""
    return _script_keys(stack.versions["transformers"], stack.versions["trl"], stack.trainer)


def classes_for(stack: Stack) -> Classes:
    """The argument dataclasses of this stack's transformers and TRL, as the tables have them."""
    return _classes(stack.versions["transformers"], stack.versions["trl"])


def keys_of_class(name: str, classes: Classes) -> dict[str, Key]:
    """The keys of one of upstream's dataclasses, those that it inherits included."""
    inherited = keys_of_class(_BASES[name], classes) if name in _BASES else {}
    return inherited | {key.name: _as_used(key) for key in classes.get(name, {}).values()}


def keys_of_trls_script(classes: Classes, trainer: Trainer) -> dict[str, Key]:
    return {key.name: key for name in _parsed_for(trainer) for key in keys_of_class(name, classes).values()}


def absence_of(name: str, stack: Stack) -> Absence | None:
    """Why this stack lacks a key that another known release declares for TRL's own script."""
    for package in KEYED_PACKAGES:
        table = f"{package}-keys"
        declared, version = _declarations(table, stack.trainer).get(name), stack.versions[package]
        if not declared or name in keys_for(stack):
            continue
        first, last = min(declared), max(declared)
        if version < first:
            return Absence(package, first, declared[first], is_newer=True)
        if following := [release for release in releases_in(table) if last < release <= version]:
            return Absence(package, following[0], declared[last], is_newer=False)
    return None


@cache
def every_key_name() -> frozenset[str]:
    """Of any known release."""
    changes = (changes for package in KEYED_PACKAGES for _, changes in changes_in(f"{package}-keys"))
    return frozenset(dotted_name.partition(".")[2] for each in changes for dotted_name in each)


def _parsed_for(trainer: Trainer) -> tuple[str, ...]:
    return trainer.script_arguments_name, trainer.config_name, "ModelConfig", "DatasetMixtureConfig"


@cache
def _declarations(table: str, trainer: Trainer) -> Mapping[str, Mapping[Version, Key]]:
    owners = {*_parsed_for(trainer), *_BASES.values()}
    found: dict[str, dict[Version, Key]] = {}
    latest: dict[str, Key] = {}
    for release, changes in changes_in(table):
        for dotted_name, entry in changes.items():
            owner, name = dotted_name.split(".")
            if entry is None:
                latest.pop(dotted_name, None)
            elif owner in owners:
                latest[dotted_name] = _key(name, owner, entry)
        for key in latest.values():
            found.setdefault(key.name, {})[release] = key
    return found


@cache
def _script_keys(transformers: Version, trl: Version, trainer: Trainer) -> Mapping[str, Key]:
    return MappingProxyType(keys_of_trls_script(_classes(transformers, trl), trainer))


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
    if key.name in _ACCEPTS_ONLY:
        key = replace(key, types=_ACCEPTS_ONLY[key.name])
    if key.name in _ALSO_ACCEPTS:
        key = replace(key, types=tuple(dict.fromkeys(key.types + _ALSO_ACCEPTS[key.name])))
    return replace(key, choices=_CHOICES[key.name]) if key.name in _CHOICES else key
