"""GPUs for a subprocess, served to the real NVML binding by a stand-in for the driver's library."""

import hashlib
import os
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MIB = 2**20
GPU_IS_LOST = 15
LIBRARY_VERSION_MISMATCH = 18


@dataclass(frozen=True)
class FakeGpu:
    name: str = "NVIDIA H100 80GB HBM3"
    total_mib: int = 81559  # 0: it has no memory of its own
    reserved_mib: int = 469
    used_mib: int = 0
    capability: tuple[int, int] = (9, 0)
    pid: int = 0  # the process that holds `used_mib`
    slices: "tuple[FakeGpu, ...] | None" = None  # not None: MIG is on
    status: int = 0


def gpu_uuid(folder, index, slot=None):
    """Each folder is a machine of its own, so that launches in tests that run at once lock different GPUs."""
    return f"{'GPU' if slot is None else 'MIG'}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{folder}.{index}.{slot}')}"


def fake_nvml_environment(folder, gpus, *, driver="580.65.06", cuda=(13, 0), status=0):
    """Variables to lay over `os.environ`. Calling it again changes what a running process reads."""
    lines = [f"{status} {driver} {cuda[0] * 1000 + cuda[1] * 10}"]
    for index, gpu in enumerate(gpus):
        parent = len(lines) - 1
        lines.append(_line(-1, gpu, gpu_uuid(folder, index)))
        lines.extend(_line(parent, each, gpu_uuid(folder, index, slot)) for slot, each in enumerate(gpu.slices or ()))
    state = Path(folder) / "fake-nvml.txt"
    state.with_suffix(".new").write_text("\n".join(lines) + "\n")
    state.with_suffix(".new").replace(state)
    search_path = filter(None, [str(_library_folder()), os.environ.get("LD_LIBRARY_PATH")])
    return {"FAKE_NVML": str(state), "LD_LIBRARY_PATH": os.pathsep.join(search_path)}


def _line(parent, gpu, identifier):
    sizes = [size * MIB for size in (gpu.total_mib, gpu.reserved_mib, gpu.used_mib)]
    fields = [parent, gpu.status, int(gpu.slices is not None), *gpu.capability, *sizes, gpu.pid, identifier, gpu.name]
    return " ".join(map(str, fields))


@cache
def _library_folder():
    source = Path(__file__).with_name("nvml.c")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"grpo-launch-fake-nvml-{os.getuid()}-{digest}"
    library = folder / "libnvidia-ml.so.1"
    if not library.exists():
        folder.mkdir(mode=0o700, exist_ok=True)
        built = folder / f"built-by-{os.getpid()}"
        subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", built, source], check=True)
        built.replace(library)
    return folder
