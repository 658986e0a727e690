"""The recipe keys that a release accepts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_launch.stack.releases import Stack


@dataclass(frozen=True)
class Key:
    name: str
    owner: str  # the dataclass that declares it
    default: Any = None

    def parse(self, value: Any) -> Any:
        """The value as the user meant it (`"8"` as 8, `no` as "no"). Raises ValueError with the cause."""
        return value


def keys_for(stack: Stack) -> Mapping[str, Key]:
    """Every key that TRL's own GRPO script declares on this stack."""
    raise NotImplementedError
