"""A plan as files and commands."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.errors import InputError
from grpo_launch.facts.machine import Gpu
from grpo_launch.findings import Dependency
from grpo_launch.planner.devices import named_gpus
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import CHECK_REQUEST_NAME, STOP_POINT_VARIABLE, worker_environment
from grpo_launch.run.commands.command import Command, Invocation, Ports
from grpo_launch.run.commands.launcher import DEEPSPEED_FILE, launcher_for
from grpo_launch.run.commands.script import RECIPE_FILE, delivery_of, holds_a_secret
from grpo_launch.run.commands.server import server_command, server_keys, server_port
from grpo_launch.run.trainer_check import check_request, needs_trainer_check, padding_variables, withheld_gpus
from grpo_launch.secrets import PLACEHOLDER
from grpo_launch.upstream import trl

_JOINS_OTHER_RANKS = ("ACCELERATE_", "FSDP_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def invocation_for(plan: Plan, folder: Path, ports: Ports, stop_point: str | None = None) -> Invocation:
    """Reads nothing but the environment, and writes nothing."""
    job = plan.job
    folder = folder.absolute()  # a script may change directory
    recipe = running_recipe(job, folder)
    recipe_env = {  # a private variable travels in `secret_env`
        name: value
        for name, value in job.env.items()
        if name != "CUDA_VISIBLE_DEVICES" and not PLACEHOLDER.fullmatch(value)
    }
    env = dict(job.launcher_config.command.env)
    for workaround in plan.workarounds:
        env |= workaround.env

    commands = []
    if job.engine_mode is EngineMode.SERVER and plan.placement.engine_gpus:
        port = server_port(job, ports)
        recipe |= server_keys(job, port, ports)
        devices = _selecting([gpu.cuda_id for gpu in plan.placement.engine_gpus])
        commands.append(server_command(job, port, env | recipe_env | devices))

    delivery = delivery_of(plan, recipe, folder)
    files = {}
    if delivery.recipe is None:
        env |= recipe_env
    else:
        files[RECIPE_FILE] = _as_yaml({**delivery.recipe, **({"env": recipe_env} if recipe_env else {})})
    if job.sharding.deepspeed:
        files[DEEPSPEED_FILE] = json.dumps(job.sharding.deepspeed, indent=2) + "\n"
    launcher = launcher_for(plan, recipe, folder, ports)
    files |= {name: _as_yaml(values) for name, values in launcher.files.items()}

    patches = [workaround.patch for workaround in plan.workarounds if workaround.patch]
    env |= launcher.env | _trainer_devices(plan)
    if _has_one_rank(job) and "MASTER_PORT" not in {*os.environ, *env, *recipe_env}:
        env["MASTER_PORT"] = str(ports.rendezvous)  # for colocated vLLM: left to TRL, two runs pick the same one
    env |= worker_environment(folder, patches, env.get("PYTHONPATH", os.environ.get("PYTHONPATH")))
    env |= {STOP_POINT_VARIABLE: stop_point, **padding_variables(plan)} if stop_point else {}
    argv = (*launcher.argv, *delivery.arguments)
    secret_recipe = (str(folder / RECIPE_FILE), files[RECIPE_FILE]) if holds_a_secret(job, delivery.recipe) else None
    commands.append(
        Command("trainer", argv, env, secret_env=job.launcher_config.secret_env, secret_recipe=secret_recipe)
    )
    if stop_point or needs_trainer_check(plan):
        request = check_request(plan, tuple(_trainer_gpus(plan)), starts_server=len(commands) > 1)
        files[CHECK_REQUEST_NAME] = request.as_json()
    return Invocation(folder, files, tuple(commands), delivery.arguments, stop_point)


def invocation_in_one_process(plan: Plan, folder: Path, ports: Ports, stop_point: str) -> Invocation:
    """The script without its launcher or a server."""
    job = plan.job
    if job.launcher is Launcher.OPAQUE:
        message = f"--{stop_point} cannot tell which script this command runs"
        raise InputError(message, help="Name it: grpo-launch train.py")
    invocation = invocation_for(plan, folder, ports, stop_point)
    *servers, command = invocation.commands
    env = {name: value for name, value in command.env.items() if not name.startswith(_JOINS_OTHER_RANKS)}
    if not plan.facts.machine.is_here:  # the plan's indices are those of another machine
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    target = ("-m", job.script.target) if job.script.is_module else (job.script.target,)
    command = replace(command, argv=(sys.executable, *target, *invocation.script_arguments), env=env)
    request = check_request(plan, tuple(_trainer_gpus(plan)), starts_server=bool(servers), in_one_process=True)
    files = {**invocation.files, CHECK_REQUEST_NAME: request.as_json()}
    return replace(invocation, files=files, commands=(command,), is_one_process=True)


def _has_one_rank(job: Job) -> bool:
    return job.ranks == 1 and job.launcher is not Launcher.OPAQUE


def running_recipe(job: Job, folder: Path) -> dict[str, Any]:
    """The script's own keys, pointing at the files of this attempt."""
    recipe = {name: value for name, value in job.recipe.items() if name not in ("launch", "env")}
    if recipe.get("deepspeed") and "deepspeed" in job.keys:
        recipe["deepspeed"] = str(folder / DEEPSPEED_FILE)
        if not job.sharding.deepspeed:
            del recipe["deepspeed"]
    if recipe.get("fsdp") and not _runs_its_own_fsdp(job):
        recipe = {name: value for name, value in recipe.items() if name not in ("fsdp", "fsdp_config")}
    return recipe


