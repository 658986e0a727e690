"""The launcher's half of the trainer's command: everything up to the script's own arguments."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo_launch.config.accelerate import FILE_KEYS, shapes_sharding
from grpo_launch.config.deepspeed import INLINE_KEYS
from grpo_launch.config.flags import Flag, flag_for, last_flag
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.sharding import Sharding
from grpo_launch.findings import Dependency
from grpo_launch.planner.plan import Plan
from grpo_launch.run.commands.command import Ports
from grpo_launch.system.ports import LOOPBACK
from grpo_launch.upstream.accelerate import FSDP_CLASSES_VARIABLE

ACCELERATE_FILE = "accelerate.yaml"
DEEPSPEED_FILE = "deepspeed.json"

# Flags and keys of the user's whose effect is in the plan, and is written out anew.
_REPLACED_FLAGS = ("config_file", "num_processes", "num_machines", "gpu_ids", "mixed_precision", "m", "module")
_REPLACED_KEYS = ("gpu_ids", "mixed_precision", "fp16", "deepspeed_config", "fsdp_config", "mpirun_config")
# accelerate's variable for an `fsdp_config` key is the key in capitals, but for this one.
_FSDP_VARIABLES = {"fsdp_transformer_layer_cls_to_wrap": FSDP_CLASSES_VARIABLE}


@dataclass(frozen=True)
class LauncherPart:
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # YAML, by file name


def launcher_for(plan: Plan, recipe: Mapping[str, Any], folder: Path, ports: Ports) -> LauncherPart:
    job = plan.job
    sharding = _launchers_sharding(job, recipe)
    if job.launcher is Launcher.ACCELERATE:
        named = job.launcher_config.port
        is_taken = job.num_machines == 1 and named in (plan.facts.machine.host.listening_ports or ())
        return _accelerate(job, sharding, folder, None if named and not is_taken else ports.rendezvous)
    return _users_launcher(job, sharding, folder, ports)


def rank_variables(job: Job, recipe: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """The sharding and precision that the launcher would pass on, for a rank that is started without it."""
    sharding = _launchers_sharding(job, recipe)
    precision = _mixed_precision(job, sharding)
    return _sharding_variables(sharding, folder) | ({"ACCELERATE_MIXED_PRECISION": precision} if precision else {})


def _launchers_sharding(job: Job, recipe: Mapping[str, Any]) -> Sharding:
    """Where the recipe's own key switches sharding on, the launcher must not do so too."""
    is_the_recipes = any(recipe.get(name) and name in job.keys for name in ("deepspeed", "fsdp"))
    return Sharding() if is_the_recipes else job.sharding


def _accelerate_file(job: Job, sharding: Sharding, deepspeed_file: str) -> dict[str, Any]:
    """The user's accelerate file, with what the plan decides written over it."""
    written = job.launcher_config.accelerate
    is_alone = job.ranks == 1 and job.sharding.is_plain_ddp
    file = {name: value for name, value in written.items() if name in FILE_KEYS and name not in _REPLACED_KEYS}
    file |= {
        "compute_environment": "LOCAL_MACHINE",
        # MULTI_GPU is the type that starts torchrun, on CPUs too. With MULTI_CPU, accelerate starts one process.
        "distributed_type": "NO" if is_alone else "MULTI_GPU",
        "num_processes": job.ranks,
        "num_machines": job.num_machines,
        "use_cpu": job.settings.use_cpu and is_alone,
    }
    if sharding.deepspeed:
        kept = {
            name: value for name, value in (written.get("deepspeed_config") or {}).items() if name not in INLINE_KEYS
        }
        if job.sharding.strategy is not (job.launcher_config.sharding or Sharding()).strategy:
            kept.pop("zero3_init_flag", None)
        if "deepspeed_hostfile" not in job.launcher_config.places:  # the default, pdsh, needs a list of hosts
            kept.setdefault("deepspeed_multinode_launcher", "standard")
        file |= {"distributed_type": "DEEPSPEED", "deepspeed_config": {**kept, "deepspeed_config_file": deepspeed_file}}
    elif sharding.strategy.is_fsdp:
        file |= {"distributed_type": "FSDP", "fsdp_config": dict(sharding.fsdp)}
    return file


