"""What is there, as frozen values. `probe` finds it out; `memory` and `checks` reason from it."""

from dataclasses import dataclass

from grpo_launch.facts.machine import Machine
from grpo_launch.facts.model import Model
from grpo_launch.facts.text import Text
from grpo_launch.findings import Skipped


@dataclass(frozen=True)
class Facts:
    machine: Machine
    model: Model | None = None
    reward_models: tuple[Model, ...] = ()
    text: Text = Text()
    skipped: tuple[Skipped, ...] = ()  # what could not be read, and why
