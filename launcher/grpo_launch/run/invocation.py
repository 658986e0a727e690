"""A plan as files and commands."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from grpo_launch.findings import Premise
from grpo_launch.planner.plan import Plan
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.launchers import Launcher
from grpo_launch.run.command import Command, Invocation, Ports
from grpo_launch.run.invocation_launcher import DEEPSPEED_FILE, launcher_for
from grpo_launch.run.invocation_script import RECIPE_FILE, delivery_of
from grpo_launch.run.invocation_server import server_address, server_command, server_keys
from grpo_launch.worker.environment import worker_environment


def invocation_for(plan: Plan, folder: Path, ports: Ports) -> Invocation:
    """Reads nothing but PYTHONPATH, which it extends, and writes nothing."""
    job = plan.job
    folder = folder.absolute()  # a script may change directory
    recipe = _running_recipe(plan, folder)
    recipe_env = {name: value for name, value in job.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    env = dict(job.inherited.command.env)
    for workaround in plan.workarounds:
        env |= workaround.env

    commands = []
    if job.engine and job.engine.mode is EngineMode.SERVER and plan.placement.engine_gpus:
        port = server_address(job, ports)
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
    launcher = launcher_for(job, recipe, folder, ports)
    files |= {name: _as_yaml(values) for name, values in launcher.files.items()}

    patches = [workaround.patch for workaround in plan.workarounds if workaround.patch]
    env |= launcher.env | _trainer_devices(plan)
    env |= worker_environment(folder, patches, env.get("PYTHONPATH", os.environ.get("PYTHONPATH")))
    argv = (*launcher.argv, *delivery.arguments)
    commands.append(Command("trainer", argv, env, secret_env=job.inherited.secret_env))
    return Invocation(folder, files, tuple(commands))


def _running_recipe(plan: Plan, folder: Path) -> dict[str, Any]:
    """The script's own keys, pointing at the files and devices of this attempt."""
    job = plan.job
    recipe = {name: value for name, value in job.recipe.items() if name not in ("launch", "env")}
    if recipe.get("deepspeed") and "deepspeed" in job.keys:
        recipe["deepspeed"] = str(folder / DEEPSPEED_FILE)
        if not job.sharding.deepspeed:
            del recipe["deepspeed"]
    if recipe.get("fsdp") and not _runs_its_own_fsdp(job):
        recipe = {name: value for name, value in recipe.items() if name not in ("fsdp", "fsdp_config")}
    if _has_a_spare_gpu(plan) and recipe.get("vllm_device", "auto") != "auto":
        recipe["vllm_device"] = f"cuda:{len(plan.placement.trainer_gpus)}"  # it is listed after the trainer's
    return recipe


def _runs_its_own_fsdp(job: Job) -> bool:
    return job.sharding.strategy.is_fsdp and job.sharding == job.inherited.sharding


def _has_a_spare_gpu(plan: Plan) -> bool:
    engine = plan.job.engine
    return engine is not None and engine.mode is EngineMode.RANK_ZERO and bool(plan.placement.engine_gpus)


def _trainer_devices(plan: Plan) -> dict[str, str]:
    if plan.job.settings.use_cpu:
        return {"CUDA_VISIBLE_DEVICES": ""}
    gpus = (*plan.placement.trainer_gpus, *(plan.placement.engine_gpus if _has_a_spare_gpu(plan) else ()))
    if not gpus or plan.job.inherited.command.launcher is Launcher.OPAQUE:
        return {}
    if Premise.ENGINE in plan.job.script.doubts:  # it may put an engine of its own on a GPU that no rank has
        taken = {*gpus, *plan.placement.engine_gpus, *plan.placement.busy_gpus}
        is_bound = plan.job.inherited.gpu_ids is not None or plan.job.ranks == 1  # a lone rank spreads over all it sees
        spare = [
            gpu for gpu in plan.facts.machine.gpus if gpu not in taken and gpu.index not in plan.facts.claimed_gpus
        ]
        gpus += () if is_bound else tuple(spare)
    return _selecting(list(dict.fromkeys(gpu.cuda_id for gpu in gpus)))


def _selecting(cuda_ids: list[str]) -> dict[str, str]:
    # The indices are NVML's, and CUDA's own order is fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(cuda_ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _as_yaml(values: Mapping[str, Any]) -> str:
    # ASCII with escapes, since older releases of TRL open the file in the locale's encoding.
    return yaml.safe_dump(dict(values), sort_keys=False, width=120)
