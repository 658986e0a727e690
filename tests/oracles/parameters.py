"""The plan's parameter count against transformers' own model, built on the meta device."""

from collections import Counter
from copy import deepcopy

from grpo_launch.models import model_from_config
from grpo_launch.models.decoder import Decoder
from grpo_launch.models.families import FAMILIES
from grpo_launch.models.vision import Wrapper
from tests.model_configs import CONFIGS, TIED, decoder

WINDOW = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 3}
# The switches that published configs leave at their defaults.
VARIANTS = {
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 96},
    "qwen2 with a window": {"model_type": "qwen2", **WINDOW},
    "qwen3_moe with dense layers": {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "glm4_moe with norms": {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": True, "head_dim": 128},
    "deepseek_v3 with biases": {"model_type": "deepseek_v3", "attention_bias": True, "n_shared_experts": 2},
    "llama4 interleaved": {"model_type": "llama4_text", "interleave_moe_layer_step": 2},
    "gemma2 untied": {"model_type": "gemma2", "tie_word_embeddings": False},
    "gpt2 wide": {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_inner": 1000, "n_positions": 77},
    "qwen3_vl tied": {"model_type": "qwen3_vl", "tie_word_embeddings": True, "text_config": {"hidden_size": 2048}},
    "mistral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "multimodal_projector_bias": True,
        "text_config": {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "sliding_window": None},
        "vision_config": {"model_type": "pixtral", "patch_size": 14},
    },
}
# A config with nothing but its type tests every default. The other text models exist only inside their wrappers.
KNOWN_TYPES = [name for name, family in FAMILIES.items() if isinstance(family, Decoder | Wrapper)]
BARE_TYPES = [name for name in KNOWN_TYPES if not name.endswith("_text") and name != "mistral3"]
CASES = {**CONFIGS, **VARIANTS, **{f"{name} defaults": {"model_type": name} for name in BARE_TYPES}}
# Architectures without a `Decoder`, at about the sizes of published models.
# fmt: off
ESTIMATED_CASES = {
    "gemma4 with embeddings for each layer": decoder(
        "gemma4_text", "Gemma4", 262144, 1536, 6144, 35, 8, 1, 131072,
        head_dim=256, hidden_size_per_layer_input=256, num_kv_shared_layers=20, use_double_wide_mlp=True, **TIED,
    ),
    "gemma4 with experts": decoder(
        "gemma4_text", "Gemma4", 262144, 2816, 2112, 30, 16, 8, 262144, head_dim=256, hidden_size_per_layer_input=0,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704, **TIED,
    ),
    "jamba": decoder(
        "jamba", "Jamba", 65536, 4096, 14336, 32, 32, 8, 262144, num_experts=16, mamba_expand=2,
        attn_layer_period=8, attn_layer_offset=4, expert_layer_period=2, expert_layer_offset=1,
    ),
    "bamba": decoder(
        "bamba", "Bamba", 128256, 4096, 14336, 32, 32, 8, 4096, attn_layer_indices=[9, 18, 27], mamba_expand=2
    ),
    "lfm2": decoder(
        "lfm2", "Lfm2", 65536, 2048, 8192, 16, 32, 8, 128000,
        full_attn_idxs=[2, 5, 8, 10, 12, 14], block_auto_adjust_ff_dim=False, **TIED,
    ),
}
# fmt: on


def reference_model(config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    keys = {key: value for key, value in deepcopy(config).items() if key != "quantization_config"}
    auto = (
        AutoModelForImageTextToText if isinstance(FAMILIES.get(config["model_type"]), Wrapper) else AutoModelForCausalLM
    )
    with torch.device("meta"):
        return auto.from_config(AutoConfig.for_model(**keys))


def planned_sizes(model):
    """How many tensors there are of each size."""
    sizes = Counter()
    for tensor in model.tensors:
        sizes[tensor.elements] += tensor.count
    return sizes


def rows():
    """(name, planned, reference), in parameters."""
    return [
        (name, model_from_config(name, config).parameters, reference_model(config).num_parameters())
        for name, config in CASES.items()
    ]
