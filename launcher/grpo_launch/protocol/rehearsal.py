"""What the launcher asks of a rehearsal, and the report that comes back."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

REQUEST_NAME = "rehearsal-request.json"  # in the attempt's folder
REPORT_NAME = "rehearsal.json"
TIMED_OUT_NAME = "timed-out.txt"  # the stacks at the time limit; empty unless it was reached
THE_REST = "the rest of the run"  # what a limit that ends a rehearsal leaves out


@dataclass(frozen=True)
class Request:
    ranks: int = 1  # the process is the first, and the others are imagined
    is_sharded: bool = False  # then even one rank joins a process group
    env: Mapping[str, str] = field(default_factory=dict)  # the sharding and precision that a launcher would set
    attends_with_cudnn: bool = False  # the planned GPUs do, so TRL pads for them
    attends_with_flash: bool = True
    completions: Sequence[str] = ()  # the user's own
    checks_trainer: bool = False  # as the real run would
    timeout_seconds: float = 600
    probe_seconds: float = 15  # after this long, no further row is given to the rewards


class Phase(str, Enum):
    SETUP = "setup"  # the script, up to its first step
    GENERATE = "generate"
    REWARD = "reward"
    SCORE = "score"
    BACKWARD = "backward"
    OPTIMIZER_STEP = "optimizer_step"
    LOG = "log"
    EVALUATE = "evaluate"


class Outcome(str, Enum):
    RUNNING = "running"  # also what a process that was killed leaves behind
    FINISHED = "finished"  # every step was taken, which a faulty reward does not prevent
    FAILED = "failed"  # ended by the last of the problems
    CUT_SHORT = "cut_short"  # ended by the last of the limits, which says nothing against the run


class ProblemKind(str, Enum):
    EXCEPTION = "exception"
    TEXT_FOR_MESSAGES = "text_for_messages"  # a list of messages is used as a string
    MESSAGES_FOR_TEXT = "messages_for_text"
    WRONG_COUNT = "wrong_count"
    WRONG_ROLLOUT_COUNT = "wrong_rollout_count"  # the completions are not as many as the prompts
    NOT_NUMBERS = "not_numbers"  # None in place of the list, or a list of other things
    NOT_FINITE = "not_finite"
    ALWAYS_NONE = "always_none"
    CONSTANT = "constant"
    TOOL_EXCEPTION = "tool_exception"  # TRL hands it to the model as the tool's answer
    NO_GRADIENT = "no_gradient"


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    code: str

    @classmethod
    def at(cls, file: str, line: int) -> "Place":
        return cls(file, line, linecache.getline(file, line).strip())


@dataclass(frozen=True)
class Input:
    """Long texts are shortened. Where a batch holds several rows or completions, none is named."""

    row_index: int | None = None  # in the trainer's dataset
    chosen_for: str = ""  # "the longest prompt", "answer is None"
    row: dict[str, str] = field(default_factory=dict)  # the repr of each value
    completion_kind: str | None = None
    completion: str | None = None


@dataclass(frozen=True)
class Problem:
    """Something that the real run would meet as well."""

    kind: ProblemKind
    message: str
    is_fatal: bool  # the run would crash or learn nothing; otherwise it only might be a mistake
    phase: Phase
    function: str | None = None  # the reward or tool
    place: Place | None = None
    input: Input | None = None
    traceback: str = ""


@dataclass(frozen=True)
class Limit:
    """Something that was not rehearsed. It is never a reason to refuse the run."""

    what: str
    why: str
    place: Place | None = None
    traceback: str = ""


EARLY_EXIT = Limit(THE_REST, "the script exited before it called train()")


@dataclass(frozen=True)
class Score:
    reward: str
    completion_kind: str
    values: tuple[float | None, ...]  # one for each row on which it returned; None also stands for NaN and infinity
    failures: int
    seconds_per_completion: float


@dataclass(frozen=True)
class Gradients:
    """Of the optimizer's parameters. Some get none in a healthy run: a vision tower on text, an idle expert."""

    parameters: int
    without_gradient: tuple[str, ...]


@dataclass
class Report:
    """Rewritten whole as the rehearsal goes on, so that a killed one still says what it found and where it was."""

    outcome: Outcome = Outcome.RUNNING
    phase: Phase = Phase.SETUP
    function: str | None = None  # the reward or tool that is being called
    entered_at: float = 0.0  # when it began that phase or call, in seconds since the epoch
    input: Input | None = None  # what the trainer is working on
    steps_done: int = 0
    has_evaluated: bool = False
    trainer: str | None = None
    prompt_tokens: int = 0  # the longest that the trainer scored, with its images and an environment's observation
    scores: list[Score] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    reward_seconds_per_completion: float | None = None  # of all rewards together, in the steps
    gradients: Gradients | None = None
    # Live tensors on one rank in the second step, with the longest row and completions of full length. Empty where a
    # stand-in allocates differently from the real thing.
    peak_bytes: dict[Phase, int] = field(default_factory=dict)
    resting_bytes: int = 0  # of those, what is alive between two steps
    cpu_seconds: float = 0.0
    peak_resident_bytes: int = 0


def read_report(folder: Path) -> Report:
    from pydantic import TypeAdapter

    return TypeAdapter(Report).validate_json((folder / REPORT_NAME).read_bytes())
