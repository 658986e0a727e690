"""The three ways to know a machine: measure it, name its GPUs, or read a file about it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from grpo_launch.config.flags import COMMAND_LINE
from grpo_launch.errors import InputError
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Place
from grpo_launch.system.builds import installed_builds
from grpo_launch.system.gpu_catalog import capability_of, find_gpu_model, speed_of, unknown_name_help
from grpo_launch.system.host import this_host
from grpo_launch.system.nvml import read_inventory
from grpo_launch.system.packages import installed_packages
from grpo_launch.system.visible_devices import visible_gpus
from grpo_launch.units import GIB

MAX_GPUS = 16_384
MAX_GPU_GIB = 4096

_GPUS_FLAG = re.compile(r"(?P<count>[0-9]{1,9}) *[x\u00d7*] *(?P<name>[^:]+?) *(?:: *(?P<size>.*))?", re.IGNORECASE)
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:gi?b?)?", re.IGNORECASE)
# Only these reach a plan or a machine file, so that no token does.
_WATCHED_VARIABLES = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)|PYTORCH_(CUDA_)?ALLOC_CONF|NCCL_\w+_DISABLE"
    r"|VLLM_(USE_V1|ENABLE_V1_MULTIPROCESSING|TARGET_DEVICE|ATTENTION_BACKEND|WORKER_MULTIPROC_METHOD"
    r"|ALLOW_LONG_MAX_MODEL_LEN|MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS)"
    r"|DS_(ACCELERATOR|SKIP_CUDA_CHECK|IGNORE_CUDA_DETECTION)|WANDB_(MODE|DISABLED)|HF_HUB_OFFLINE|MASTER_PORT"
)


def this_machine(output_dir: Path | None = None, *, dry_run: bool = False) -> Machine:
    """A dry run may come from an install that only plans: there the training packages are not missed."""
    host = this_host(output_dir)
    inventory = read_inventory(host.memory_bytes or 0)
    visible = visible_gpus(inventory.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    packages = installed_packages()
    return Machine(
        gpus=visible.gpus,
        host=host,
        packages=packages,
        packages_are_complete="trl" in packages or not dry_run,
        is_here=True,
        env={name: value for name, value in os.environ.items() if _WATCHED_VARIABLES.fullmatch(name)},
        driver=replace(
            inventory.driver,
            problem=inventory.driver.problem or visible.problem,
            has_compatibility_package="/compat" in os.environ.get("LD_LIBRARY_PATH", ""),
        ),
        builds=installed_builds(packages),
    )


def described_machine(gpus: str) -> Machine:
    """Idle GPUs, from `--gpus COUNTxNAME[:GiB]`."""
    place = Place(COMMAND_LINE.source, text=f"--gpus {gpus}")
    parts = _GPUS_FLAG.fullmatch(gpus.strip())
    if parts is None:
        example = f"1x{model.name}" if (model := find_gpu_model(gpus)) else "8xH100"
        help = f"Write COUNTxNAME[:GiB], such as --gpus {example}."
        raise InputError(f"--gpus {gpus!r} does not give a count and a GPU", help=help, place=place)
    count, name = int(parts["count"]), parts["name"]
    if not 1 <= count <= MAX_GPUS:
        raise InputError(f"--gpus asks for {count:,} GPUs", help=f"Give a count from 1 to {MAX_GPUS:,}.", place=place)
    model, full_name = find_gpu_model(name), name
    if parts["size"] is not None:
        total_bytes = _size_bytes(parts["size"], place)
        # The size tells an A100 of 40 GB from one of 80. A total is a little under the nominal figure.
        full_name = name if model else f"{name}-{8 * round(total_bytes / GIB / 8)}GB"
        model = find_gpu_model(full_name)
    elif model:
        total_bytes = model.total_bytes
    else:
        help = unknown_name_help(name, otherwise=f"give its memory in GiB, as in --gpus '{count}x{name}:48'")
        raise InputError(f"the size of the GPU {name!r} is not known", help=help, place=place)
    first = Gpu(
        0,
        model.name if model else name,
        total_bytes,
        total_bytes,
        compute_capability=capability_of(name),
        speed=speed_of(full_name),  # which may also say PCIe
    )
    return Machine(tuple(replace(first, index=index) for index in range(count)))


def read_machine_file(path: Path | str) -> Machine:
    from grpo_launch.system.machine_file import read  # building its models takes longer than probing a machine

    return read(Path(path))


def _size_bytes(text: str, place: Place) -> int:
    size = _SIZE.fullmatch(text)
    if size is None or not 1 <= float(size[1]) <= MAX_GPU_GIB:
        help = f"Give the total that torch reports, in GiB from 1 to {MAX_GPU_GIB:,}, as in --gpus 8xH100:79.1."
        raise InputError(f"{text!r} is not the size of a GPU", help=help, place=place)
    return int(float(size[1]) * GIB)
