"""What the user typed, before any file is opened."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.config.flags import Flag
from grpo_launch.config.launchers import LaunchCommand


@dataclass(frozen=True)
class Request:
    """`Request("recipe.yaml")` and `Request({"model_name_or_path": ...})` are whole requests."""

    # None: the command names the script, and its recipe too if it has one.
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = field(default=None, repr=False)
    overrides: tuple[Flag, ...] = field(default=(), repr=False)  # `--KEY VALUE`; nested keys are dotted
    command: LaunchCommand = field(default_factory=LaunchCommand, repr=False)
    argv: tuple[str, ...] = field(default=(), repr=False)  # the whole line after `grpo-launch`, if there was one
