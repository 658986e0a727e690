"""What the checks, the readers and `explain` report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

COMMAND_MARK = "\n$ "  # in a finding's help, before a command to paste


class Severity(str, Enum):
    ERROR = "error"  # would crash, hang, or train something other than what was written
    WARNING = "warning"  # a real risk or a large waste
    NOTE = "note"  # a common choice that has a cost


class Dependency(str, Enum):
    """Something that a recipe states, but that the user's script may decide for itself."""

    SETTINGS = "settings"
    MODEL = "model"
    TOKENIZER = "tokenizer"
    DATA = "data"
    LORA = "lora"
    ENGINE = "engine"


@dataclass(frozen=True)
class Place:
    """Where the user wrote something: a line of a file, or "command line"."""

    source: str
    line: int | None = None
    text: str | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Change:
    """Edits that belong together. Nested keys are dotted (`launch.strategy`, `env.NAME`)."""

    reason: str
    sets: Mapping[str, Any] = field(default_factory=dict)
    removes: tuple[str, ...] = ()

    @classmethod
    def to(cls, values: Mapping[str, Any], reason: str) -> "Change":
        """None removes its key."""
        sets = {key: value for key, value in values.items() if value is not None}
        return cls(reason, sets, tuple(key for key in values if key not in sets))


@dataclass(frozen=True)
class Workaround:
    """A way around a known upstream fault. It changes no key, so it applies under `--fix none` too."""

    description: str
    env: Mapping[str, str] = field(default_factory=dict)
    patch: str | None = None  # a name in `worker.workarounds`


@dataclass(frozen=True)
class Finding:
    rule: "Rule"
    severity: Severity
    message: str
    help: str
    keys: tuple[str, ...] = ()  # as written; the first that has a place is pointed at
    notes: tuple[str, ...] = ()
    place: Place | None = None
    correction: Change | None = None  # safe: keeps what is learned
    suggestion: Change | None = None  # changes the experiment: taken only under `--fix all`
    workaround: Workaround | None = None
    fixed_by: tuple[Change, ...] = ()  # set by the planner once the finding is gone from the job that runs
    is_measured: bool = False  # by a trial, although its rule is one that is estimated

    @property
    def code(self) -> str:
        return self.rule.code

    @property
    def blocks(self) -> bool:
        return self.severity is Severity.ERROR and not self.fixed_by


@dataclass(frozen=True)
class Rule:
    """One way in which a run goes wrong. Declared beside its check; the findings page is generated from these."""

    code: str  # stable: scripts and `--ignore` depend on it
    severity: Severity
    cause: str
    fix: str
    depends_on: tuple[Dependency, ...] = ()  # if the script overrides one, the finding only warns
    estimated: bool = False  # rests on the memory model, so a refusal mentions `--ignore`

    def found(
        self,
        message: str,
        *,
        help: str | None = None,
        keys: Iterable[str] = (),
        notes: Iterable[str] = (),
        severity: Severity | None = None,
        place: Place | None = None,
        correction: Change | None = None,
        suggestion: Change | None = None,
        workaround: Workaround | None = None,
    ) -> Finding:
        return Finding(
            rule=self,
            severity=severity or self.severity,
            message=message,
            help=help or self.fix,
            keys=tuple(keys),
            notes=tuple(notes),
            place=place,
            correction=correction,
            suggestion=suggestion,
            workaround=workaround,
        )


@dataclass(frozen=True)
class Skipped:
    """Something that could not be checked, and so must not be taken as passed."""

    check: str
    reason: str


WAITS_FOR_THE_TRAINER = "checked when the script builds its trainer"


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Errors that stand come before those that were corrected."""
    severities = list(Severity)
    return sorted(findings, key=lambda finding: (severities.index(finding.severity), not finding.blocks))
