"""How TRL's releases hand images to the trainer and to vLLM.

Sources: TRL's trainer/grpo_trainer.py, generation/vllm_generation.py and scripts/vllm_serve.py; vLLM's
multimodal/processing and models/siglip.py; transformers' modeling_siglip.py.
"""

from grpo_launch.upstream.releases import VersionRange

# Up to 0.23 it raises if the image tokens alone are over the limit. Later it cuts them, and the model raises.
TRUNCATES_PROMPTS_WITH_IMAGES = VersionRange("trl", since="0.20", before="0.26")
# It sends the processor's token ids beside the images, and vLLM expands the first placeholder that it finds again.
SENDS_EXPANDED_PROMPTS = VersionRange("trl", since="0.29.1")
SERVER_EXPANDS_PROMPTS = VersionRange("trl", before="1.11")
EXPANSION_RETURNS_NO_TEXT = VersionRange("vllm", since="0.11.1")  # the form that the workaround is written for
# SiglipVisionModel lost its inner `vision_model`, which vLLM's still has. TRL 1.21 sends the checkpoint's names.
SYNC_MISNAMES_SIGLIP = (VersionRange("trl", before="1.21"), VersionRange("transformers", since="5.6"))
# It cuts `pixel_values` by row or by image, or asks the processor for `num_patches`, which only InternVL's returns.
LOSES_COUNT_OF_TILES = VersionRange("trl", since="0.20", before="1.21")
