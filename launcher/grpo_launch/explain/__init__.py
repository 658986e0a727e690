"""A log, anyone's and of any size, to findings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from grpo_launch.errors import InputError
from grpo_launch.explain.attempt import with_the_record, without_judging_the_steps
from grpo_launch.explain.diagnosis import diagnose, failures_in
from grpo_launch.explain.gpu_memory import GpuOverflow, overflow_in
from grpo_launch.explain.reading import blocks_of
from grpo_launch.explain.scan import Evidence, scan
from grpo_launch.explain.signature import Clue, figure
from grpo_launch.explain.signatures.machine import GPU_OVERFLOW
from grpo_launch.findings import Finding
from grpo_launch.learning.history import Training
from grpo_launch.learning.summary import summary
from grpo_launch.report.status import record_summary
from grpo_launch.run.folders import attempt_in, log_path
from grpo_launch.run.record import RECORD_NAME, Ending, read_record
from grpo_launch.units import duration

__all__ = ["Explanation", "GpuOverflow", "explain_log", "explanation_of", "gpu_overflow", "without_judging_the_steps"]

Log = str | Path | BinaryIO


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]
    training: Training | None = None
    summary: tuple[tuple[str, str], ...] = ()


def explain_log(log: Log) -> list[Finding]:
    """The root cause first. Empty for a run that finished without trouble."""
    return _of_a_log(log).findings


def explanation_of(source: Path | BinaryIO) -> Explanation:
    """A log, or the folder of a run of ours. An attempt's log is read with its record."""
    if not isinstance(source, Path):
        return _of_a_log(source)
    folder = attempt_in(source) if source.is_dir() else source.parent
    trainer_log = log_path(folder, "trainer")
    if not (source.is_dir() or (source == trainer_log and (folder / RECORD_NAME).is_file())):
        return _of_a_log(source)
    record = read_record(folder)
    log = log_path(folder, "server") if record.ending in (Ending.SERVER_DIED, Ending.NO_SERVER) else trainer_log
    logged = _of_a_log(log) if log.is_file() else Explanation([])
    findings = with_the_record(logged.findings, record, folder)
    if record.training:
        return Explanation(findings, record.training, tuple(record_summary(record)))
    return replace(logged, findings=findings)


def gpu_overflow(log: Log) -> GpuOverflow | None:
    """The figures of the out-of-memory error that ended a run, if one did."""
    first = next(iter(failures_in(_evidence(log))), None)
    return overflow_in(first) if first and first.signature is GPU_OVERFLOW else None


def _of_a_log(log: Log) -> Explanation:
    evidence = _evidence(log)
    findings = diagnose(evidence, str(log) if isinstance(log, str | Path) else "standard input")
    if (training := evidence.steps.training) is None:
        return Explanation(findings)
    rows = list(summary(training, {}, counted="logged step"))
    if seconds := figure(evidence.clues, Clue.RUNTIME, r"'train_runtime': '?(\d+(?:\.\d+)?(?:e\+\d\d)?)"):
        rows.append(("time", f"{duration(float(seconds))} of training"))
    return Explanation(findings, training, tuple(rows))


def _evidence(log: Log) -> Evidence:
    try:
        if not isinstance(log, str | Path):
            return scan(blocks_of(log))
        with Path(log).open("rb") as stream:
            return scan(blocks_of(stream))
    except OSError as error:
        help = "Name the file that holds the run's standard error, or - to read standard input."
        raise InputError(f"the log {log} cannot be read: {error.strerror or error}", help=help) from None
