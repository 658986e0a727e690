"""The host's memory, disk and compilers."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from grpo_launch.facts.machine import Host, MajorMinor, Toolchain, cuda_release
from grpo_launch.system.packages import package_folder
from grpo_launch.system.ports import listening_ports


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
    if not os.path.isdir(existing):
        return f"{existing} is not a folder"
    if os.access(existing, os.W_OK | os.X_OK):
        return None
    return f"{existing.absolute()} is read-only, or not yours to write"


def _toolchain() -> Toolchain:
    deepspeed, cuda_home = package_folder("deepspeed"), _cuda_home()
    compiler = next(iter(os.environ.get("CXX", "").split()), "c++")  # torch's choice, which DeepSpeed builds through
    nvcc = shutil.which(str(cuda_home / "bin" / "nvcc"))
    return Toolchain(
        cxx=shutil.which(compiler),
        nvcc=nvcc,
        nvcc_cuda=_toolkit_release(cuda_home) if nvcc else None,
        has_prebuilt_cpu_adam=deepspeed is not None and any(deepspeed.glob("ops/adam/cpu_adam_op*.so")),
    )


def _cuda_home() -> Path:
    """Where torch looks for the toolkit."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    on_path = shutil.which("nvcc")
    return Path(on_path).parent.parent if on_path else Path("/usr/local/cuda")


def _toolkit_release(home: Path) -> MajorMinor | None:
    """From its header, which conda keeps under targets/. Planning starts no process, so nvcc is not asked."""
    for header in (home / "include/cuda.h", *home.glob("targets/*/include/cuda.h")):
        if version := re.search(r"#define CUDA_VERSION +([0-9]{4,5})\b", _read(header)):
            return cuda_release(int(version[1]))
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
