"""What the launcher tells its ranks about the output folder, which only they know for certain."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

OUTPUT_RULES_NAME = "output-rules.json"  # in the attempt's folder


@dataclass(frozen=True)
class OutputRules:
    started_at: float  # of the launch: what was saved since is its own
    may_overwrite: bool
    may_share: bool  # with a launch that is still running
    locked_folder: str | None  # by the launcher, resolved
    lock_is_beside: bool
    lock_wait_seconds: float
    experiment: dict[str, Any]  # the recipe's, to be kept with each checkpoint

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def read_output_rules(folder: Path) -> OutputRules | None:
    """None for an attempt that keeps nothing."""
    file = folder / OUTPUT_RULES_NAME
    return OutputRules(**json.loads(file.read_bytes())) if file.exists() else None
