"""The cases that need only torch. Like the rest outside `planned`, this imports none of the launcher's dependencies."""

import ctypes
import sys
from dataclasses import dataclass

from grpo_launch.estimate.memory import constants

from .runner import Command, Figure, SkipError

_PROBE = (sys.executable, "-m", "gpu_check.probes.overheads")


@dataclass(frozen=True)
class Gpus:
    count: int
    taken_bytes: int | None = None  # on the first, by other processes; unknown counts as idle
    problem: str | None = None


def gpus_by_cuda():
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus(0)
    count = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return Gpus(count.value, problem=f"the CUDA driver reports error {status}" if status else None)


def overheads(gpus, folder):
    def figures(readings):
        if "context_bytes" in readings:
            context_bytes = readings["context_bytes"] - (gpus.taken_bytes or 0)
            yield Figure("CUDA context", constants.CUDA_CONTEXT_BYTES, context_bytes)
            tensor_bytes = readings["tensor_peak_bytes"]
            slack_bytes = int(tensor_bytes * constants.ALLOCATOR_SLACK_FRACTION)
            yield Figure("allocator slack", slack_bytes, readings["reserved_peak_bytes"] - tensor_bytes)

    return Command((*_PROBE, "training"), figures, setting={"taken_by_others_bytes": gpus.taken_bytes})


def nccl(gpus, folder):
    if gpus.count < 2:
        raise SkipError("needs 2 GPUs")
    return Command(
        (*_PROBE, "nccl", str(gpus.count)),
        lambda readings: [Figure("NCCL", constants.TRAINER_NCCL_BYTES, readings.get("nccl_bytes"))],
        setting={"ranks": gpus.count},
    )
