"""What earlier runs have left: a checkpoint to resume from, and weights that a new run would overwrite."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_launch.config.sharding import Strategy

RESUME_KEY = "resume_from_checkpoint"
ORIGIN_NAME = "grpo_launch.json"  # in a checkpoint's folder


@dataclass(frozen=True)
class Origin:
    """The run that saved a checkpoint."""

    saved_at: float  # unlike a file's time, it survives copying
    ranks: int
    on_each_node: bool = False  # so the folder may hold only one machine's ranks
    slurm_job: str | None = None
    recipe: dict[str, Any] | None = None  # its experiment, as the launcher saw it
    trainer: dict[str, Any] | None = None  # and as the trainer check did


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int = 0
    defect: str | None = None  # why it cannot be resumed from
    strategies: tuple[Strategy, ...] = ()  # those that can load its optimizer; none if it holds only weights
    ranks: int | None = None
    passed_over: tuple["Checkpoint", ...] = ()  # later ones that are half-written
    zero_shards: int = 0  # of the optimizer, in this folder
    origin: Origin | None = None  # None if another launcher saved it


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    models: tuple[Path, ...] = ()  # files of weights outside any checkpoint
    checkpoints: tuple[Checkpoint, ...] = ()  # those with weights, complete or not
    in_use_by: str | None = None
