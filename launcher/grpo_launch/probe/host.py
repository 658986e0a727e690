"""The host's memory, disk and compilers."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from grpo_launch.facts.machine import Host, MajorMinor, Toolchain
from grpo_launch.probe.packages import package_folder
from grpo_launch.probe.ports import listening_ports

_NVCC_TIMEOUT_SECONDS = 5


def this_host(output_dir: Path | None) -> Host:
    installed_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit_bytes = cgroup_limit_bytes()
    is_limited = limit_bytes is not None and limit_bytes < installed_bytes
    disk = _nearest_existing(output_dir or Path())
    return Host(
        memory_bytes=limit_bytes if is_limited else installed_bytes,
        memory_is_limited=is_limited,
        shm_bytes=_free_bytes(Path("/dev/shm")),
        disk_free_bytes=_free_bytes(disk),
        output_problem=_write_problem(disk) if output_dir else None,
        listening_ports=listening_ports(),
        toolchain=_toolchain(),
    )


def cgroup_limit_bytes(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """The lowest limit on this process's group or one above it: Slurm limits the job, and runs us in a step."""
    limits = (_read(path).strip() for path in _limit_files(membership, mount))
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def _limit_files(membership: Path, mount: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            root, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        relative = PurePosixPath(group.lstrip("/"))
        # A container often sees its own group at the root, under a path that is the host's.
        yield from (root / each / name for each in (relative, *relative.parents))


def _nearest_existing(path: Path) -> Path:
    return next((each for each in (path, *path.parents) if os.path.lexists(each)), Path())


def _free_bytes(path: Path) -> int | None:
    try:
        usage = shutil.disk_usage(path)
    except OSError:
        return None
    return usage.free if usage.total else None  # object-store mounts and unbounded tmpfs report no size


def _write_problem(existing: Path) -> str | None:
    if not os.path.isdir(existing):  # noqa: PTH112 - Path.is_dir raises where a parent cannot be searched
        return f"{existing} is not a folder"
    if os.access(existing, os.W_OK | os.X_OK):
        return None
    return f"{existing.absolute()} is read-only, or not yours to write"


def _toolchain() -> Toolchain:
    deepspeed = package_folder("deepspeed")
    compiler = next(iter(os.environ.get("CXX", "").split()), "c++")  # torch's choice, which DeepSpeed builds through
    return Toolchain(
        cxx=shutil.which(compiler),
        nvcc_cuda=_nvcc_cuda(),
        has_prebuilt_cpu_adam=deepspeed is not None and any(deepspeed.glob("ops/adam/cpu_adam_op*.so")),
    )


def _nvcc_cuda() -> MajorMinor | None:
    """The toolkit that torch would find. Its version file saves starting nvcc."""
    on_path = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    home = Path(named) if named else Path(on_path).parent.parent if on_path else Path("/usr/local/cuda")
    nvcc = shutil.which(home / "bin" / "nvcc")
    if nvcc is None:
        return None
    try:
        text = f"release {json.loads(_read(home / 'version.json'))['cuda']['version']}"
    except (ValueError, LookupError, TypeError):
        text = _nvcc_banner(nvcc)
    release = re.search(r"release (\d+)\.(\d+)", text)
    return (int(release[1]), int(release[2])) if release else None


def _nvcc_banner(nvcc: str | Path) -> str:
    import subprocess

    try:
        done = subprocess.run([nvcc, "-V"], capture_output=True, timeout=_NVCC_TIMEOUT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
