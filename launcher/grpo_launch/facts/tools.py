"""What a script's live tools and environments show."""

from dataclasses import dataclass
from enum import Enum

from grpo_launch.findings import Place


class Culprit(str, Enum):
    TEMPLATE = "template"
    TOOL = "tool"
    ENVIRONMENT = "environment"


@dataclass(frozen=True)
class ToolFault:
    """Something that TRL raises an exception for, in its constructor or at the first generation."""

    culprit: Culprit
    message: str
    place: Place | None = None


@dataclass(frozen=True)
class ToolUse:
    faults: tuple[ToolFault, ...] = ()
    preamble_tokens: int = 0  # of an empty prompt, with the schemas of the tools that were seen
    prompts_are_whole: bool = True  # False: an environment may add to them what was not measured on every row
    observation_tokens: int | None = None  # the longest first observation that was seen
    observed_rows: int = 0
