"""The Slurm step that started this process. Its variables are enough: a container seldom has Slurm's commands."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

import psutil

from grpo_launch.config.slurm import Step
from grpo_launch.errors import InputError
from grpo_launch.findings import Place

_MOST_NODES = 2**16
_NODE_LIST = "SLURM_STEP_NODELIST"  # SLURM_JOB_NODELIST would include the node that serves vLLM
_RANGES = r"[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*"
_PATTERN = re.compile(rf"(?:[\w.-]|\[{_RANGES}\])+", re.ASCII)
_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_SQUEUE_SECONDS = 5


def current_step(environ: Mapping[str, str]) -> Step | None:
    """None in a batch script and in an interactive shell, where a command runs on one node only."""
    if not environ.get(_NODE_LIST) or _is_interactive_shell(environ):
        return None
    nodes = expand_hostlist(environ[_NODE_LIST])
    this_node = environ.get("SLURMD_NODENAME")
    if this_node and this_node not in nodes:  # the variables of the step that submitted this job
        return None
    return Step(
        nodes=nodes,
        node_rank=nodes.index(this_node) if this_node else _number(environ, "SLURM_NODEID"),
        tasks=_number(environ, "SLURM_STEP_NUM_TASKS"),
        job_id=_number(environ, "SLURM_JOB_ID"),
        step_id=_number(environ, "SLURM_STEP_ID"),
    )


def _is_interactive_shell(environ: Mapping[str, str]) -> bool:
    """The steps that such a shell starts inherit SLURM_PTY_PORT, but their tasks have no terminal."""
    task = _number(environ, "SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in environ or task == os.getpid():
        return False
    # A container may not show the task.
    return psutil.Process(task if task and psutil.pid_exists(task) else None).terminal() is not None


def seconds_left(environ: Mapping[str, str]) -> float | None:
    """Until the job's time limit. The variable came with Slurm 23.02, and misses a later change of the limit."""
    if not (job_id := _number(environ, "SLURM_JOB_ID")):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        argv = ("squeue", "--noheader", "--format=%L", f"--jobs={job_id}")
        answer = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=_SQUEUE_SECONDS, check=True)
        if left := _TIME_LEFT.fullmatch(answer.stdout.strip()):
            days, hours, minutes, seconds = map(int, left.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    left_seconds = _number(environ, "SLURM_JOB_END_TIME") - time.time()
    return left_seconds if left_seconds > 0 else None


def expand_hostlist(hostlist: str) -> tuple[str, ...]:
    """`node[01-03,07],rack[1-2]n1`, name by name and in Slurm's order."""
    patterns = _PATTERN.findall(hostlist)
    names = tuple(islice((name for pattern in patterns for name in _names(pattern)), _MOST_NODES + 1))
    if ",".join(patterns) != hostlist or not 0 < len(names) <= _MOST_NODES:
        help = "Start grpo-launch with srun, or unset the variable and pass --num_machines and --main_process_ip."
        raise InputError(f"{hostlist[:100]!r} is not a list of nodes", help=help, place=Place(_NODE_LIST))
    return names


def _names(pattern: str) -> Iterator[str]:
    prefix, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    ranges, _, suffix = rest.partition("]")
    for numbers in ranges.split(","):
        first, _, last = numbers.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{prefix}{number:0{len(first)}}{ending}" for ending in _names(suffix))


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else 0
