"""How fast each GPU of the catalogue is on paper."""

from grpo_launch.facts.machine import GpuSpeed
from grpo_launch.system.gpu_catalog import find_gpu_model

_PCIE3, _PCIE4, _PCIE5 = 16, 32, 64

# NVIDIA's data sheets and architecture papers. The P100, V100, T4, L4, L20, L40S, A10, A40, A100, H20, H100, H200 and
# B200 were compared with public tables of them; the others are as remembered.
SPEEDS = {
    "P100": GpuSpeed(18.7, 9.3, 732, _PCIE3),
    "V100-16GB": GpuSpeed(125, 15.7, 900, _PCIE3, 150),
    "V100-32GB": GpuSpeed(125, 15.7, 900, _PCIE3, 150),
    "T4": GpuSpeed(65, 8.1, 320, _PCIE3),
    "RTX2080Ti": GpuSpeed(53.8, 13.4, 616, _PCIE3),
    "A10": GpuSpeed(125, 31.2, 600, _PCIE4),
    "A10G": GpuSpeed(70, 35, 600, _PCIE4),
    "A30": GpuSpeed(165, 10.3, 933, _PCIE4),
    "A40": GpuSpeed(149.7, 37.4, 696, _PCIE4),
    "A100-40GB": GpuSpeed(312, 19.5, 1555, _PCIE4, 300),
    "A100-80GB": GpuSpeed(312, 19.5, 2039, _PCIE4, 300),
    "A800-40GB": GpuSpeed(312, 19.5, 1555, _PCIE4),
    "A800-80GB": GpuSpeed(312, 19.5, 2039, _PCIE4, 200),
    "A4000": GpuSpeed(76.7, 19.2, 448, _PCIE4),
    "A5000": GpuSpeed(111.1, 27.8, 768, _PCIE4),
    "A6000": GpuSpeed(154.8, 38.7, 768, _PCIE4),
    "RTX3060": GpuSpeed(25.5, 12.7, 360, _PCIE4),
    "RTX3080": GpuSpeed(59.5, 29.8, 760, _PCIE4),
    "RTX3090": GpuSpeed(71, 35.6, 936, _PCIE4),
    "RTX3090Ti": GpuSpeed(80, 40, 1008, _PCIE4),
    "L4": GpuSpeed(121, 30.3, 300, _PCIE4),
    "L20": GpuSpeed(119.5, 59.8, 864, _PCIE4),
    "L40": GpuSpeed(181, 90.5, 864, _PCIE4),
    "L40S": GpuSpeed(362, 91.6, 864, _PCIE4),
    "RTX4060Ti-16GB": GpuSpeed(44.1, 22.1, 288, _PCIE4 / 2),
    "RTX4070": GpuSpeed(58.3, 29.1, 504, _PCIE4),
    "RTX4080": GpuSpeed(97.5, 48.7, 717, _PCIE4),
    "RTX4090": GpuSpeed(165.2, 82.6, 1008, _PCIE4),
    "RTX4090D": GpuSpeed(147, 73.5, 1008, _PCIE4),
    "RTX6000Ada": GpuSpeed(364, 91.1, 960, _PCIE4),
    "H20": GpuSpeed(148, 44, 4000, _PCIE5, 450),
    "H100": GpuSpeed(989, 67, 3350, _PCIE5, 450),
    "H100-NVL": GpuSpeed(835, 60, 3900, _PCIE5),
    "H200": GpuSpeed(989, 67, 4800, _PCIE5, 450),
    "H200-NVL": GpuSpeed(835, 60, 4800, _PCIE5),
    "H800": GpuSpeed(989, 67, 3350, _PCIE5, 200),
    "GH200": GpuSpeed(989, 67, 4000, _PCIE5, 450),
    "B200": GpuSpeed(2250, 75, 7700, _PCIE5, 900),
    "B300": GpuSpeed(2250, 75, 7700, _PCIE5, 900),
    "GB200": GpuSpeed(2500, 80, 8000, _PCIE5, 900),
    "RTX5060Ti-16GB": GpuSpeed(47.4, 23.7, 448, _PCIE5 / 2),
    "RTX5070Ti": GpuSpeed(87.9, 43.9, 896, _PCIE5),
    "RTX5080": GpuSpeed(112.6, 56.3, 960, _PCIE5),
    "RTX5090": GpuSpeed(209.5, 104.8, 1792, _PCIE5),
    "RTXPRO6000": GpuSpeed(503.8, 126, 1792, _PCIE5),
}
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


def speed_of(name: str, *, is_mig: bool = False) -> GpuSpeed | None:
    model = None if is_mig else find_gpu_model(name)
    if model is None:
        return None
    return _PCIE_VERSIONS.get(model.name, SPEEDS[model.name]) if "pcie" in name.lower() else SPEEDS[model.name]
