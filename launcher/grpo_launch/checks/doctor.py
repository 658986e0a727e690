"""The checks of a machine that need no recipe, for `doctor`."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks import builds, hardware, host, packages
from grpo_launch.checks.devices import NOT_ENOUGH_GPUS
from grpo_launch.facts.machine import Machine
from grpo_launch.findings import Finding, Severity
from grpo_launch.upstream.compatibility import PACKAGES, resolve_stack
from grpo_launch.upstream.hardware import AMPERE


def machine_findings(machine: Machine) -> list[Finding]:
    """An error stops every run on its GPUs; a warning stops only some recipes."""
    stack = resolve_stack({name: version for name, version in machine.packages.items() if name in PACKAGES})
    errors = list(packages.missing_training_packages(machine)) if machine.packages_are_complete else []
    risks = [*_limits(machine), *hardware.mixed_gpus(machine.gpus), *hardware.broken_peer_to_peer(machine)]
    risks += packages.broken_flash_attn(machine)
    if machine.gpus:
        errors += builds.torch_faults(machine, machine.gpus)
        errors += builds.vllm_faults(machine, stack, machine.env)
    if len(machine.gpus) > 1:
        risks += host.small_shared_memory(machine.host)
    if "deepspeed" in machine.packages:
        risks += builds.compiler_faults(machine, stack, machine.env, offloads=True)
    findings = errors + [replace(risk, severity=Severity.WARNING) for risk in risks]
    return [replace(finding, keys=()) for finding in findings]


def _limits(machine: Machine) -> Iterator[Finding]:
    problem = machine.driver.problem
    if not machine.gpus:
        yield NOT_ENOUGH_GPUS.found(
            f"no NVIDIA GPU can be used: {problem}" if problem else "there is no NVIDIA GPU",
            help="See what `nvidia-smi` says. Without a GPU you can plan with --gpus 8xH100, or set use_cpu: true.",
        )
    elif problem:
        yield NOT_ENOUGH_GPUS.found(problem, help="Compare CUDA_VISIBLE_DEVICES with what `nvidia-smi -L` lists.")
    if (oldest := hardware.oldest(machine.gpus)) and oldest[1] < AMPERE:
        yield hardware.GPU_TOO_OLD.found(f"bf16, tf32 and FlashAttention need compute capability 8.0, and {oldest[0]}")
    if piece := next((gpu for gpu in machine.gpus if gpu.is_mig), None):
        yield hardware.MIG_SLICE.found(f"MIG is on, so a run can use only one slice: {piece.name}")
