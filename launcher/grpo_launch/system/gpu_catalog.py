"""The GPUs that can be planned for by name."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from grpo_launch.facts.machine import Gpu, GpuSpeed, MajorMinor
from grpo_launch.findings import Skipped
from grpo_launch.units import GIB


@dataclass(frozen=True)
class GpuModel:
    name: str
    nominal_gb: int  # as it is sold
    total_gib: float  # as torch reports it: less what the driver and ECC keep
    compute_capability: MajorMinor
    speed: GpuSpeed

    @property
    def total_bytes(self) -> int:
        return int(self.total_gib * GIB)


_PCIE3, _PCIE4, _PCIE5 = 16, 32, 64

# Speeds are from NVIDIA's data sheets and architecture papers. The P100, V100, T4, L4, L20, L40S, A10, A40, A100, H20,
# H100, H200 and B200 were compared with public tables of them; the others are as remembered.
# Totals are from torch's out-of-memory messages in public reports. Drivers differ by up to 1%, and this is the
# lowest, so that a plan holds on any of them. The A6000 is as shipped, with ECC off; ECC takes 3 GiB of it.
_REPORTED = (
    GpuModel("T4", 16, 14.563, (7, 5), GpuSpeed(65, 8.1, 320, _PCIE3)),
    GpuModel("L4", 24, 22.03, (8, 9), GpuSpeed(121, 30.3, 300, _PCIE4)),
    GpuModel("A10G", 24, 22.06, (8, 6), GpuSpeed(70, 35, 600, _PCIE4)),
    GpuModel("RTX3090", 24, 23.56, (8, 6), GpuSpeed(71, 35.6, 936, _PCIE4)),
    GpuModel("RTX4090", 24, 23.52, (8, 9), GpuSpeed(165.2, 82.6, 1008, _PCIE4)),
    GpuModel("RTX5090", 32, 31.342, (12, 0), GpuSpeed(209.5, 104.8, 1792, _PCIE5)),
    GpuModel("A6000", 48, 47.431, (8, 6), GpuSpeed(154.8, 38.7, 768, _PCIE4)),
    GpuModel("L40S", 48, 44.392, (8, 9), GpuSpeed(362, 91.6, 864, _PCIE4)),
    GpuModel("A100-40GB", 40, 39.494, (8, 0), GpuSpeed(312, 19.5, 1555, _PCIE4, 300)),
    GpuModel("A100-80GB", 80, 79.251, (8, 0), GpuSpeed(312, 19.5, 2039, _PCIE4, 300)),
    GpuModel("H100", 80, 79.1, (9, 0), GpuSpeed(989, 67, 3350, _PCIE5, 450)),
    GpuModel("H200", 141, 139.7, (9, 0), GpuSpeed(989, 67, 4800, _PCIE5, 450)),
)
# Estimates with no report behind them: the GPU's memory as remembered, less what the driver keeps on a like GPU
# above. A plan for one says so.
_ESTIMATED = (
    GpuModel("P100", 16, 15.7, (6, 0), GpuSpeed(18.7, 9.3, 732, _PCIE3)),
    GpuModel("V100-16GB", 16, 15.7, (7, 0), GpuSpeed(125, 15.7, 900, _PCIE3, 150)),
    GpuModel("V100-32GB", 32, 31.7, (7, 0), GpuSpeed(125, 15.7, 900, _PCIE3, 150)),
    GpuModel("RTX2080Ti", 11, 10.5, (7, 5), GpuSpeed(53.8, 13.4, 616, _PCIE3)),
    GpuModel("A30", 24, 23.5, (8, 0), GpuSpeed(165, 10.3, 933, _PCIE4)),
    GpuModel("A800-40GB", 40, 39.4, (8, 0), GpuSpeed(312, 19.5, 1555, _PCIE4)),
    GpuModel("A800-80GB", 80, 79.1, (8, 0), GpuSpeed(312, 19.5, 2039, _PCIE4, 200)),
    GpuModel("A10", 24, 22.0, (8, 6), GpuSpeed(125, 31.2, 600, _PCIE4)),
    GpuModel("A40", 48, 44.3, (8, 6), GpuSpeed(149.7, 37.4, 696, _PCIE4)),
    GpuModel("A4000", 16, 15.6, (8, 6), GpuSpeed(76.7, 19.2, 448, _PCIE4)),
    GpuModel("A5000", 24, 23.5, (8, 6), GpuSpeed(111.1, 27.8, 768, _PCIE4)),
    GpuModel("RTX3060", 12, 11.6, (8, 6), GpuSpeed(25.5, 12.7, 360, _PCIE4)),
    GpuModel("RTX3080", 10, 9.6, (8, 6), GpuSpeed(59.5, 29.8, 760, _PCIE4)),
    GpuModel("RTX3090Ti", 24, 23.5, (8, 6), GpuSpeed(80, 40, 1008, _PCIE4)),
    GpuModel("RTX4060Ti-16GB", 16, 15.5, (8, 9), GpuSpeed(44.1, 22.1, 288, _PCIE4 / 2)),
    GpuModel("RTX4070", 12, 11.5, (8, 9), GpuSpeed(58.3, 29.1, 504, _PCIE4)),
    GpuModel("RTX4080", 16, 15.5, (8, 9), GpuSpeed(97.5, 48.7, 717, _PCIE4)),
    GpuModel("RTX4090D", 24, 23.5, (8, 9), GpuSpeed(147, 73.5, 1008, _PCIE4)),
    GpuModel("RTX6000Ada", 48, 47.3, (8, 9), GpuSpeed(364, 91.1, 960, _PCIE4)),
    GpuModel("L20", 48, 44.3, (8, 9), GpuSpeed(119.5, 59.8, 864, _PCIE4)),
    GpuModel("L40", 48, 44.3, (8, 9), GpuSpeed(181, 90.5, 864, _PCIE4)),
    GpuModel("H20", 96, 95.0, (9, 0), GpuSpeed(148, 44, 4000, _PCIE5, 450)),
    GpuModel("H800", 80, 79.1, (9, 0), GpuSpeed(989, 67, 3350, _PCIE5, 200)),
    GpuModel("H100-NVL", 94, 93.0, (9, 0), GpuSpeed(835, 60, 3900, _PCIE5)),
    GpuModel("H200-NVL", 141, 139.7, (9, 0), GpuSpeed(835, 60, 4800, _PCIE5)),
    GpuModel("GH200", 96, 94.5, (9, 0), GpuSpeed(989, 67, 4000, _PCIE5, 450)),
    GpuModel("B200", 180, 178.3, (10, 0), GpuSpeed(2250, 75, 7700, _PCIE5, 900)),
    GpuModel("GB200", 186, 184.0, (10, 0), GpuSpeed(2500, 80, 8000, _PCIE5, 900)),
    GpuModel("B300", 288, 267.6, (10, 3), GpuSpeed(2250, 75, 7700, _PCIE5, 900)),
    GpuModel("RTX5060Ti-16GB", 16, 15.4, (12, 0), GpuSpeed(47.4, 23.7, 448, _PCIE5 / 2)),
    GpuModel("RTX5070Ti", 16, 15.4, (12, 0), GpuSpeed(87.9, 43.9, 896, _PCIE5)),
    GpuModel("RTX5080", 16, 15.4, (12, 0), GpuSpeed(112.6, 56.3, 960, _PCIE5)),
    GpuModel("RTXPRO6000", 96, 94.9, (12, 0), GpuSpeed(503.8, 126, 1792, _PCIE5)),
)
# Where the name says PCIe.
_PCIE_VERSIONS = {
    "V100-16GB": GpuSpeed(112, 14, 900, _PCIE3),
    "V100-32GB": GpuSpeed(112, 14, 900, _PCIE3),
    "A100-40GB": GpuSpeed(312, 19.5, 1555, _PCIE4),
    "A100-80GB": GpuSpeed(312, 19.5, 1935, _PCIE4),
    "A800-80GB": GpuSpeed(312, 19.5, 1935, _PCIE4),
    "H100": GpuSpeed(756, 51, 2000, _PCIE5),
    "H800": GpuSpeed(756, 51, 2000, _PCIE5),
}
GPU_MODELS = tuple(sorted(_REPORTED + _ESTIMATED, key=lambda model: model.total_gib))
COMMON_GPU_MODELS = tuple(model for model in GPU_MODELS if model in _REPORTED or model.name in ("A40", "B200"))

_SIZE = re.compile(r"[^a-z0-9](\d{1,3}) ?gi?b?\b")
_DECORATION = re.compile(
    r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|generation|blackwell|workstation|server|edition|max-q|[^a-z0-9]"
)


def find_gpu_model(name: str) -> GpuModel | None:
    """The GPU that a name means, in our spelling or NVML's. None if it means none, or several."""
    family, nominal_gb = _parts(name)
    models = [model for model in _family(family) if nominal_gb in (None, model.nominal_gb)]
    return models[0] if len(models) == 1 else None


