"""Keeping an attempt's record up to date, and summing it up for the user."""

import platform
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from grpo_launch.disk import write_atomically
from grpo_launch.findings import Finding
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.heartbeat import of_ranks, read_heartbeats
from grpo_launch.protocol.output_lock import take_lock
from grpo_launch.run.learning import LearningWatch
from grpo_launch.run.meter import Meter
from grpo_launch.run.record import RECORD_NAME, Ending, FindingRecord, GpuRecord, RankRecord, Record
from grpo_launch.run.trainer_check import read_check_report
from grpo_launch.secrets import redact
from grpo_launch.units import gib

REFRESH_SECONDS = 15.0  # for `status`, and so that a launcher which is killed still leaves its measurements
_LEAST_REFRESH_SECONDS = 3.0  # after a step or a finding
_RESERVED_BYTES = 2**19
_LOCK_WAIT_SECONDS = 10.0  # `status` holds the lock for a moment, to see whether it is free


class Recorder:
    def __init__(
        self, plan: Plan, folder: Path, meter: Meter, learning: LearningWatch, resumed_from: str | None
    ) -> None:
        """Writes the first record, and raises OSError if it cannot."""
        self._folder, self._meter, self._learning = folder, meter, learning
        self._lock = take_lock(folder, _LOCK_WAIT_SECONDS)  # it ends with this process, which tells `status` of a kill
        self.record = Record(
            started_at=datetime.now(timezone.utc),
            host=socket.gethostname(),
            versions=_versions(plan),
            output_dir=plan.job.settings.output_dir,
            resumed_from=resumed_from,
            gpus=list(_planned_gpus(plan)),
        )
        self._write()
        # Room for the last record, given back when it is due: a run often ends because its disk is full.
        self._reserve = folder / ".reserved"
        with suppress(OSError):
            self._reserve.write_bytes(bytes(_RESERVED_BYTES))

    def measure(self) -> None:
        self._meter.sample()
        has_news = self._news() != self._news_written
        if time.monotonic() - self._written_at > (_LEAST_REFRESH_SECONDS if has_news else REFRESH_SECONDS):
            with suppress(OSError):
                self._write()

    def add(self, finding: Finding) -> None:
        self.record.findings.append(_recorded(finding))

    def finish(self, ending: Ending, exit_status: int, findings: Iterable[Finding]) -> None:
        """Raises OSError if the record cannot be written. `record` is complete either way."""
        record = self.record
        record.ending, record.exit_status, record.ended_at = ending, int(exit_status), datetime.now(timezone.utc)
        record.findings = list(map(_recorded, findings))
        with suppress(OSError):
            self._reserve.unlink()
        try:
            self._write()
        finally:
            if self._lock:
                self._lock.close()

    def _news(self) -> tuple[int, int]:
        return self._learning.lines_read, len(self.record.findings)

    def _planned_by_the_trainer_check(self) -> Iterator[GpuRecord]:
        """That plan is made from the script's real model and data, so it replaces the first."""
        check = read_check_report(self._folder)
        for gpu in check.plan.get("gpus", ()) if check else ():
            yield GpuRecord.model_validate({**gpu, "planned_peak_bytes": gpu["peak_bytes"]})

    def _write(self) -> None:
        self._written_at, self._news_written = time.monotonic(), self._news()
        self.record.written_at, self.record.training = datetime.now(timezone.utc), self._learning.training
        gpus = {gpu.index: gpu for gpu in (*self.record.gpus, *self._planned_by_the_trainer_check())}
        self.record.gpus = [gpus[index] for index in sorted(gpus)]
        for gpu in self.record.gpus:
            gpu.measured_peak_bytes, gpu.series = self._meter.peak_bytes(gpu.index), self._meter.series(gpu.index)
        heartbeats = of_ranks(read_heartbeats(self._folder))
        self.record.ranks = [
            RankRecord.model_validate({**vars(heartbeat), "rank": heartbeat.rank or 0}) for heartbeat in heartbeats
        ]
        self.record.output_dir = next(
            (heartbeat.output_dir for heartbeat in heartbeats if heartbeat.output_dir), self.record.output_dir
        )
        write_atomically(self._folder / RECORD_NAME, self.record.model_dump_json() + "\n")


def peaks_beside_the_plan(record: Record) -> Iterator[str]:
    for gpu in record.gpus:
        if gpu.measured_peak_bytes is not None:
            measured, planned = gib(gpu.measured_peak_bytes), gib(gpu.planned_peak_bytes)
            yield f"GPU {gpu.index} ({gpu.role}): measured peak {measured}, planned {planned}"


def _recorded(finding: Finding) -> FindingRecord:
    return FindingRecord(
        code=finding.code,
        severity=finding.severity.value,
        message=redact(finding.message),
        help=redact(finding.help),
        notes=list(map(redact, finding.notes)),
    )


def _planned_gpus(plan: Plan) -> Iterator[GpuRecord]:
    for budget in plan.budget.gpus if plan.budget else ():
        for gpu in budget.gpus:
            yield GpuRecord(
                index=gpu.index,
                name=gpu.name,
                role=budget.role.value,
                total_bytes=gpu.total_bytes,
                free_bytes=gpu.free_bytes,
                planned_peak_bytes=budget.peak_bytes,
            )


def _versions(plan: Plan) -> dict[str, str]:
    versions = {"python": platform.python_version(), **plan.facts.machine.packages}
    with suppress(PackageNotFoundError):
        versions["grpo-launch"] = version("grpo-launch")
    return versions
