"""Ranks, machines, devices and ports, from the flags of a launcher other than accelerate."""

from grpo_launch.config.bad_setting import whole_number
from grpo_launch.config.flags import last_flag
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.launchers import LaunchCommand, Launcher
from grpo_launch.findings import Skipped

_ONE_PER_DEVICE = ("auto", "gpu", "cpu", "xpu")
_MOST_GPUS = 1024  # on one machine


def read_topology(command: LaunchCommand) -> LauncherConfig:
    if command.launcher is Launcher.TORCHRUN:
        return _torchrun(command)
    if command.launcher is Launcher.DEEPSPEED:
        return _deepspeed(command)
    if command.launcher is Launcher.PYTHON:
        return LauncherConfig(num_processes=1, launcher_is_fixed=True, command=command)
    reason = f"`{command.program[-1]}` chooses its own ranks and strategy, which cannot be read from outside"
    return LauncherConfig(launcher_is_fixed=True, command=command, skipped=(Skipped("launch-command", reason),))


def _torchrun(command: LaunchCommand) -> LauncherConfig:
    machines = 1
    if flag := last_flag(command.flags, "nnodes"):  # an elastic MIN:MAX is planned at its largest
        machines = whole_number(str(flag.value).rpartition(":")[2], flag.name, flag.place, least=1)
    flag = last_flag(command.flags, "nproc_per_node")
    ranks: int | None
    if flag is None:
        ranks = machines if command.target else None  # `trl grpo` takes every GPU
    else:
        ranks = None if flag.value in _ONE_PER_DEVICE else machines * (_number(command, flag.name) or 1)

    port = _number(command, "master_port", least=0)
    if flag := last_flag(command.flags, "rdzv_endpoint"):
        _, colon, text = str(flag.value).rpartition("]")[2].rpartition(":")
        port = whole_number(text, flag.name, flag.place, least=0) if colon else 0
    return LauncherConfig(
        num_processes=ranks,
        num_machines=machines,
        machine_rank=_number(command, "node_rank", least=0) or 0,
        port=0 if last_flag(command.flags, "standalone") else port,
        launcher_is_fixed=True,
        command=command,
        places={flag.name: flag.place for flag in command.flags},
    )


def _deepspeed(command: LaunchCommand) -> LauncherConfig:
    machines = _number(command, "num_nodes")
    per_machine = _number(command, "num_gpus", "num_accelerators", most=_MOST_GPUS)
    # With either flag, DeepSpeed ignores CUDA_VISIBLE_DEVICES.
    gpu_ids = tuple(map(str, range(per_machine))) if per_machine else None
    if flag := last_flag(command.flags, "include", "i"):
        hosts = str(flag.value).split("@")
        machines = len(hosts)
        gpu_ids = tuple(slot for slot in hosts[0].partition(":")[2].split(",") if slot) or None
    skipped = []
    if last_flag(command.flags, "exclude", "e") or (last_flag(command.flags, "hostfile", "H") and not machines):
        reason = "deepspeed's --hostfile and --exclude are not read; say --num_nodes and --num_gpus, or --include"
        skipped.append(Skipped("launch-command", reason))
    return LauncherConfig(
        num_processes=len(gpu_ids) * (machines or 1) if gpu_ids else None,
        num_machines=machines,
        machine_rank=_number(command, "node_rank", least=0) or 0,
        port=_number(command, "master_port", least=0),
        gpu_ids=gpu_ids,
        launcher_is_fixed=True,
        command=command,
        places={flag.name: flag.place for flag in command.flags},
        skipped=tuple(skipped),
    )


def _number(command: LaunchCommand, *names: str, least: int = 1, most: int = 2**16 - 1) -> int | None:
    flag = last_flag(command.flags, *names)
    if flag is None or flag.value == "-1":  # DeepSpeed's mark for "unset"
        return None
    return whole_number(flag.value, flag.name, flag.place, least=least, most=most)