def estimated_totals(gpus: Iterable[Gpu]) -> Iterator[Skipped]:
    """For the GPUs whose total was taken from an estimate here."""
    for name, total_bytes in dict.fromkeys((gpu.name, gpu.total_bytes) for gpu in gpus):
        if (model := find_gpu_model(name)) and model in _ESTIMATED and model.total_bytes == total_bytes:
            reason = f"the {model.name}'s {model.total_gib} GiB is an estimate; `grpo-launch doctor --json` measures it"
            yield Skipped("GPU total", reason)


def capability_of(name: str) -> MajorMinor | None:
    """Known even where the name leaves the size open, as `A100` does."""
    return next((model.compute_capability for model in _family(_parts(name)[0])), None)


def speed_of(name: str, *, is_mig: bool = False) -> GpuSpeed | None:
    model = None if is_mig else find_gpu_model(name)
    if model is None:
        return None
    return _PCIE_VERSIONS.get(model.name, model.speed) if "pcie" in name.lower() else model.speed


def unknown_name_help(name: str, otherwise: str) -> str:
    family = _parts(name)[0]
    families = dict.fromkeys(_parts(model.name)[0] for model in GPU_MODELS)
    close = [family] if family in families else difflib.get_close_matches(family, families, n=3)
    if names := [model.name for each in close for model in _family(each)]:
        return f"Did you mean {' or '.join(names)}? For any other GPU, {otherwise}."
    return f"Known GPUs include {', '.join(model.name for model in COMMON_GPU_MODELS)}. For any other, {otherwise}."


def _family(family: str) -> list[GpuModel]:
    return [model for model in GPU_MODELS if _parts(model.name)[0] == family]


@cache
def _parts(name: str) -> tuple[str, int | None]:
    """("a100", 40) for `NVIDIA A100-SXM4-40GB`."""
    text = name.lower().replace("_", " ")
    size = _SIZE.search(text)
    return _DECORATION.sub("", _SIZE.sub("", text)), int(size[1]) if size else None
