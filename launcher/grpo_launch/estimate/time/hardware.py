"""The rates that a job's GPUs and links reach in practice."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_launch.estimate.time import constants
from grpo_launch.facts.machine import Gpu, GpuSpeed

# An A100's. It stands in where two jobs are compared on GPUs whose speed is not known.
_TYPICAL_SPEED = GpuSpeed(312, 19.5, 2039, 32, 300)


@dataclass(frozen=True)
class Hardware:
    """GPUs that work in step, and so at the pace of the slowest. All rates are per second and per GPU."""

    half_flops: float
    float32_flops: float
    memory_bytes: float
    link_bytes: float  # to another GPU of the job
    pcie_bytes: float  # to the host
    latency_seconds: float

    def matmul_seconds(self, flops: float, element_bytes: int) -> float:
        return flops / (self.half_flops if element_bytes <= 2 else self.float32_flops)

    def gather_seconds(self, size_bytes: float, gpus: int) -> float:
        """An all-gather or a reduce-scatter over a ring. An all-reduce is one of each."""
        return size_bytes * (gpus - 1) / gpus / self.link_bytes


def hardware_of(gpus: Sequence[Gpu], *, machines: int = 1) -> Hardware:
    speeds = {gpu.speed or _TYPICAL_SPEED for gpu in gpus} or {_TYPICAL_SPEED}
    half_flops = min(speed.half_tflops for speed in speeds) * 1e12
    is_fast = half_flops >= constants.FAST_GPU_FLOPS
    reached_per_gb = constants.BANDWIDTH_EFFICIENCY * 1e9
    pcie_bytes = min(speed.pcie_gb_per_second for speed in speeds) * reached_per_gb
    nvlink_bytes = min(speed.nvlink_gb_per_second for speed in speeds) * reached_per_gb
    link_bytes = nvlink_bytes or pcie_bytes / 2  # through the host, every byte crosses two links in turn
    return Hardware(
        half_flops=half_flops * (constants.FAST_GPU_MATMUL_EFFICIENCY if is_fast else constants.MATMUL_EFFICIENCY),
        float32_flops=min(speed.float32_tflops for speed in speeds) * 1e12 * constants.MATMUL_EFFICIENCY,
        memory_bytes=min(speed.memory_gb_per_second for speed in speeds) * reached_per_gb,
        link_bytes=link_bytes if machines == 1 else min(link_bytes, constants.NETWORK_BYTES_PER_SECOND),
        pcie_bytes=pcie_bytes,
        latency_seconds=constants.NVLINK_LATENCY_SECONDS if nvlink_bytes else constants.PCIE_LATENCY_SECONDS,
    )
