"""What the user's accelerate file, DeepSpeed file and launcher flags say. `launch:` overrides it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.config.launchers import LaunchCommand
from grpo_launch.config.sharding import Sharding
from grpo_launch.findings import Place, Skipped


@dataclass(frozen=True)
class LauncherConfig:
    sharding: Sharding | None = None
    num_processes: int | None = None  # over all machines
    num_machines: int | None = None
    machine_rank: int = 0
    port: int | None = None  # the rendezvous port, if the user named one; 0 leaves it to their launcher
    gpu_ids: tuple[str, ...] | None = None  # indices or UUIDs, as for CUDA_VISIBLE_DEVICES
    mixed_precision: str | None = None
    # The command names its own launcher, so only another command can change its ranks or its strategy.
    launcher_is_fixed: bool = False
    # The line after `grpo-launch`, without secrets. Empty where adding `--launch.strategy` to it would change nothing.
    typed_line: str = ""

    command: LaunchCommand = field(default_factory=LaunchCommand)  # with a placeholder for each secret
    accelerate: Mapping[str, Any] = field(default_factory=dict)  # the accelerate file, as written
    # Keys of the accelerate file and flags by their own names; those of the DeepSpeed JSON after "deepspeed.".
    places: Mapping[str, Place] = field(default_factory=dict)
    skipped: tuple[Skipped, ...] = ()  # what the command says that could not be read
    # Variables for the run alone. The recipe holds `${NAME}` for them. They must never be shown or saved.
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
