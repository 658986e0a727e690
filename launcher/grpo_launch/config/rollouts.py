"""How a script's completions come about, where that is more than one turn of TRL's own generation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rollouts:
    has_tools: bool = False
    has_environment: bool = False
    is_custom: bool = False  # a rollout_func takes the place of TRL's generation
    tool_names: tuple[str, ...] = ()  # those that can be seen, an environment's methods included

    @property
    def calls_tools(self) -> bool:
        return self.has_tools or self.has_environment