def _runs_its_own_fsdp(job: Job) -> bool:
    return job.sharding.strategy.is_fsdp and job.sharding == job.launcher_config.sharding


def _trainer_devices(plan: Plan) -> dict[str, str]:
    if plan.job.settings.use_cpu:
        return {"CUDA_VISIBLE_DEVICES": ""}
    gpus = _trainer_gpus(plan)
    if gpus:
        return _selecting([gpu.cuda_id for gpu in gpus])
    if withheld := withheld_gpus(plan):  # it chooses for itself, but not among these
        return _selecting([gpu.cuda_id for gpu in named_gpus(plan.job, plan.facts) if gpu.index not in withheld])
    return {}


def _trainer_gpus(plan: Plan) -> list[Gpu]:
    """Those that the trainer's command is limited to. None of them: it chooses for itself."""
    job, placement = plan.job, plan.placement
    if job.launcher is Launcher.OPAQUE or not placement.trainer_gpus:
        return []
    holds_the_engine = job.engine_mode is EngineMode.RANK_ZERO
    return [*(placement.visible_gpus if holds_the_engine else placement.trainer_gpus), *_gpus_for_the_script(plan)]


def _gpus_for_the_script(plan: Plan) -> list[Gpu]:
    """An engine that only the script knows of may want a GPU that no rank has, so those stay in sight."""
    job, overrides = plan.job, plan.job.script.overrides
    may_want_trls = Dependency.SETTINGS in overrides and job.stack.has(trl.ENGINE_INSIDE_RANK_ZERO)
    may_build_its_own = (
        Dependency.ENGINE in overrides and job.ranks > 1
    )  # a lone rank would spread over all that it sees
    if not (may_want_trls or may_build_its_own) or job.launcher is Launcher.DEEPSPEED:
        return []  # DeepSpeed's launcher would start a rank on each
    taken = {gpu.index for gpu in (*plan.placement.visible_gpus, *plan.placement.busy_gpus)} | plan.facts.locked_gpus
    allowed = job.launcher_config.gpu_ids
    return [
        gpu for gpu in plan.facts.machine.gpus if gpu.index not in taken and (not allowed or gpu.cuda_id in allowed)
    ]


def _selecting(cuda_ids: list[str]) -> dict[str, str]:
    # The indices are NVML's, and CUDA's own order is fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(cuda_ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _as_yaml(values: Mapping[str, Any]) -> str:
    # ASCII with escapes, since older releases of TRL open the file in the locale's encoding.
    return yaml.safe_dump(dict(values), sort_keys=False, width=120)
