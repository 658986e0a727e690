"""What releases need from the GPU, the driver and the host."""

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


def attends_with_cudnn(compute_capability: tuple[int, int] | None) -> bool:
    """Where TRL's `pad_to_multiple_of: auto` pads. An unknown GPU is taken to."""
    return compute_capability is None or compute_capability[0] in (HOPPER[0], BLACKWELL[0])
