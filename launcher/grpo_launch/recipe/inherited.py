"""What the user's accelerate file, DeepSpeed file and launcher flags say. `launch:` overrides it."""

from dataclasses import dataclass

from grpo_launch.recipe.sharding import Sharding


@dataclass(frozen=True)
class Inherited:
    sharding: Sharding | None = None
    num_processes: int | None = None  # over all machines
    num_machines: int | None = None
    gpu_ids: tuple[str, ...] | None = None  # indices or UUIDs, as for CUDA_VISIBLE_DEVICES
    mixed_precision: str | None = None
    # The command names its own launcher, so only another command can change its ranks or its strategy.
    launcher_is_fixed: bool = False