def _accelerate(job: Job, sharding: Sharding, folder: Path, port: int | None) -> LauncherPart:
    """`port` replaces the user's, unless it is None."""
    command = job.launcher_config.command
    file = _accelerate_file(job, sharding, str(folder / DEEPSPEED_FILE))
    flags = [flag_for("config_file", str(folder / ACCELERATE_FILE)), flag_for("num_processes", job.ranks)]
    if job.num_machines > 1:
        flags.append(flag_for("num_machines", job.num_machines))
    if precision := _mixed_precision(job, sharding):  # accelerate rejects it in a file that names a DeepSpeed JSON
        flags.append(flag_for("mixed_precision", precision))
    flags += [flag for flag in command.flags if flag.name not in _REPLACED_FLAGS and not shapes_sharding(flag)]
    if last_flag(command.flags, "gradient_accumulation_steps") and "gradient_accumulation_steps" in job.recipe:
        flags.append(flag_for("gradient_accumulation_steps", job.settings.gradient_accumulation_steps))
    if port is not None:
        flags = [flag for flag in flags if flag.name != "main_process_port"]
        file["main_process_port"] = port

    names_its_script = bool(command.program) and command.target is None  # `trl grpo`
    script = () if names_its_script else ("-m",) * job.script.is_module + (job.script.target,)
    program = command.program or (sys.executable, "-m", "accelerate.commands.launch")
    env = {"ACCELERATE_USE_CPU": "true"} if job.settings.use_cpu else {}
    return LauncherPart((*program, *_argv(flags), *script), env, {ACCELERATE_FILE: file})


def _users_launcher(job: Job, sharding: Sharding, folder: Path, ports: Ports) -> LauncherPart:
    command = job.launcher_config.command
    flags = list(command.flags)
    if command.launcher is Launcher.TORCHRUN:
        if job.launcher_config.num_processes != job.ranks:
            flags = [flag for flag in flags if flag.name != "nproc_per_node"]
            flags.insert(0, flag_for("nproc_per_node", job.ranks_per_machine))
        if job.num_machines != job.launcher_config.num_machines:
            flags = [flag_for("nnodes", job.num_machines), *(flag for flag in flags if flag.name != "nnodes")]
    is_distributed = command.launcher in (Launcher.TORCHRUN, Launcher.DEEPSPEED)
    if is_distributed and job.launcher_config.port is None and job.num_machines == 1:
        flags.insert(0, flag_for("master_port", ports.rendezvous))

    env = _sharding_variables(sharding, folder)
    if sharding.deepspeed and (precision := _mixed_precision(job, sharding)):
        env["ACCELERATE_MIXED_PRECISION"] = precision
    if command.launcher is Launcher.PYTHON and not job.sharding.is_plain_ddp:
        # Without a launcher's variables, DeepSpeed looks for MPI.
        env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        env["MASTER_ADDR"] = LOOPBACK  # the port is every lone process's
    return LauncherPart((*command.program, *_argv(flags), *([command.target] if command.target else [])), env)


def _mixed_precision(job: Job, sharding: Sharding) -> str | None:
    """transformers 4 fills DeepSpeed's "auto" from the launcher's precision, so that must be the recipe's."""
    written = job.launcher_config.mixed_precision
    if not sharding.deepspeed or Dependency.SETTINGS in job.script.overrides or written == "fp8":
        return written
    return "fp16" if job.settings.fp16 else "bf16" if job.settings.bf16 else written


def _sharding_variables(sharding: Sharding, folder: Path) -> dict[str, str]:
    """What accelerate's launcher would set: transformers reads these under any launcher."""
    if sharding.deepspeed:
        return {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(folder / DEEPSPEED_FILE)}
    if not sharding.strategy.is_fsdp:
        return {}
    variables = {"ACCELERATE_USE_FSDP": "true"}
    for name, value in sharding.fsdp.items():
        if value is not None:
            text = str(value).lower() if isinstance(value, bool) else str(value)
            variables[_FSDP_VARIABLES.get(name, name.upper())] = text
    return variables


def _argv(flags: list[Flag]) -> list[str]:
    return [argument for flag in flags for argument in flag.argv]
