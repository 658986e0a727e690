"""GPUs as NVIDIA's management library sees them. Asking it creates no CUDA context, and so takes no GPU memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from grpo_launch.facts.machine import Driver, Gpu, cuda_release
from grpo_launch.system.gpu_catalog import speed_of

_LIBRARY = "libnvidia-ml.so.1"
_KERNEL_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    slices: tuple[Gpu, ...] | None = None  # None unless MIG is on


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...]
    driver: Driver


class _UnavailableError(Exception):
    """NVML does not start. The message is empty if there is simply no driver."""


def read_inventory(host_memory_bytes: int) -> Inventory:
    """Every GPU, whatever CUDA_VISIBLE_DEVICES says. A GPU without memory of its own shares the host's."""
    try:
        with _session():
            devices, problem = [], None
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    devices.append(_device(index, host_memory_bytes))
                except pynvml.NVMLError as error:
                    problem = f"GPU {index} cannot be read: {error}"
            cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
            version = _optional(pynvml.nvmlSystemGetDriverVersion)
            driver = Driver(version and _text(version), cuda and cuda_release(cuda), problem=problem)
            return Inventory(tuple(devices), driver)
    except _UnavailableError as error:
        return Inventory((), Driver(problem=str(error) or None))


@contextmanager
def held_open() -> Iterator[None]:
    """Makes the readings inside it cheap enough to repeat: NVML attaches to the GPUs only at its first start."""
    with ExitStack() as stack:
        with suppress(_UnavailableError):
            stack.enter_context(_session())
        yield


def used_bytes_by_gpu() -> dict[int, int]:
    """What all processes together use on each GPU, by index, as nvidia-smi shows it. Empty without a driver."""
    return _by_gpu(lambda handle: _memory(handle).used)


def used_bytes_by_process() -> dict[int, dict[int, int]]:
    """By GPU index, then by process id. In a container the ids may be the host's, and match none of ours."""

    def processes(handle: Any) -> dict[int, int]:
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory is not None}

    return _by_gpu(processes)


def _by_gpu(read: Callable[[Any], Any]) -> dict[int, Any]:
    readings = {}
    with suppress(_UnavailableError), _session():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                readings[index] = read(pynvml.nvmlDeviceGetHandleByIndex(index))
    return readings


@contextmanager
def _session() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        loaded = _KERNEL_DRIVER.exists()
        raise _UnavailableError(f"the NVIDIA driver is loaded, but {_LIBRARY} is missing" if loaded else "") from None
    except pynvml.NVMLError as error:
        raise _UnavailableError(f"NVML reports: {error}") from None


def _device(index: int, host_memory_bytes: int) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)

    def gpu(handle: Any, total_bytes: int, free_bytes: int, is_mig: bool = False) -> Gpu:
        name, uuid = _text(pynvml.nvmlDeviceGetName(handle)), _text(pynvml.nvmlDeviceGetUUID(handle))
        return Gpu(index, name, total_bytes, free_bytes, uuid, capability, is_mig, speed=speed_of(name, is_mig=is_mig))

    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        try:
            return Device(gpu(handle, *_total_and_free_bytes(handle)))
        except pynvml.NVMLError_NotSupported:
            return Device(gpu(handle, host_memory_bytes, host_memory_bytes))
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    handles = filter(None, (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots))
    slices = tuple(gpu(each, *_total_and_free_bytes(each), is_mig=True) for each in handles)
    return Device(gpu(handle, 0, 0), slices)  # only root may read the whole GPU's memory, and nobody can use it


def _total_and_free_bytes(handle: Any) -> tuple[int, int]:
    memory = _memory(handle)
    return memory.total - getattr(memory, "reserved", 0), memory.free  # torch leaves out what the driver reserves


def _memory(handle: Any) -> Any:
    """Drivers before 510 lack the call that tells reserved memory from used."""
    newer = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return newer or pynvml.nvmlDeviceGetMemoryInfo(handle)


def _optional(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _text(value: str | bytes) -> str:
    """The old `pynvml` distribution, which shadows the maintained one, returns bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
