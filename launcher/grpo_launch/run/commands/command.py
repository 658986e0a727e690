"""What is started for a plan."""

import atexit
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from grpo_launch.config.secret_store import VARIABLE_PREFIX
from grpo_launch.secrets import PLACEHOLDER


@dataclass(frozen=True)
class Command:
    role: Literal["trainer", "server"]
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # only what the launcher sets
    url: str | None = None  # a server's
    # Never shown or saved. Where a secret is an argument, `argv` holds `${NAME}` in its place.
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The recipe file in `argv` and its text, if that holds a `${NAME}` that the script cannot be given as a flag.
    secret_recipe: tuple[str, str] | None = None

    @property
    def real_argv(self) -> tuple[str, ...]:
        """What is executed, for that alone."""
        argv = list(map(self._with_secrets, self.argv))
        if self.secret_recipe:
            shown_path, text = self.secret_recipe
            real_path = Path(self._private_folder.name, Path(shown_path).name)
            real_path.write_text(yaml.safe_dump(self._filled(yaml.safe_load(text)), sort_keys=False), encoding="utf-8")
            argv[argv.index(shown_path)] = str(real_path)
        return tuple(argv)

    @property
    def real_env(self) -> dict[str, str]:
        """What is laid over the launcher's own environment, for that alone."""
        return {**self.secret_env, **self.env}

    @cached_property
    def _private_folder(self) -> "tempfile.TemporaryDirectory[str]":
        """Only its owner can enter it. It is removed as Python exits."""
        folder = tempfile.TemporaryDirectory(prefix="grpo-launch-")
        atexit.register(folder.cleanup)
        return folder

    def _filled(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._filled(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._filled, value))
        return self._with_secrets(value) if isinstance(value, str) else value

    def _with_secrets(self, argument: str) -> str:
        is_json = argument.startswith(('{"', '["'))
        for variable in self.secret_env.keys() & PLACEHOLDER.findall(argument):
            # In a line for a shell, the user's own `${NAME}` is that shell's to expand.
            if variable.startswith(VARIABLE_PREFIX) or is_json or len(argument.split()) == 1:
                secret = self.secret_env[variable]
                argument = argument.replace(f"${{{variable}}}", json.dumps(secret)[1:-1] if is_json else secret)
        return argument


@dataclass(frozen=True)
class Invocation:
    """Everything that one attempt needs. Building it touches nothing, so a dry run can show it."""

    folder: Path
    files: Mapping[str, str]  # text by file name, to be written into `folder`
    commands: tuple[Command, ...]  # in the order they start: a server first
    script_arguments: tuple[str, ...] = ()  # the end of the trainer's command
    stop_point: str | None = None  # a value of STOP_POINT_VARIABLE
    is_one_process: bool = False  # it stands for all the ranks, and has no server and no other machines


@dataclass(frozen=True)
class Ports:
    """Used wherever the user named none. The defaults are upstream's; a launch on one machine locks free ones."""

    rendezvous: int = 29500
    server: int = 8000
    weight_sync: int = 51216
