"""What each release of PyTorch does."""

from grpo_launch.upstream.releases import VersionRange

# fsdp/_fully_shard/_fsdp_state.py. Earlier releases ignore `reshard_after_forward` for the outermost unit.
FSDP2_RESHARDS_THE_ROOT = VersionRange("torch", since="2.8")
