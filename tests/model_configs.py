"""Configs with the dimensions of published models. Keys at transformers' defaults are left out."""

import json
from functools import cache

from grpo_launch.models import model_from_config


def decoder(model_type, architecture, vocab, hidden, mlp, layers, heads, kv_heads, context, **others):
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **others,
    }


def wrapper(model_type, architecture, text, vision, **others):
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": vision,
        "torch_dtype": "bfloat16",
        **others,
    }


TIED = {"tie_word_embeddings": True}
QWEN2, QWEN3, LLAMA = ("qwen2", "Qwen2"), ("qwen3", "Qwen3"), ("llama", "Llama")
QWEN3_8B = decoder(*QWEN3, 151936, 4096, 12288, 36, 32, 8, 40960, head_dim=128)
QWEN2_7B = decoder(*QWEN2, 152064, 3584, 18944, 28, 28, 4, 32768, sliding_window=131072, use_sliding_window=False)
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK_ROPE = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}

# fmt: off
CONFIGS = {
    "tiny": decoder(*QWEN3, 512, 64, 128, 2, 4, 2, 2048, head_dim=16),
    "smollm2-135m": decoder(*LLAMA, 49152, 576, 1536, 30, 9, 3, 8192, **TIED),
    "qwen2.5-0.5b": decoder(*QWEN2, 151936, 896, 4864, 24, 14, 2, 32768, **TIED),
    "qwen2.5-1.5b": decoder(*QWEN2, 151936, 1536, 8960, 28, 12, 2, 32768, **TIED),
    "qwen2.5-3b": decoder(*QWEN2, 151936, 2048, 11008, 36, 16, 2, 32768, **TIED),
    "qwen2.5-7b": QWEN2_7B,
    "qwen2.5-14b": decoder(*QWEN2, 152064, 5120, 13824, 48, 40, 8, 131072),
    "qwen2.5-32b": decoder(*QWEN2, 152064, 5120, 27648, 64, 40, 8, 131072),
    "qwen2.5-72b": decoder(*QWEN2, 152064, 8192, 29568, 80, 64, 8, 131072),
    "qwen3-0.6b": decoder(*QWEN3, 151936, 1024, 3072, 28, 16, 8, 40960, head_dim=128, **TIED),
    "qwen3-1.7b": decoder(*QWEN3, 151936, 2048, 6144, 28, 16, 8, 40960, head_dim=128, **TIED),
    "qwen3-4b": decoder(*QWEN3, 151936, 2560, 9728, 36, 32, 8, 40960, head_dim=128, **TIED),
    "qwen3-8b": QWEN3_8B,
    "qwen3-8b-fp8": {**QWEN3_8B, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "qwen3-14b": decoder(*QWEN3, 151936, 5120, 17408, 40, 40, 8, 40960, head_dim=128),
    "qwen3-32b": decoder(*QWEN3, 151936, 5120, 25600, 64, 64, 8, 40960, head_dim=128),
    "qwen3-30b-a3b": decoder(
        "qwen3_moe", "Qwen3Moe", 151936, 2048, 6144, 48, 32, 4, 40960,
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "qwen3-next-80b": decoder("qwen3_next", "Qwen3Next", 151936, 2048, 5120, 48, 16, 2, 262144),
    "llama-2-7b": decoder(*LLAMA, 32000, 4096, 11008, 32, 32, 32, 4096, torch_dtype="float16"),
    "llama-3.2-1b": decoder(*LLAMA, 128256, 2048, 8192, 16, 32, 8, 131072, **TIED),
    "llama-3.1-8b": decoder(*LLAMA, 128256, 4096, 14336, 32, 32, 8, 131072),
    "llama-3.1-70b": decoder(*LLAMA, 128256, 8192, 28672, 80, 64, 8, 131072),
    "mistral-7b": decoder("mistral", "Mistral", 32000, 4096, 14336, 32, 32, 8, 32768, sliding_window=4096),
    "mixtral-8x7b": decoder("mixtral", "Mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, num_local_experts=8),
    "gemma-2-2b": decoder("gemma2", "Gemma2", 256000, 2304, 9216, 26, 8, 4, 8192),
    "gemma-3-1b": decoder("gemma3_text", "Gemma3", 262144, 1152, 6912, 26, 4, 1, 32768, sliding_window=512),
    "phi-4": decoder("phi3", "Phi3", 100352, 5120, 17920, 40, 40, 10, 16384),
    "granite-3.3-8b": decoder("granite", "Granite", 49159, 4096, 12800, 40, 32, 8, 131072, **TIED),
    "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 768, "n_layer": 12, "n_head": 12},
    "gpt-oss-20b": decoder(
        "gpt_oss", "GptOss", 201088, 2880, 2880, 24, 64, 8, 131072,
        num_local_experts=32, quantization_config={"quant_method": "mxfp4"},
    ),
    "deepseek-v2-lite": decoder(
        "deepseek_v2", "DeepseekV2", 102400, 2048, 10944, 27, 16, 16, 163840,
        q_lora_rank=None, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408,
        first_k_dense_replace=1, rope_scaling=DEEPSEEK_ROPE, **LATENT,
    ),
    "gemma-3-4b": wrapper(
        "gemma3", "Gemma3",
        {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
         "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27,
         "num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    ),
    "qwen2.5-vl-7b": {
        **QWEN2_7B, "model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "max_position_embeddings": 128000, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"hidden_size": 1280, "out_hidden_size": 3584},
    },
    "qwen2.5-vl-3b": {
        **decoder("qwen2_5_vl", "Qwen2_5_VL", 151936, 2048, 11008, 36, 16, 2, 128000, **TIED),
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"hidden_size": 1280, "out_hidden_size": 2048},
    },
    "qwen2-vl-7b": {
        **QWEN2_7B, "model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"],
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "vision_config": {"hidden_size": 3584},
    },
    "qwen3-vl-2b": wrapper(
        "qwen3_vl", "Qwen3VL",
        decoder("qwen3_vl_text", "Qwen3VL", 151936, 2048, 6144, 28, 16, 8, 262144, **TIED,
                rope_scaling={"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}),
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048,
         "deepstack_visual_indexes": [5, 11, 17]}, **TIED,
    ),
    "ministral-3-3b": wrapper(
        "mistral3", "Mistral3",
        decoder("ministral3", "Ministral3", 131072, 3072, 9216, 26, 32, 8, 262144, **TIED),
        {"model_type": "pixtral", "patch_size": 14, "image_size": 1540},
    ),
    "qwen3.5-2b": wrapper(
        "qwen3_5", "Qwen3_5",
        decoder("qwen3_5_text", "Qwen3_5", 248320, 2048, 6144, 24, 8, 2, 262144, linear_num_value_heads=16, **TIED),
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}, **TIED,
    ),
    "llama-4-scout-text": decoder("llama4_text", "Llama4", 202048, 5120, 8192, 48, 40, 8, 10485760),
    "llama-4-scout": wrapper(
        "llama4", "Llama4",
        {"model_type": "llama4_text", "max_position_embeddings": 10485760},
        {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096},
    ),
}
# fmt: on


def make_config(name, **changes):
    return {**CONFIGS[name], **changes}


def make_model(name="qwen2.5-0.5b", **changes):
    return model_from_config(name, make_config(name, **changes)) if changes else _unchanged_model(name)


@cache
def _unchanged_model(name):
    return model_from_config(name, CONFIGS[name])


def write_model(folder, name="qwen2.5-0.5b", **changes):
    """A model folder that holds only config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(make_config(name, **changes)))
    return folder
