"""What TRL's client asks of a vLLM server. Source: extras/vllm_client.py, later generation/vllm_client.py."""

from grpo_launch.upstream.launching import SERVER_IS_VLLMS_OWN
from grpo_launch.upstream.releases import VersionRange

# A plain `vllm serve` has none of these.
WORLD_SIZE_PATHS = (
    (VersionRange("trl", before="0.17"), "/get_tensor_parallel_size/"),
    (VersionRange("trl", since="0.17", before="1.11"), "/get_world_size/"),
    (SERVER_IS_VLLMS_OWN, "/get_world_size"),
)
