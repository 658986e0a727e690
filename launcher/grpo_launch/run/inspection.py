"""`--dry-run --inspect`: the script runs in one process as far as the trainer's door, and the plan comes back."""

import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from grpo_launch.checks.registry import all_rules
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.errors import BadValueError, InputError
from grpo_launch.findings import Finding
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import CHECK_REQUEST_NAME, INSPECT_VARIABLE
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Command, Ports
from grpo_launch.run.console import Stream
from grpo_launch.run.supervise.relay import Relay, known_secrets
from grpo_launch.run.supervise.tree import Tree, wait_until_gone
from grpo_launch.run.trainer_check import read_request, settled_codes

_INSPECTED_NAME = "inspected.pickle"  # only ever in a private temporary folder
_LOG_NAME = "script.log"
_JOINS_OTHER_RANKS = ("ACCELERATE_", "FSDP_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def inspect_script(plan: Plan, explain: Callable[[Path], Sequence[Finding]]) -> Plan:
    """What the script prints goes to standard error. `explain` reads its log if it fails before the door."""
    job = plan.job
    if job.launcher_config.command.launcher is Launcher.OPAQUE:
        raise InputError("--inspect cannot tell which script this command runs", help="Name it: grpo-launch train.py")
    with tempfile.TemporaryDirectory(prefix="grpo-launch-") as name:
        folder = Path(name)
        status = _run(job, _prepared_command(plan, folder), folder / _LOG_NAME)
        if (folder / _INSPECTED_NAME).exists():
            return _both_looks(plan, pickle.loads((folder / _INSPECTED_NAME).read_bytes()))
        cause = next(iter(explain(folder / _LOG_NAME)), None) if status else None
    if cause and cause.rule in all_rules():  # such as a batch that TRL's config rejects as it is built
        raise BadValueError(replace(cause, place=None))
    ending = f"failed with status {status}" if status else "ended"
    help = "Its output is above. --inspect needs TRL installed, and a script that builds a GRPOTrainer."
    raise InputError(f"{job.script.target} {ending} before a GRPOTrainer could be checked", help=help)


def _prepared_command(plan: Plan, folder: Path) -> Command:
    """The script without its launcher. The files that it needs are written to `folder`."""
    job = plan.job
    invocation = invocation_for(plan, folder, Ports(), always_checks_trainer=True)
    for file_name, text in invocation.files.items():
        (folder / file_name).write_text(text, encoding="utf-8")
    versions = {package: str(job.stack.versions[package]) for package in job.stack.stated}
    request = replace(read_request(folder), ranks=job.ranks, versions=versions)
    (folder / CHECK_REQUEST_NAME).write_text(request.as_json(), encoding="utf-8")

    command = invocation.commands[-1]
    env = {name: value for name, value in command.env.items() if not name.startswith(_JOINS_OTHER_RANKS)}
    env[INSPECT_VARIABLE] = str(job.ranks)
    if not plan.facts.machine.is_here:  # the plan's indices are those of another machine
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    target = ("-m", job.script.target) if job.script.is_module else (job.script.target,)
    return replace(command, argv=(sys.executable, "-u", *target, *invocation.script_arguments), env=env)


def _run(job: Job, command: Command, log: Path) -> int:
    """Whatever the script has started ends with it, or with the launcher."""
    env = {**os.environ, **command.real_env}
    tree = Tree(command.real_argv, env, reads_input=True, merges_streams=True)
    relay = Relay(log, [(tree.stdout, Stream(sys.stderr))], known_secrets(job, env))
    try:
        wait_until_gone([tree])
    finally:
        tree.stop()
        wait_until_gone([tree])
        relay.drain()
    return tree.status or 0


def _both_looks(first: Plan, second: Plan) -> Plan:
    """The script was given the corrected recipe, so the second look knows nothing of what the first one mended."""
    settled = settled_codes()
    earlier = tuple(each for each in first.findings if each.fixed_by or each.code in settled)
    return replace(second, findings=earlier + second.findings, corrections=first.corrections + second.corrections)


def hand_back(folder: Path, plan: Plan) -> None:
    """Called in the script's process."""
    data = io.BytesIO()
    pickler = pickle.Pickler(data)
    pickler.dispatch_table = {MappingProxyType: lambda table: (dict, (dict(table),))}
    pickler.dump(plan)
    (folder / _INSPECTED_NAME).write_bytes(data.getvalue())
