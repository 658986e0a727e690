"""What is started for a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Command:
    role: Literal["trainer", "server"]
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # only what the launcher sets
    health_url: str | None = None  # a server's: it is ready once this answers


@dataclass(frozen=True)
class Invocation:
    """Everything that one attempt needs. Building it touches nothing, so a dry run can show it."""

    folder: Path
    files: Mapping[str, str]  # text by file name, to be written into `folder`
    commands: tuple[Command, ...]  # in the order they start: a server first


@dataclass(frozen=True)
class Ports:
    """Free ports, taken wherever the user named none."""

    rendezvous: int = 29500
    server: int = 8000
    weight_sync: int = 51216
