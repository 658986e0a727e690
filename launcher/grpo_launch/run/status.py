"""Looking at a run from outside: from another terminal, or from a machine that only shares its files."""

import json
import socket
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from grpo_launch.protocol.output_lock import lock_holder, was_locked
from grpo_launch.report.status import Status, TimeLeft
from grpo_launch.run.record import PLAN_NAME, RECORD_NAME, Ending, Record, read_record
from grpo_launch.run.recorder import REFRESH_SECONDS

_MOST_SILENCE_SECONDS = 120.0  # NFS may show a file as it was a minute ago


def read_status(folder: Path, now: datetime | None = None) -> Status:
    """`folder` is an attempt's. Writes nothing."""
    now = now or datetime.now(timezone.utc)
    is_held = lock_holder(folder) is not None  # first, since the launcher lets go only after its last record
    record = read_record(folder)
    heard_at = record.written_at or datetime.fromtimestamp((folder / RECORD_NAME).stat().st_mtime, timezone.utc)
    # Some file systems keep their locks to one machine, so a free one proves nothing elsewhere.
    has_let_go = record.host == socket.gethostname() and was_locked(folder)
    is_silent = now.timestamp() - heard_at.timestamp() > _MOST_SILENCE_SECONDS
    is_lost = record.ending is Ending.RUNNING and not is_held and (has_let_go or is_silent)
    is_going = record.ending is Ending.RUNNING and not is_lost
    return Status(folder, record, now, heard_at, is_lost, _time_left(folder, record, now) if is_going else None)


def _time_left(folder: Path, record: Record, now: datetime) -> TimeLeft | None:
    training = record.training
    if training and training.max_steps and training.seconds_per_step and training.stepped_at:
        # A step that takes longer than usual brings the end no nearer.
        since_seconds = min(max(now.timestamp() - training.stepped_at, 0), training.seconds_per_step + REFRESH_SECONDS)
        seconds = (training.max_steps - training.step) * training.seconds_per_step - since_seconds
        return TimeLeft(max(seconds, 0), "measured")
    with suppress(OSError, ValueError, LookupError, TypeError):  # a plan may have no time, or no number of steps
        planned = json.loads((folder / PLAN_NAME).read_bytes())["time"]
        steps = training.max_steps - training.step if training and training.max_steps else planned["steps"]
        return TimeLeft(steps * float(planned["seconds_per_step"]["expected"]), "estimated")
    return None
