"""Running cases one by one, each in processes of its own, inside one time budget."""

import importlib.util
import os
import re
import select
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grpo_launch.run.supervise.tree import Tree

from .probes import FOLDER_VARIABLE, readings_in

_SAMPLE_SECONDS = 0.05
_EXCEPTION = re.compile(r"\b([A-Z][A-Za-z]*(?:Error|Exception)):")


class SkipError(Exception):
    """The case cannot run here. The message goes into the report."""


@dataclass(frozen=True)
class Figure:
    name: str
    planned: int
    measured: int | None
    unit: str = "bytes"


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    figures: Callable[[dict], Iterable[Figure]]  # from the probes' readings, which may be incomplete
    env: Mapping[str, str] = field(default_factory=dict)
    setting: Mapping[str, object] = field(default_factory=dict)  # what is needed to plan it again
    sample: Callable[[], None] = lambda: None  # called often while it runs


@dataclass(frozen=True)
class Case:
    name: str
    needs: tuple[str, ...]  # modules
    usual_seconds: float  # with less left it is not started, and a quicker case gets the time
    prepare: Callable[[Path], Command]


@dataclass
class Result:
    case: str
    status: str  # measured, skipped or failed
    reason: str = ""  # only our own words and the names of exceptions: a log's text may hold paths
    seconds: float = 0.0
    figures: list[Figure] = field(default_factory=list)
    readings: dict = field(default_factory=dict)
    setting: Mapping[str, object] = field(default_factory=dict)


def missing(modules):
    return [name for name in modules if importlib.util.find_spec(name) is None]


def run_cases(cases, scratch, budget_seconds, case_seconds, clock=time.monotonic):
    """Yields each case's result and output as it ends. No failure stops the others."""
    deadline = clock() + budget_seconds
    for case in cases:
        started, output = clock(), bytearray()
        try:
            if absent := missing(case.needs):
                raise SkipError(f"not installed: {', '.join(absent)}")
            if deadline - started < case.usual_seconds:
                raise SkipError(f"too little time is left: run it with --only {case.name}")
            result = _run(case, scratch / case.name, output, min(deadline, started + case_seconds), clock)
        except SkipError as skip:
            result = Result(case.name, "skipped", str(skip))
        except Exception as error:
            output += traceback.format_exc().encode()
            result = Result(case.name, "failed", f"{type(error).__name__} in the check itself")
        result.seconds = round(clock() - started, 1)
        yield result, output.decode(errors="replace")


def _run(case, folder, output, stop_at, clock):
    folder.mkdir()
    command = case.prepare(folder)
    tree = Tree(command.argv, {**os.environ, **command.env, FOLDER_VARIABLE: str(folder)})
    pipes, is_late = [tree.stdout, tree.stderr], False
    with tree.stdout, tree.stderr:
        while pipes or not tree.is_gone:
            for pipe in select.select(pipes, [], [], _SAMPLE_SECONDS)[0]:
                if chunk := pipe.read(2**16):
                    output += chunk
                else:
                    pipes.remove(pipe)
            command.sample()
            tree.poll()
            if tree.status is None and not is_late and clock() > stop_at:
                is_late = True
                tree.stop()
    reason = "stopped at its time limit" if is_late else _failure(tree.status, output.decode(errors="replace"))
    readings = readings_in(folder)
    figures = list(command.figures(readings))
    status = "failed" if reason else "measured"
    return Result(case.name, status, reason, figures=figures, readings=readings, setting=command.setting)


def _failure(status, output):
    if status == 0:
        return ""
    names = ", ".join(dict.fromkeys(_EXCEPTION.findall(output)))
    return f"exit status {status}" + (f" ({names})" if names else "")
