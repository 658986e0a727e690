"""What releases need from the GPU, the driver and the host."""

from grpo_launch.units import MIB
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

# vLLM. Sources: config/model.py, platforms/, layers/quantization/ and device_communicators/shm_broadcast.py.
AUTO_DTYPE_KEEPS_UNSUPPORTED_BF16 = VersionRange("vllm", before="0.9")  # later releases fall back to float16
FP8_NEEDS_AMPERE = VersionRange("vllm", before="0.11")  # Turing is enough by 0.17
DEVICE_IDS_MUST_BE_INTEGERS = VersionRange("vllm", before="0.24")  # UUIDs work by 0.32
TARGET_DEVICE_PICKS_THE_BACKEND = VersionRange("vllm", since="0.32")  # earlier, the variable only steers a build
SERVER_CHECKS_SHARED_MEMORY = VersionRange("vllm", since="0.32")
SERVER_QUEUE_BYTES = 10 * 16 * MIB  # the first of the queues between a server and its tensor-parallel workers

# Without the flash-attn package, a kernel from the Hub stands in if `kernels` is installed.
HUB_KERNELS_REPLACE_FLASH_ATTN = VersionRange("transformers", since="4.56")

# op_builder/fp_quantizer.py asks nvcc for its version at import, and cpu_adam.py builds against the CUDA toolkit.
# Neither does by 0.19.9.
DEEPSPEED_NEEDS_CUDA_TOOLKIT = VersionRange("deepspeed", before="0.19.1")

# accelerate's utils/environment.py: on older drivers these GPUs report a peer-to-peer link that hangs.
GPUS_WITHOUT_PEER_TO_PEER = "RTX40"
FIRST_DRIVER_THAT_KNOWS_IT = (550, 40, 7)
