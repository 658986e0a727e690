"""What the ranks tell the launcher about the training: a line of JSON as it begins, and one for each step."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

METRICS_NAME = "metrics.jsonl"  # in the attempt's folder
_DIVERGED_NAME = ".diverged"
SETTINGS = (
    "fp16", "mask_truncated_completions", "max_completion_length", "multi_objective_aggregation", "reward_weights",
    "scale_rewards",
)  # fmt: skip


@dataclass(frozen=True)
class Begun:
    step: int  # above 0 in a run that resumes
    time: float
    max_steps: int
    settings: dict[str, Any] = field(default_factory=dict)  # the trainer's own values of SETTINGS


@dataclass(frozen=True)
class Stepped:
    step: int
    time: float
    prompts: int  # that were newly answered. A step may train on an earlier one's completions
    metrics: dict[str, float]  # by the trainer's names


@dataclass(frozen=True)
class Diverged:
    step: int
    weight: str  # the name of one that is not finite


def append(attempt: Path, line: Begun | Stepped) -> None:
    with (attempt / METRICS_NAME).open("a", encoding="utf-8") as file:
        file.write(json.dumps(vars(line), default=str) + "\n")


class MetricsReader:
    def __init__(self, attempt: Path) -> None:
        self._path, self._offset = attempt / METRICS_NAME, 0

    def new_lines(self) -> list[Begun | Stepped]:
        """One that is half written waits for the next call. One that a full disk has spoilt is passed over."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
        except OSError:
            return []
        self._offset += len(whole) + len(newline)
        lines: list[Begun | Stepped] = []
        for text in whole.splitlines():
            with suppress(ValueError, TypeError):
                fields = json.loads(text)
                lines.append(Stepped(**fields) if "metrics" in fields else Begun(**fields))
        return lines


def report_divergence(attempt: Path, diverged: Diverged) -> None:
    (attempt / _DIVERGED_NAME).write_text(json.dumps(vars(diverged)))


def read_divergence(attempt: Path) -> Diverged | None:
    try:
        return Diverged(**json.loads((attempt / _DIVERGED_NAME).read_bytes()))
    except (OSError, ValueError):
        return None
