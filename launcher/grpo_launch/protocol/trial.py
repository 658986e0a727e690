"""What each rank reports at the end of a trial."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class RankTrial:
    step_seconds: list[float]  # of the steps after the first, which warms up
    phase_seconds: dict[str, float]  # in those steps together
    prompt_tokens: int | None  # the longest. None: the trainer's batches do not tell
    completion_tokens: int | None  # of the narrowest micro-batch
    limits: list[str]

    def write(self, attempt: Path, rank: int) -> None:
        (attempt / f"trial-{rank}.json").write_text(json.dumps(asdict(self)))


def read_rank_trials(attempt: Path) -> list[RankTrial]:
    return [RankTrial(**json.loads(file.read_bytes())) for file in sorted(attempt.glob("trial-*.json"))]
