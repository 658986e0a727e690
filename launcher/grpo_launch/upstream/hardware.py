"""What releases need from the GPU, the driver and the host."""

from collections.abc import Collection
from typing import NamedTuple

from grpo_launch.upstream.releases import VersionRange

# Compute capabilities. Sources: torch's cuda/__init__.py and transformers' modeling_flash_attention_utils.py.
AMPERE = (8, 0)  # bf16, tf32 and FlashAttention 2
HOPPER = (9, 0)
BLACKWELL = (10, 0)
TURING = (7, 5)
FLASH_ATTENTION_NEEDS = {"flash_attention_2": AMPERE, "flash_attention_3": AMPERE, "flash_attention_4": HOPPER}
ATTENTIONS = ("sdpa", "eager", "flex_attention", *FLASH_ATTENTION_NEEDS, "paged_attention", "sdpa_paged", "eager_paged")

FIRST_CUDA_FOR_BLACKWELL = (12, 8)
FIRST_CUDA_THAT_NEEDS_TURING = (13, 0)
TORCH_WHEELS_LACK_BLACKWELL = VersionRange("torch", before="2.7")

# accelerate's utils/environment.py: on older drivers these GPUs report a peer-to-peer link that hangs.
GPUS_WITHOUT_PEER_TO_PEER = "RTX40"
FIRST_DRIVER_THAT_KNOWS_IT = (550, 40, 7)


class SdpaKernels(NamedTuple):
    """Those beyond the memory-efficient and the math kernel, which every GPU has. Both take only 16 bits."""

    has_flash: bool
    has_cudnn: bool  # by default, which is where TRL's `pad_to_multiple_of: auto` pads


ALL_SDPA_KERNELS = SdpaKernels(has_flash=True, has_cudnn=True)


def sdpa_kernels(compute_capabilities: Collection[tuple[int, int] | None]) -> SdpaKernels:
    """Of several GPUs, what takes most memory on any. An unknown one is taken to be new."""
    known = [each or HOPPER for each in compute_capabilities]
    return SdpaKernels(
        has_flash=all(each >= AMPERE for each in known),
        has_cudnn=any(major in (HOPPER[0], BLACKWELL[0]) for major, _ in known),
    )
