"""The exceptions that reach the user, and the exit statuses of the contract."""

from dataclasses import replace
from enum import IntEnum

from grpo_launch.findings import Finding, Place, Rule, Severity
from grpo_launch.secrets import redact

SIGNAL_BASE = 128  # an end by signal N has the status 128 + N


class ExitStatus(IntEnum):
    OK = 0
    STOPPED = 1  # a run that we stopped
    INVALID = 2  # input that cannot be read
    REFUSED = 3


UNREADABLE_INPUT = Rule(
    "unreadable-input",
    Severity.ERROR,
    cause="A file, a model or a flag cannot be read, so nothing can be planned.",
    fix="The message names the place and the cause.",
)


class LaunchError(Exception):
    """Base of every error that is the user's to fix. It is shown as a finding, never as a traceback."""

    exit_status = ExitStatus.INVALID

    def __init__(self, finding: Finding) -> None:
        finding = replace(finding, message=redact(finding.message), help=redact(finding.help))
        where = f"{finding.place}: " if finding.place else ""
        super().__init__(f"{where}{finding.message}\n{finding.help}")
        self.finding = finding


class InputError(LaunchError):
    """Input that cannot be read: a missing file or model, broken YAML, a bad flag."""

    def __init__(self, message: str, *, help: str, place: Place | None = None, keys: tuple[str, ...] = ()) -> None:
        super().__init__(UNREADABLE_INPUT.found(message, help=help, place=place, keys=keys))


class BadValueError(LaunchError):
    """A readable file whose keys or values are too wrong to plan from."""

    exit_status = ExitStatus.REFUSED
