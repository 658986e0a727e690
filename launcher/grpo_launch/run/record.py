"""The record that an attempt leaves: how it ended, and what it measured beside what was planned."""

import json
from datetime import datetime
from enum import Enum
from pathlib import Path

from pydantic import BaseModel, ValidationError

from grpo_launch.errors import InputError
from grpo_launch.findings import Finding, Place, Rule, Severity
from grpo_launch.learning.history import Training

FORMAT_VERSION = 1  # raised only when a field changes its meaning; fields may be added without
RECORD_NAME = "record.json"
PLAN_NAME = "plan.json"


class Ending(str, Enum):
    RUNNING = "running"  # or the launcher was killed
    FINISHED = "finished"
    FAILED = "failed"
    REFUSED = "refused"
    SIGNALLED = "signalled"
    TIME_LIMIT = "time-limit"
    HUNG = "hung"
    SERVER_DIED = "server-died"
    NO_SERVER = "no-server"
    OTHER_MACHINE_ENDED = "other-machine-ended"
    NO_LEARNING = "no-learning"
    DIVERGED = "diverged"


ENDING_SENTENCES = {
    Ending.RUNNING: "the run has not ended",
    Ending.FINISHED: "the run has finished",
    Ending.FAILED: "the run has failed",
    Ending.REFUSED: "the run was refused",
    Ending.SIGNALLED: "the run was stopped by a signal",
    Ending.TIME_LIMIT: "the run was stopped before the job's time limit",
    Ending.HUNG: "the run was stopped because it hung",
    Ending.SERVER_DIED: "the run was stopped because its server died",
    Ending.NO_SERVER: "the run did not start",
    Ending.OTHER_MACHINE_ENDED: "the run was stopped because it ended on another machine",
    Ending.NO_LEARNING: "the run was stopped because it learned nothing",
    Ending.DIVERGED: "the run was stopped because it diverged",
}


class GpuRecord(BaseModel):
    index: int
    name: str
    role: str
    total_bytes: int
    free_bytes: int  # before the run
    planned_peak_bytes: int
    measured_peak_bytes: int | None = None  # sampled, so a lower bound
    series: list[tuple[float, int]] = []  # seconds since the start, and the most bytes used until the next entry


class RankRecord(BaseModel):
    rank: int
    phase: str  # the last one, or the one that failed
    step: int
    phase_seconds: dict[str, float] = {}  # the total in each phase, without the phases within it
    torch_peak_allocated_bytes: int | None = None
    torch_peak_reserved_bytes: int | None = None


class FindingRecord(BaseModel):
    code: str
    severity: str
    message: str
    help: str
    notes: list[str] = []

    def as_finding(self, place: Place | None = None) -> Finding:
        severity = next((each for each in Severity if each.value == self.severity), Severity.WARNING)
        rule = Rule(self.code, severity, cause=self.message, fix=self.help)
        return rule.found(self.message, notes=self.notes, place=place)


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    ending: Ending = Ending.RUNNING
    exit_status: int | None = None
    started_at: datetime
    ended_at: datetime | None = None
    written_at: datetime | None = None
    host: str
    versions: dict[str, str]
    output_dir: str | None = None
    resumed_from: str | None = None
    findings: list[FindingRecord] = []  # what came up after the plan, the cause of a failure first
    gpus: list[GpuRecord] = []
    ranks: list[RankRecord] = []
    training: Training | None = None


def read_record(path: Path) -> Record:
    """From an attempt's folder, or from the file itself. Fields that a later release has added are passed over."""
    file = path / RECORD_NAME if path.is_dir() else path
    place, help = Place(str(file)), "Name an attempt's folder, such as OUTPUT_DIR/_launch/001."
    try:
        content = json.loads(file.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            message = f"this record has format {version}, and this release reads up to {FORMAT_VERSION}"
            raise InputError(message, help="Upgrade grpo-launch.", place=place)
        return Record.model_validate(content)
    except OSError as error:
        raise InputError(f"cannot read the run record: {error.strerror}", help=help, place=place) from error
    except (ValidationError, ValueError, RecursionError) as error:
        raise InputError("this is not a run record", help=help, place=place) from error
