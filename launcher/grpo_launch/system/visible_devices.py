"""CUDA_VISIBLE_DEVICES, read as CUDA reads it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_launch.facts.machine import Gpu
from grpo_launch.system.nvml import Device

_ORDINAL = re.compile(r"\+?([0-9]{1,9})")  # CUDA uses strtoul, so `1gpu` is 1


@dataclass(frozen=True)
class Visible:
    gpus: tuple[Gpu, ...]
    problem: str | None = None  # why there are fewer than the variable seems to name


def visible_gpus(devices: Sequence[Device], variable: str | None) -> Visible:
    """An entry that names nothing ends the list, and one named twice empties it."""
    if variable is None:
        return _usable(devices)
    if not devices:
        return Visible(())
    if variable.strip() in ("", "-1"):
        return Visible((), f"CUDA_VISIBLE_DEVICES={variable!r} hides every GPU")
    chosen: list[Device] = []
    for entry in (entry.strip() for entry in variable.strip().rstrip(",").split(",")):
        device = _named(devices, entry)
        if device is None:
            problem = f"{entry!r} in CUDA_VISIBLE_DEVICES={variable} names no GPU, so CUDA ignores it and all after it"
            return replace(_usable(chosen), problem=problem)
        if device in chosen:
            return Visible((), f"CUDA_VISIBLE_DEVICES={variable} names a GPU twice, so CUDA sees none")
        chosen.append(device)
    return _usable(chosen)


def _named(devices: Sequence[Device], entry: str) -> Device | None:
    if ordinal := _ORDINAL.match(entry):
        matches = [device for device in devices if device.gpu.index == int(ordinal[1])]
    elif entry.startswith("GPU-"):
        matches = [device for device in devices if _has_prefix(device.gpu, entry)]
    elif entry.startswith("MIG-"):
        slices = ((device.gpu, each) for device in devices for each in device.slices or ())
        matches = [Device(gpu, (replace(each, needs_uuid=True),)) for gpu, each in slices if _has_prefix(each, entry)]
    else:
        matches = []
    return matches[0] if len(matches) == 1 else None


def _has_prefix(gpu: Gpu, prefix: str) -> bool:
    return (gpu.uuid or "").lower().startswith(prefix.lower())


def _usable(devices: Sequence[Device]) -> Visible:
    """NCCL cannot join a MIG slice to anything, so a run has whole GPUs or else one slice."""
    if whole := tuple(device.gpu for device in devices if device.slices is None):
        return Visible(whole)
    slices = tuple(each for device in devices for each in device.slices or ())
    return Visible(slices[:1], "MIG is on, but no MIG instance exists" if devices and not slices else None)
