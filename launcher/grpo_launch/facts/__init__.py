"""What is there, as frozen values. `gather` finds it out; `estimate` and `checks` reason from it."""

from dataclasses import dataclass, field

from grpo_launch.facts.checkpoint import Checkpoint, OutputFolder
from grpo_launch.facts.machine import Machine
from grpo_launch.facts.model import Model
from grpo_launch.facts.rehearsal import CountedMemory, Rehearsal
from grpo_launch.facts.text import Text
from grpo_launch.facts.timings import Timings
from grpo_launch.facts.trial import Overrun, Trial
from grpo_launch.findings import Skipped


@dataclass(frozen=True)
class Facts:
    machine: Machine
    model: Model | None = None
    reward_models: tuple[Model, ...] = ()
    text: Text = Text()
    checkpoint: Checkpoint | None = None  # the one that the run will resume from
    output_folder: OutputFolder | None = None  # None where only the script knows it
    server_answers: bool = False  # a vLLM server already listens at the recipe's loopback address
    locked_gpus: frozenset[int] = frozenset()  # held by other launches, which may not have filled them yet
    overrun: Overrun | None = None
    trials: tuple[Trial, ...] = ()  # of this script on this hardware and these releases, the newest first
    timings: Timings = field(default_factory=Timings)
    skipped: tuple[Skipped, ...] = ()  # what could not be read, and why
    rehearsal: Rehearsal | None = None

    @property
    def counted_memory(self) -> CountedMemory | None:
        """A rehearsal's count, where it replaces the trainer's formulas."""
        return self.rehearsal.count_in_use if self.rehearsal else None
