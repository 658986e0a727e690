"""`--dry-run --inspect`: the script runs in one process as far as the trainer's door, and the plan comes back."""

import io
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from grpo_launch.errors import InputError
from grpo_launch.planner.plan import Plan
from grpo_launch.recipe.launchers import Launcher
from grpo_launch.run.command import Ports
from grpo_launch.run.door import read_request
from grpo_launch.run.invocation import invocation_for
from grpo_launch.worker.environment import DOOR_REQUEST_NAME
from grpo_launch.worker.inspection import INSPECT_VARIABLE

_INSPECTED_NAME = "inspected.pickle"  # only ever in a private temporary folder


def inspect_script(plan: Plan) -> Plan:
    """What the script prints goes to standard error."""
    job = plan.job
    if job.inherited.command.launcher is Launcher.OPAQUE:
        raise InputError("--inspect cannot tell which script this command runs", help="Name it: grpo-launch train.py")
    with tempfile.TemporaryDirectory(prefix="grpo-launch-") as name:
        folder = Path(name)
        invocation = invocation_for(plan, folder, Ports(), always_at_the_door=True)
        for file_name, text in invocation.files.items():
            (folder / file_name).write_text(text, encoding="utf-8")
        request = replace(read_request(folder), ranks=job.ranks, num_machines=job.num_machines, sharding=job.sharding)
        (folder / DOOR_REQUEST_NAME).write_text(request.as_json(), encoding="utf-8")

        target = ("-m", job.script.target) if job.script.is_module else (job.script.target,)
        command = replace(invocation.commands[-1], argv=(sys.executable, *target, *invocation.script_arguments))
        env = {**os.environ, **command.real_env, INSPECT_VARIABLE: str(job.ranks)}
        if not plan.facts.machine.is_here:  # the plan's indices are those of another machine
            env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        status = subprocess.run(command.real_argv, env=env, stdout=sys.stderr, check=False).returncode
        if not (folder / _INSPECTED_NAME).exists():
            ending = f"failed with status {status}" if status else "finished"
            help = "Its output is above. --inspect needs TRL installed, and a script that builds a GRPOTrainer."
            raise InputError(f"{job.script.target} {ending} before a GRPOTrainer could be checked", help=help)
        inspected: Plan = pickle.loads((folder / _INSPECTED_NAME).read_bytes())
    return inspected


def hand_back(folder: Path, plan: Plan) -> None:
    """Called in the script's process."""
    data = io.BytesIO()
    pickler = pickle.Pickler(data)
    pickler.dispatch_table = {MappingProxyType: lambda table: (dict, (dict(table),))}
    pickler.dump(plan)
    (folder / _INSPECTED_NAME).write_bytes(data.getvalue())
