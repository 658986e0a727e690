"""The ways in which reading text ends early, short of bad input."""

from grpo_launch.facts.text import Obstacle


class UnreadError(Exception):
    """It may be sound, but cannot be read from here. It becomes a skipped check."""


class AbsentError(Exception):
    """It is not on this machine, which is bad input only if the run is."""


class UnloadableError(Exception):
    """The data is there, but `load_dataset` would raise. It becomes a finding."""

    def __init__(self, message: str, *, help: str) -> None:
        super().__init__(message)
        self.obstacle = Obstacle(message, help)
