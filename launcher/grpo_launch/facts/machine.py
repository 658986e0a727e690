"""One machine: its GPUs, its host and its packages. `None` means not known, and is skipped."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which is PCI bus order
    name: str
    total_bytes: int  # as torch reports it
    free_bytes: int  # before the run
    uuid: str | None = None
    compute_capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class Host:
    memory_bytes: int | None = None  # what this run may use, under any cgroup limit
    shm_bytes: int | None = None
    disk_free_bytes: int | None = None


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]  # only the visible ones, in the order of CUDA_VISIBLE_DEVICES
    host: Host = Host()
    packages: Mapping[str, str] = field(default_factory=dict)
    is_here: bool = False  # measured on this machine, not described by --gpus or --machine
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that the checks look at; never a secret
