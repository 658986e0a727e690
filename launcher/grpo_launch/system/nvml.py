"""GPUs as NVIDIA's management library sees them. Asking it creates no CUDA context, and so takes no GPU memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from grpo_launch.facts.machine import Driver, Gpu, cuda_release
from grpo_launch.system.gpu_speeds import speed_of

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
        with _session() as nvml:
            devices, problem = [], None
            for index in range(nvml.nvmlDeviceGetCount()):
                try:
                    devices.append(_device(nvml, index, host_memory_bytes))
                except nvml.NVMLError as error:
                    problem = f"GPU {index} cannot be read: {error}"
            cuda = _optional(nvml, nvml.nvmlSystemGetCudaDriverVersion)
            version = _optional(nvml, nvml.nvmlSystemGetDriverVersion)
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
    return _by_gpu(lambda nvml, handle: _memory(nvml, handle).used)


def used_bytes_by_process() -> dict[int, dict[int, int]]:
    """By GPU index, then by process id. In a container the ids may be the host's, and match none of ours."""

    def processes(nvml: Any, handle: Any) -> dict[int, int]:
        running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory is not None}

    return _by_gpu(processes)


def _by_gpu(read: Callable[[Any, Any], Any]) -> dict[int, Any]:
    readings = {}
    with suppress(_UnavailableError), _session() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                readings[index] = read(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
    return readings


@contextmanager
def _session() -> Iterator[Any]:
    try:
        ctypes.CDLL(_LIBRARY)  # importing the binding takes longer than the rest of the probe
    except OSError:
        loaded = _KERNEL_DRIVER.exists()
        raise _UnavailableError(f"the NVIDIA driver is loaded, but {_LIBRARY} is missing" if loaded else "") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise _UnavailableError(f"NVML reports: {error}") from None


def _device(nvml: Any, index: int, host_memory_bytes: int) -> Device:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    capability = _optional(nvml, nvml.nvmlDeviceGetCudaComputeCapability, handle)
    mig_mode = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)

    def gpu(handle: Any, total_bytes: int, free_bytes: int, is_mig: bool = False) -> Gpu:
        name, uuid = _text(nvml.nvmlDeviceGetName(handle)), _text(nvml.nvmlDeviceGetUUID(handle))
        return Gpu(index, name, total_bytes, free_bytes, uuid, capability, is_mig, speed=speed_of(name, is_mig=is_mig))

    if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        try:
            return Device(gpu(handle, *_total_and_free_bytes(nvml, handle)))
        except nvml.NVMLError_NotSupported:
            return Device(gpu(handle, host_memory_bytes, host_memory_bytes))
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    handles = filter(None, (_optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots))
    slices = tuple(gpu(each, *_total_and_free_bytes(nvml, each), is_mig=True) for each in handles)
    return Device(gpu(handle, 0, 0), slices)  # only root may read the whole GPU's memory, and nobody can use it


def _total_and_free_bytes(nvml: Any, handle: Any) -> tuple[int, int]:
    memory = _memory(nvml, handle)
    return memory.total - getattr(memory, "reserved", 0), memory.free  # torch leaves out what the driver reserves


def _memory(nvml: Any, handle: Any) -> Any:
    """Drivers before 510 lack the call that tells reserved memory from used."""
    newer = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    return newer or nvml.nvmlDeviceGetMemoryInfo(handle)


def _optional(nvml: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except nvml.NVMLError:
        return None


def _text(value: str | bytes) -> str:
    """The old `pynvml` distribution, which shadows the maintained one, returns bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
