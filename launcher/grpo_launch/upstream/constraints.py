"""A rule by which a constructor of upstream's rejects settings. The rules are in each package's settings.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.upstream.releases import VersionRange

Lookup = Callable[[str], Any]  # the value that the script will see for a key; None if it has no such key
_ALWAYS = VersionRange("trl")


@dataclass(frozen=True)
class Constraint:
    keys: tuple[str, ...]  # it can only be broken if the first of them is written
    is_broken: Callable[[Lookup], object]
    message: str
    help: str
    versions: VersionRange = _ALWAYS
    suggests: Mapping[str, Any] = field(default_factory=dict)


def corrects_sampling(value: Lookup) -> bool:
    return bool(value("use_vllm") and value("vllm_importance_sampling_correction"))


def mapping_of(value: Lookup, name: str) -> Mapping[str, Any]:
    found = value(name)
    return found if isinstance(found, Mapping) else {}
