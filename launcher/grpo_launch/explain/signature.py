"""How a failure shows in a log, and what was seen of one."""

import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

from grpo_launch.explain.lines import Line
from grpo_launch.explain.tracebacks import Frame, Raised
from grpo_launch.findings import Finding, Rule


class Role(IntEnum):
    """In the order in which they are shown."""

    CAUSE = 0
    ENDING = 1  # how a process ended, or an exception that is not known: the cause, unless one is known
    CAUGHT = 2  # an exception that was printed, but may have been survived
    ECHO = 3  # a process saying that another one failed
    RISK = 4  # stops nothing, so it counts wherever it stands and whatever its log level


class Clue(Enum):
    """Lines that report no fault, but tell what one means. The last of each is kept."""

    ENGINE_START = ("Initializing a V1 LLM engine", "Initializing a V0 LLM engine", "Initializing an LLM engine")
    ENGINE_SPAWNED = ("We must use the `spawn` multiprocessing", "We must use the spawn multiprocessing")
    ENGINE_WENT_ON = ("Starting to load model", "is assigned as ", "Model loading took", "Loading model weights took")
    ENGINE_PROFILE = ("model weights take ",)
    ENGINE_SHARE = (") x gpu_memory_utilization (",)
    KV_TOKENS = ("max_total_num_token", "GPU KV cache size: ")
    KV_TOKEN_BYTES = ("kv one token size: ",)
    THROUGHPUT = ("Avg generation throughput: ",)
    UNDER_TORCHRUN = ("accelerate launch", "Initializing TorchBackend", "Setting OMP_NUM_THREADS environment")
    SERVER = (
        "(APIServer pid=",
        "vLLM API server version",
        "trl/scripts/vllm_serve.py",
        "grpo-launch: the server ended",
    )
    STEP = ("'learning_rate': ",)
    RUNTIME = ("'train_runtime': ",)
    FINISH = ("'train_runtime': ", "Training completed")


@dataclass(frozen=True)
class LogMatch:
    signature: "Signature"
    role: Role
    line: Line
    offset: int
    line_number: int
    text: str  # what its figures are read from: the line, or the exception
    before: bytes = b""  # the log just before it
    chain: tuple[Raised, ...] = ()
    count: int = 1

    @property
    def is_the_runs_own(self) -> bool:
        """For certain. Anything else may be the model's text, or a reward's sandbox running the model's code."""
        return self.line.rank is not None or any(raised.passed_through_the_stack for raised in self.chain)

    def is_a_servers(self, clues: "Clues") -> bool:
        """A job script may have sent the server's output and the trainer's to one log."""
        is_a_trainers = any("trainer" in frame.path.rpartition("/")[2] for each in self.chain for frame in each.frames)
        return Clue.SERVER in clues and self.line.rank is None and not is_a_trainers


@dataclass(frozen=True)
class ClueLine:
    text: str
    offset: int


Clues = Mapping[Clue, ClueLine]


@dataclass(frozen=True, eq=False)
class Signature:
    rule: Rule
    keywords: tuple[str, ...]  # any one of them. Under 15 bytes, one that need not be raised costs a pass over the log
    help: str | None = None
    says: str | None = None  # the message, filled in from `figures`. Without it, the log's own words
    figures: str = ""  # a pattern with named groups
    keys: tuple[str, ...] = ()
    role: Role = Role.CAUSE
    only_raised: bool = False  # healthy runs print these words too, so they count only as a traceback's exception
    only_where: str = ""  # a pattern that the line must match as well
    only_through: str = ""  # a pattern that the traceback's frames must match, written as `path function` in a row
    describe: Callable[[LogMatch, Clues], Finding] | None = None  # where a template is not enough

    def fits(self, text: str, frames: Sequence[Frame] = ()) -> bool:
        if not any(keyword in text for keyword in self.keywords) or not re.search(self.only_where, text):
            return False
        return bool(re.search(self.only_through, " ".join(f"{frame.path} {frame.function}" for frame in frames)))


def deaths_by(number: signal.Signals) -> tuple[str, ...]:
    """How torchrun, twice, and accelerate say that this signal ended a process. grpo-launch uses the first."""
    return (
        f"Signal {number.value} ({number.name})",
        f"failed (exitcode: -{number.value})",
        f"<Signals.{number.name}: {number.value}>",
    )


def figure(clues: Clues, clue: Clue, pattern: str) -> str | None:
    match = re.search(pattern, clues[clue].text) if clue in clues else None
    return match[1] if match else None
