"""What is started for a plan."""

import json
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Literal

from grpo_launch.frozen import frozen
from grpo_launch.secrets import placeholder


@frozen
class Command:
    role: Literal["trainer", "server"]
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # only what the launcher sets
    url: str | None = None  # a server's
    # Never shown or saved. Where a secret is an argument, `argv` holds `${NAME}` in its place.
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def real_argv(self) -> tuple[str, ...]:
        """What is executed, for that alone."""
        return tuple(map(self._with_secrets, self.argv))

    @property
    def real_env(self) -> dict[str, str]:
        """What is laid over the launcher's own environment, for that alone."""
        return {**self.env, **self.secret_env}

    def _with_secrets(self, word: str) -> str:
        is_json = word.startswith(('{"', '["'))
        for variable, secret in self.secret_env.items():
            word = word.replace(placeholder(variable), json.dumps(secret)[1:-1] if is_json else secret)
        return word


@frozen
class Invocation:
    """Everything that one attempt needs. Building it touches nothing, so a dry run can show it."""

    folder: Path
    files: Mapping[str, str]  # text by file name, to be written into `folder`
    commands: tuple[Command, ...]  # in the order they start: a server first
    script_arguments: tuple[str, ...] = ()  # the end of the trainer's command


@frozen
class Ports:
    """Used wherever the user named none. The defaults are upstream's; a launch on one machine claims free ones."""

    rendezvous: int = 29500
    server: int = 8000
    weight_sync: int = 51216
