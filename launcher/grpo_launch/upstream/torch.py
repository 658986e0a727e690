"""What each release of PyTorch does."""

from grpo_launch.upstream.releases import VersionRange

# fsdp/_fully_shard/_fsdp_state.py. Earlier releases ignore `reshard_after_forward` for the outermost unit.
FSDP2_RESHARDS_THE_ROOT = VersionRange("torch", since="2.8")

# nn/functional.py. Only the flash, cuDNN and math kernels take fewer key heads than query heads.
EFFICIENT_ATTENTION_SHARES_NO_KEYS = VersionRange("torch", before="2.14")
