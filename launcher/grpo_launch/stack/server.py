"""What TRL's client asks of a vLLM server. Source: extras/vllm_client.py, later generation/vllm_client.py."""

from grpo_launch.stack.launching import SERVER_IS_VLLMS_OWN
from grpo_launch.stack.releases import Span

# A plain `vllm serve` has none of these.
WORLD_SIZE_PATHS = (
    (Span("trl", before="0.17"), "/get_tensor_parallel_size/"),
    (Span("trl", since="0.17", before="1.11"), "/get_world_size/"),
    (SERVER_IS_VLLMS_OWN, "/get_world_size"),
)
