"""The machine file that `doctor --json` writes and `--machine` reads."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from grpo_launch.config.json_file import parse_json
from grpo_launch.config.text import read_source
from grpo_launch.errors import InputError
from grpo_launch.facts.machine import (
    MACHINE_FILE_VERSION,
    Builds,
    Driver,
    Gpu,
    GpuSpeed,
    Host,
    Machine,
    MajorMinor,
    Toolchain,
)
from grpo_launch.findings import Place
from grpo_launch.system.builds import builds_from_versions
from grpo_launch.system.gpu_catalog import capability_of, find_gpu_model, speed_of, unknown_name_help
from grpo_launch.units import GIB, gib
from grpo_launch.upstream.compatibility import PACKAGES

_EXAMPLE = 'The least is {"gpus": [{"name": "H100"}]}; `grpo-launch doctor --json` writes a whole one.'


def _major_minor(value: Any) -> Any:
    return str(value).split(".") if isinstance(value, str | float) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


_MajorMinor = Annotated[MajorMinor, BeforeValidator(_major_minor)]  # "9.0" or [9, 0]
_Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
_Rate = Annotated[float, BeforeValidator(_not_boolean), Field(ge=1e-3, lt=1e9)]


class _Speed(BaseModel):
    half_tflops: _Rate
    float32_tflops: _Rate
    memory_gb_per_second: _Rate
    pcie_gb_per_second: _Rate
    nvlink_gb_per_second: _Rate | Literal[0] = 0


class _Gpu(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)

    name: str = Field(min_length=1)
    index: _Count | None = None
    uuid: str | None = None
    total_bytes: _Count | None = None
    free_bytes: _Count | None = None
    compute_capability: _MajorMinor | None = None
    is_mig: bool = False
    needs_uuid: bool | None = None
    speed: _Speed | None = None


class _Host(BaseModel):
    memory_bytes: _Count | None = None
    shm_bytes: _Count | None = None
    disk_free_bytes: _Count | None = None
    memory_is_limited: bool = False
    toolchain: Toolchain | None = None


class _File(BaseModel):
    """Fields that are not known are passed over: a later release may add some."""

    format_version: int = MACHINE_FILE_VERSION
    gpus: list[_Gpu]
    host: _Host | None = None
    packages: dict[str, str] | None = None
    packages_are_complete: bool = False
    env: dict[str, str] = {}
    driver: Driver = Driver()
    builds: Builds | None = None


def read(path: Path) -> Machine:
    document = parse_json(read_source(path, "machine file"))

    def place(*parts: str | int) -> Place:
        """Of a field, or of the nearest one around it that the file has."""
        keys = (".".join(map(str, parts[:length])) for length in range(len(parts), 0, -1))
        return next((document.places[key] for key in keys if key in document.places), Place(str(path)))

    written = _validated(document.values, place)
    gpus = tuple(_gpu(entry, position, place("gpus", position, "name")) for position, entry in enumerate(written.gpus))
    if repeated := [index for index, count in Counter(gpu.index for gpu in gpus).items() if count > 1]:
        raise InputError(
            f"two GPUs have the index {repeated[0]}", help="Give each its own, or none.", place=place("gpus")
        )
    packages = _packages(written.packages or {}, place)
    return Machine(
        gpus=gpus,
        host=Host(**dict(written.host or {})),
        packages=packages,
        packages_are_complete=written.packages_are_complete,
        env=written.env,
        driver=written.driver,
        builds=written.builds or builds_from_versions(packages),
    )


def _validated(document: dict[str, Any], place: Callable[..., Place]) -> _File:
    version = document.get("format_version")
    if isinstance(version, int) and version > MACHINE_FILE_VERSION:
        message = f"its format_version is {version}, and this grpo-launch reads {MACHINE_FILE_VERSION}"
        raise InputError(message, help="Upgrade grpo-launch, or write the file with this release.", place=place())
    try:
        return _File.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        reason = "Input should be an object" if problem["type"].endswith(("model_type", "class_type")) else None
        raise InputError(f"{field}: {reason or problem['msg']}", help=_EXAMPLE, place=place(*problem["loc"])) from None


def _gpu(entry: _Gpu, position: int, place: Place) -> Gpu:
    where = f"gpus[{position}]"
    if entry.total_bytes is not None:
        total_bytes = entry.total_bytes
    elif model := find_gpu_model(entry.name):
        # The catalogue has the lowest total seen, so a true reading of free memory may pass it a little.
        total_bytes = max(model.total_bytes, min(entry.free_bytes or 0, model.nominal_gb * GIB))
    else:
        help = unknown_name_help(entry.name, otherwise="give its total_bytes")
        raise InputError(f"{where}: the size of the GPU {entry.name!r} is not known", help=help, place=place)
    if total_bytes < GIB:
        message = f"{where}: a total_bytes of {total_bytes:,} is under 1 GiB"
        raise InputError(message, help=f"Sizes are in bytes: 80 GiB is {80 * GIB}.", place=place)
    free_bytes = total_bytes if entry.free_bytes is None else entry.free_bytes
    if free_bytes > total_bytes:
        message = f"{where}: free_bytes ({gib(free_bytes)}) is more than its total ({gib(total_bytes)})"
        raise InputError(message, help="Correct one of them, or leave free_bytes out for an idle GPU.", place=place)
    has_slices_uuid = (entry.uuid or "").startswith("MIG-")
    is_mig = entry.is_mig or has_slices_uuid
    return Gpu(
        index=position if entry.index is None else entry.index,
        name=entry.name,
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        uuid=entry.uuid,
        compute_capability=entry.compute_capability or capability_of(entry.name),
        is_mig=is_mig,
        needs_uuid=has_slices_uuid if entry.needs_uuid is None else entry.needs_uuid,
        speed=GpuSpeed(**dict(entry.speed)) if entry.speed else speed_of(entry.name, is_mig=is_mig),
    )


def _packages(written: dict[str, str], place: Callable[..., Place]) -> dict[str, str]:
    packages: dict[str, str] = {canonicalize_name(name): version for name, version in written.items()}
    for name in filter(packages.__contains__, PACKAGES):
        try:
            Version(packages[name])
        except InvalidVersion:
            message = f"packages.{name}: {packages[name]!r} is not a version"
            raise InputError(
                message, help=f"Give what `pip show {name}` prints.", place=place("packages", name)
            ) from None
    return packages
