"""What a rank tells the launcher about itself: one small file for each process, rewritten in place."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

RANKS_FOLDER = "ranks"
# Always one whole page, so that rewriting it needs no new space on a full disk.
HEARTBEAT_BYTES = 4096
_MOST_FRAMES = 100  # more never fit


@dataclass
class Heartbeat:
    pid: int
    rank: int | None = None  # None: the only process, or a launcher that has imported TRL
    phase: str = "load"
    step: int = 0  # optimizer steps done
    phases_entered: int = 0  # ranks that are in step have the same count
    progress: int = 0  # grows whenever the rank gets anywhere
    stack: str = ""  # of the main thread when it was last sampled, innermost first
    waits_in: str | None = None  # the tool, environment or rollout_func that it was in at that time
    phase_seconds: dict[str, float] = field(default_factory=dict)  # so far, without the phases within each
    output_dir: str | None = None
    torch_peak_allocated_bytes: int | None = None
    torch_peak_reserved_bytes: int | None = None

    def encoded(self) -> bytes:
        """A stack that is too deep loses its middle: one end says where it is stuck, and the other in whose code."""
        fields, frames = vars(self).copy(), self.stack.splitlines()
        kept = min(len(frames), _MOST_FRAMES) // 2
        while len(text := json.dumps(fields)) > HEARTBEAT_BYTES and kept >= 0:
            fields["stack"] = "\n".join((*frames[:kept], "  ...", *frames[len(frames) - kept :]))
            kept -= 1
        return text.encode().ljust(HEARTBEAT_BYTES)


def heartbeat_path(attempt: Path, pid: int) -> Path:
    return attempt / RANKS_FOLDER / f"{pid}.json"


def read_heartbeats(attempt: Path) -> dict[int, Heartbeat]:
    """By process id. One that is being rewritten just now may be missing."""
    heartbeats = {}
    with suppress(OSError):
        for path in (attempt / RANKS_FOLDER).glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                heartbeat = Heartbeat(**json.loads(path.read_bytes()))
                heartbeats[heartbeat.pid] = heartbeat
    return heartbeats


def of_ranks(heartbeats: dict[int, Heartbeat]) -> list[Heartbeat]:
    """The heartbeats of the processes that train, by rank."""
    ranked = [heartbeat for heartbeat in heartbeats.values() if heartbeat.rank is not None]
    if ranked or not heartbeats:
        return sorted(ranked, key=lambda heartbeat: (heartbeat.rank, heartbeat.pid))
    return [max(heartbeats.values(), key=lambda heartbeat: (heartbeat.phases_entered, heartbeat.pid))]
