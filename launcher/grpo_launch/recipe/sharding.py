"""How the trainer's model states are spread over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from grpo_launch.recipe.launch import Launch, Offload


class Strategy(str, Enum):
    DDP = "ddp"  # one process too
    ZERO1 = "zero1"
    ZERO2 = "zero2"
    ZERO3 = "zero3"
    FSDP1 = "fsdp1"  # only ever read from the user's files
    FSDP2 = "fsdp2"

    @property
    def is_deepspeed(self) -> bool:
        return self in (Strategy.ZERO1, Strategy.ZERO2, Strategy.ZERO3)

    @property
    def is_fsdp(self) -> bool:
        return self in (Strategy.FSDP1, Strategy.FSDP2)


@dataclass(frozen=True)
class Sharding:
    strategy: Strategy = Strategy.DDP
    offload: Offload = "none"
    # DeepSpeed's JSON as it will run, with "auto" unresolved. A missing key takes DeepSpeed's own default.
    deepspeed: Mapping[str, Any] = field(default_factory=dict)
    # accelerate's `fsdp_config`, by its own key names.
    fsdp: Mapping[str, Any] = field(default_factory=dict)


def resolve_sharding(launch: Launch, inherited: Sharding | None) -> Sharding:
    """The sharding that runs: `launch:` over what the user's files and flags chose."""
    base = inherited or Sharding()
    return Sharding(Strategy(launch.strategy or base.strategy), launch.offload or base.offload)
