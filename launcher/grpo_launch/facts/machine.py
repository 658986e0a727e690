"""One machine: its GPUs, its host and its packages. `None` means not known, and is skipped."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MACHINE_FILE_VERSION = 1

MajorMinor = tuple[int, int]  # a compute capability or a CUDA release


def dotted(version: MajorMinor) -> str:
    return f"{version[0]}.{version[1]}"


def cuda_release(number: int) -> MajorMinor:
    """(12, 4) for 12040, as NVIDIA writes it."""
    return number // 1000, number % 1000 // 10


@dataclass(frozen=True)
class GpuSpeed:
    """As on its data sheet."""

    half_tflops: float  # dense 16-bit products that accumulate in float32, which halves a GeForce's figure
    float32_tflops: float
    memory_gb_per_second: float
    pcie_gb_per_second: float  # links are in one direction
    nvlink_gb_per_second: float = 0  # none where it takes a bridge, which joins only a few GPUs


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which is PCI bus order
    name: str
    total_bytes: int  # as torch reports it
    free_bytes: int  # before the run
    uuid: str | None = None
    compute_capability: MajorMinor | None = None
    is_mig: bool = False  # a slice of the GPU at `index`
    needs_uuid: bool = False  # a MIG slice that `index` may not select
    speed: GpuSpeed | None = None

    @property
    def cuda_id(self) -> str:
        """What selects it in CUDA_VISIBLE_DEVICES, under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        return self.uuid if self.needs_uuid and self.uuid else str(self.index)


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: MajorMinor | None = None  # the newest CUDA that it runs
    has_compatibility_package: bool = False  # NVIDIA's forward-compatible libcuda is set up, and may run a newer one
    problem: str | None = None  # why a GPU that is in the machine cannot be used


@dataclass(frozen=True)
class Toolchain:
    """What DeepSpeed builds its extensions with."""

    cxx: str | None = None  # paths; here None means that there is none
    nvcc: str | None = None
    nvcc_cuda: MajorMinor | None = None
    has_prebuilt_cpu_adam: bool = False


@dataclass(frozen=True)
class Host:
    memory_bytes: int | None = None  # what this run may use, under any cgroup limit
    shm_bytes: int | None = None  # free in /dev/shm
    disk_free_bytes: int | None = None  # where the output goes
    memory_is_limited: bool = False  # by a cgroup, below what is installed
    output_problem: str | None = None  # why the output folder cannot be written
    listening_ports: frozenset[int] | None = None  # TCP, on any interface
    toolchain: Toolchain | None = None


@dataclass(frozen=True)
class Builds:
    """What the compiled packages were built for."""

    torch_device: str | None = None  # cpu, cuda, rocm or xpu
    torch_cuda: MajorMinor | None = None
    vllm_is_cpu: bool = False
    flash_attn_missing_symbol: str | None = None  # one that its extension takes from torch, and this torch lacks


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]  # only the visible ones, in the order of CUDA_VISIBLE_DEVICES
    host: Host = Host()
    packages: Mapping[str, str] = field(default_factory=dict)  # by normalised name, such as flash-attn
    is_here: bool = False  # measured on this machine, not described by --gpus or --machine
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that the checks look at; never a secret
    packages_are_complete: bool = False  # so a package that is not listed is not installed
    driver: Driver = Driver()
    builds: Builds = Builds()
