"""What the launcher asks of the child, and what comes back: `Splits`, then each split's batches and an empty one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Batch = list[dict[str, Any]]


class HubFiles(NamedTuple):
    commit: str
    sizes: Mapping[str, int]  # in bytes, by name


class Call(NamedTuple):
    """One call of `load_dataset`, and what a mixture keeps of its result."""

    arguments: Mapping[str, Any]
    columns: list[str] | None = None
    fraction: float | None = None
    hub: HubFiles | Literal["unreachable"] | None = None  # None: the files are local


class Request(NamedTuple):
    calls: tuple[Call, ...]
    splits: tuple[str, ...]  # those to read, where they exist
    columns: tuple[str, ...]  # those whose values are wanted; the others come as None
    sample_rows: int  # of a stream that is too large to read
    is_mixture: bool = False
    is_streamed: bool = False
    test_size: Any = None


class Files(NamedTuple):
    """Local files that a call reads. Sent before it loads them."""

    paths: list[str]


class Splits(NamedTuple):
    names: tuple[str, ...]
    are_sampled: bool
    have_shifted_columns: bool


@dataclass(eq=False)
class LoadError(Exception):
    """Raised in the child, and sent in the place of any reply, as the last."""

    kind: Literal["absent", "unread", "damaged", "unloadable"]
    message: str
    help: str = ""
    file: str | None = None
    line: int | None = None


Reply = Files | Splits | Batch | LoadError
