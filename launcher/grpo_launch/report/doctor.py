"""`doctor`: what a machine has, and what is wrong with it whatever the recipe."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TextIO

from rich.text import Text

from grpo_launch.checks.doctor import machine_findings
from grpo_launch.facts.machine import MACHINE_FILE_VERSION, Gpu, Machine, dotted
from grpo_launch.report.json import findings_json
from grpo_launch.report.screen import Screen
from grpo_launch.report.terminal import print_findings
from grpo_launch.units import gib, index_ranges
from grpo_launch.upstream.compatibility import CORE_PACKAGES, PACKAGES

_UNKNOWN = "not known"


def print_doctor(machine: Machine, file: TextIO) -> None:
    screen = Screen(file)
    screen.write([*(line for label, text in _rows(machine) for line in screen.wrapped(f"{label:<10}", text)), Text()])
    if findings := machine_findings(machine):
        print_findings(findings, file)
    else:
        screen.write([Text("Nothing that is known of this machine stands in a run's way.", "bold green")])


def doctor_json(machine: Machine) -> dict[str, Any]:
    """A machine file. What holds only for this moment or this folder, such as busy ports, is left out."""
    host = asdict(machine.host)
    del host["output_problem"], host["listening_ports"]
    return {
        "format_version": MACHINE_FILE_VERSION,
        "gpus": [asdict(gpu) for gpu in machine.gpus],
        "host": host,
        "driver": asdict(machine.driver),
        "builds": asdict(machine.builds),
        "env": dict(machine.env),
        "packages": dict(sorted(machine.packages.items())),
        # An install that only plans says nothing of the environment that will train on that machine.
        "packages_are_complete": machine.packages_are_complete and "trl" in machine.packages,
        "findings": findings_json(machine_findings(machine))["findings"],
    }


def _rows(machine: Machine) -> Iterator[tuple[str, str]]:
    host, driver, builds = machine.host, machine.driver, machine.builds
    indices_by_text: dict[str, list[int]] = {}
    for gpu in machine.gpus:
        indices_by_text.setdefault(_describe(gpu), []).append(gpu.index)
    yield "GPUs", f"{len(machine.gpus)} visible" if machine.gpus else "none"
    for text, indices in indices_by_text.items():
        yield "", f"{index_ranges(indices)}: {text}"
    if driver.version:
        yield "driver", driver.version + (f", for CUDA up to {dotted(driver.cuda)}" if driver.cuda else "")
    if builds.torch_device:
        target = f"CUDA {dotted(builds.torch_cuda)}" if builds.torch_cuda else builds.torch_device.upper()
        yield "torch", f"built for {target}"
    yield "RAM", _size(host.memory_bytes, ", the cgroup's limit" if host.memory_is_limited else "")
    yield "/dev/shm", _size(host.shm_bytes, " free")
    yield "disk", _size(host.disk_free_bytes, " free in the working directory")
    if tools := host.toolchain:
        nvcc = f"nvcc of CUDA {dotted(tools.nvcc_cuda)}" if tools.nvcc_cuda else tools.nvcc or "no nvcc"
        yield "compilers", f"{tools.cxx or 'no C++ compiler'}, {nvcc}"
    installed = [f"{name}=={machine.packages[name]}" for name in PACKAGES if name in machine.packages]
    missing = [name for name in CORE_PACKAGES if name not in machine.packages and machine.packages_are_complete]
    if installed or not missing:
        yield "packages", " ".join(installed) or _UNKNOWN
    if missing:
        yield "missing", " ".join(missing)
    if machine.env:
        yield "variables", " ".join(f"{name}={value}" for name, value in machine.env.items())


def _describe(gpu: Gpu) -> str:
    capability = f", capability {dotted(gpu.compute_capability)}" if gpu.compute_capability else ""
    return f"{gpu.name}, {gib(gpu.free_bytes)} of {gib(gpu.total_bytes)} free{capability}"


def _size(size_bytes: int | None, remark: str) -> str:
    return _UNKNOWN if size_bytes is None else gib(size_bytes) + remark
