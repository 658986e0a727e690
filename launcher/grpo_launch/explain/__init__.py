"""A log, anyone's and of any size, to findings."""

from pathlib import Path
from typing import BinaryIO

from grpo_launch.errors import InputError
from grpo_launch.explain.attempt import with_the_record, without_judging_the_steps
from grpo_launch.explain.diagnosis import diagnose, failures_in
from grpo_launch.explain.gpu_memory import GpuOverflow, overflow_in
from grpo_launch.explain.reading import blocks_of
from grpo_launch.explain.scan import Evidence, scan
from grpo_launch.explain.signatures.machine import GPU_OVERFLOW
from grpo_launch.findings import Finding
from grpo_launch.run.folders import attempt_in, log_path
from grpo_launch.run.record import RECORD_NAME, Ending, read_record

__all__ = ["GpuOverflow", "explain_log", "explain_path", "gpu_overflow", "without_judging_the_steps"]

Log = str | Path | BinaryIO


def explain_log(log: Log) -> list[Finding]:
    """The root cause first. Empty for a run that finished without trouble."""
    return diagnose(_evidence(log), str(log) if isinstance(log, str | Path) else "standard input")


def explain_path(path: Path) -> list[Finding]:
    """A log, or the folder of a run of ours. An attempt's log is read with its record."""
    folder = attempt_in(path) if path.is_dir() else path.parent
    trainer_log = log_path(folder, "trainer")
    if not (path.is_dir() or (path == trainer_log and (folder / RECORD_NAME).is_file())):
        return explain_log(path)
    record = read_record(folder)
    log = log_path(folder, "server") if record.ending in (Ending.SERVER_DIED, Ending.NO_SERVER) else trainer_log
    return with_the_record(explain_log(log) if log.is_file() else [], record, folder)


def gpu_overflow(log: Log) -> GpuOverflow | None:
    """The figures of the out-of-memory error that ended a run, if one did."""
    first = next(iter(failures_in(_evidence(log))), None)
    return overflow_in(first) if first and first.signature is GPU_OVERFLOW else None


def _evidence(log: Log) -> Evidence:
    try:
        if not isinstance(log, str | Path):
            return scan(blocks_of(log))
        with Path(log).open("rb") as stream:
            return scan(blocks_of(stream))
    except OSError as error:
        help = "Name the file that holds the run's standard error, or - to read standard input."
        raise InputError(f"the log {log} cannot be read: {error.strerror or error}", help=help) from None
