"""A checkpoint that a run will resume from."""

from pathlib import Path

from grpo_launch.frozen import frozen
from grpo_launch.recipe.sharding import Strategy

RESUME_KEY = "resume_from_checkpoint"


@frozen
class Checkpoint:
    path: Path
    step: int = 0
    defect: str | None = None  # why it cannot be resumed from
    strategies: tuple[Strategy, ...] = ()  # those that can load its optimizer; none if it holds only weights
    ranks: int | None = None
    passed_over: tuple["Checkpoint", ...] = ()  # later ones that are half-written
