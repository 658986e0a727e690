"""Everything that is known about each `model_type`. No other code names one.

Sources: transformers' configuration, modeling and tokenization files; PEFT's utils/constants.py; vLLM's config/ and
model_executor/models/.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from grpo_launch.facts.family import Family
from grpo_launch.models import image_processors, vision
from grpo_launch.models.decoder import Classic, Decoder
from grpo_launch.models.vision import Wrapper

_ALWAYS = "0"
_END_OF_TEXT = "<|endoftext|>"
_TWO_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_OLMO_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_GLM_NORMS = (*_TWO_NORMS, "post_self_attn_layernorm", "post_mlp_layernorm")

_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def _defaults(*shape: int | None, **others: Any) -> dict[str, Any]:
    """`shape` follows _SHAPE_KEYS. None is derived from the other sizes."""
    return {**dict(zip(_SHAPE_KEYS, shape, strict=True)), **others}


_NO_BIAS = Decoder(qkv_bias=False, output_bias=False)
_LLAMA = _defaults(32000, 4096, 11008, 32, 32, None, 2048)
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = Decoder(_defaults(151936, 4096, 22016, 32, 32, 32, 32768, **_QWEN_WINDOW), qkv_bias=True, output_bias=False)
_QWEN2_VL = replace(_QWEN2, defaults=_defaults(152064, 8192, 29568, 80, 64, 8, 32768, **_QWEN_WINDOW))
_QWEN3 = Decoder({**_QWEN2.defaults, "head_dim": 128}, qk_norm="head")
_DELTA_NET = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN_HYBRID = Decoder(
    qk_norm="head", gated_query=True, full_every=4, shared_expert="mlp.shared_expert", norm_scales_in_fp32=True
)
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3: dict[str, Any] = {"norm_scales_in_fp32": True, "context_includes_rope_factor": True}
_OLMO = _defaults(50304, 4096, 11008, 32, 32, None, 2048)
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_GLM = _defaults(151552, 4096, 13696, 40, 32, 2, 131072, head_dim=128, attention_bias=True, partial_rotary_factor=0.5)


def _experts(count: int, per_token: int | None, width: int | None = None, **others: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width, **others}


def _encoder(hidden_size: int, intermediate_size: int, layers: int, patch_size: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "patch_size": patch_size}
    return {**sizes, "num_hidden_layers": layers, "depth": layers, **others}


_QWEN2_TOWER = Wrapper(
    "qwen2_vl_text",
    vision.qwen2_vl,
    _encoder(3584, 5120, 32, 14, embed_dim=1280, hidden_act="quick_gelu", temporal_patch_size=2),
    image_processors.within_an_area,
    tower_rotates_in_fp32=True,
    tower_splits_images=True,
    checkpoints_a_frozen_tower=True,
    profiled_image_tokens=16384,
    profiled_video_frames=7,
)
_QWEN3_TOWER = Wrapper(
    "qwen3_vl_text",
    vision.qwen3_vl,
    _encoder(1152, 4304, 27, 16, out_hidden_size=3584, temporal_patch_size=2, deepstack_visual_indexes=[8, 16, 24]),
    image_processors.within_an_area,
    tower_rotates_in_fp32=True,
    tower_splits_images=True,
    profiled_image_tokens=16384,
)
_QWEN3_5_TOWER = replace(
    _QWEN3_TOWER,
    text_type="qwen3_5_text",
    norm_scales_in_fp32=True,
    tower=partial(vision.qwen3_vl, has_deepstack=False),
)

FAMILIES: Mapping[str, Family] = {
    "llama": Decoder(
        _LLAMA,
        default_tokens={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
        lora_targets_since=_ALWAYS,
        second_runner_since="0.23",
    ),
    "granite": Decoder(_LLAMA),
    "mistral": replace(
        _NO_BIAS,
        defaults=_defaults(32000, 4096, 14336, 32, 32, 8, 131072, sliding_window=4096),
        lora_targets_since=_ALWAYS,
        second_runner_since="0.23",
    ),
    "mistral3": Wrapper(
        "mistral",
        vision.mistral3,
        _encoder(1024, 4096, 24, 14),
        image_processors.within_a_side,
        ties_embeddings=True,
        joins_images=True,
        tower_keeps_every_layer=True,
        checkpoints_a_frozen_tower=True,
    ),
    "ministral3": replace(_NO_BIAS, defaults=_defaults(131072, 4096, 14336, 34, 32, 8, 262144, head_dim=128)),
    "mixtral": replace(
        _NO_BIAS,
        defaults=_defaults(32000, 4096, 14336, 32, 32, 8, 131072, **_experts(8, 2)),
        lora_targets_since=_ALWAYS,
        lora_converts_expert_targets=True,
        bugs=("sync-misnames-mixtrals-experts",),
        expert_modules=("w1", "w2", "w3"),
    ),
    "smollm3": Decoder(
        _defaults(128256, 2048, 11008, 36, 16, 4, 32768, tie_word_embeddings=True, use_sliding_window=False)
    ),
    "seed_oss": Decoder(
        _defaults(155136, 4096, 27648, 64, 80, 8, 524288, head_dim=128, attention_bias=True),
        output_bias="attention_out_bias",
    ),
    "qwen2": replace(
        _QWEN2,
        default_tokens=dict.fromkeys(("eos_token", "pad_token", "unk_token"), _END_OF_TEXT),
        lora_targets_since=_ALWAYS,
    ),
    "qwen2_vl": _QWEN2_TOWER,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl": replace(
        _QWEN2_TOWER,
        text_type="qwen2_5_vl_text",
        tower=vision.qwen2_5_vl,
        vision_defaults=_encoder(3584, 3420, 32, 14, out_hidden_size=3584, temporal_patch_size=2),
    ),
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_moe": Decoder(
        _defaults(151936, 2048, 5632, 24, 16, 16, 32768, qkv_bias=True, **_QWEN_WINDOW)
        | _experts(60, 4, 1408, shared_expert_intermediate_size=5632),
        qkv_bias="qkv_bias",
        output_bias=False,
        shared_expert="mlp.shared_expert",
        lora_converts_expert_targets=True,
        second_runner_since="0.24",
    ),
    "qwen3": replace(_QWEN3, lora_targets_since="0.16", second_runner_since="0.22"),
    "qwen3_vl": _QWEN3_TOWER,
    "qwen3_vl_text": replace(_QWEN3, defaults={**_QWEN3.defaults, "max_position_embeddings": 128000}),
    "qwen3_moe": Decoder(
        _defaults(151936, 2048, 6144, 24, 32, 4, 32768, use_sliding_window=False, **_experts(128, 8, 768)),
        qk_norm="head",
        lora_converts_expert_targets=True,
        bugs=("sync-sends-fused-experts",),
    ),
    "qwen3_vl_moe": replace(_QWEN3_TOWER, text_type="qwen3_vl_moe_text"),
    "qwen3_vl_moe_text": Decoder(
        _defaults(151936, 2048, 5632, 24, 16, 16, 128000, **_experts(60, 4, 1408)), qk_norm="head"
    ),
    "qwen3_next": replace(
        _QWEN_HYBRID,
        defaults=_defaults(151936, 2048, 5632, 48, 16, 2, 32768, **_DELTA_NET)
        | _experts(512, 10, 512, shared_expert_intermediate_size=512),
        fused_delta_inputs=True,
        lora_converts_expert_targets=True,
    ),
    "qwen3_5": _QWEN3_5_TOWER,
    "qwen3_5_text": replace(_QWEN_HYBRID, defaults=_defaults(248320, 4096, 12288, 32, 16, 4, 32768, **_DELTA_NET)),
    "qwen3_5_moe": replace(_QWEN3_5_TOWER, text_type="qwen3_5_moe_text"),
    "qwen3_5_moe_text": replace(
        _QWEN_HYBRID,
        defaults=_defaults(248320, 2048, None, 40, 16, 2, 32768, **_DELTA_NET)
        | _experts(256, 8, 512, shared_expert_intermediate_size=512),
    ),
    "gemma": Decoder(
        _defaults(256000, 3072, 24576, 28, 16, 16, 8192, **_GEMMA), norm_scales_in_fp32=True, lora_targets_since=_ALWAYS
    ),
    "gemma2": Decoder(
        _defaults(256000, 2304, 9216, 26, 8, 4, 8192, sliding_window=4096, final_logit_softcapping=30.0, **_GEMMA)
        | {"attn_logit_softcapping": 50.0},
        norms=_GEMMA_NORMS,
        full_every=2,
        overflows_in_float16=True,
        norm_scales_in_fp32=True,
        lora_targets_since=_ALWAYS,
    ),
    "gemma3": Wrapper(
        "gemma3_text",
        vision.gemma3,
        _encoder(768, 3072, 12, 16, image_size=224, vision_use_head=True),
        image_processors.one_size,
        has_siglip_tower=True,
        checkpoints_a_frozen_tower=True,
        images_attend_both_ways=True,
        rotary_tables=2,
        profiled_image_tokens=256,
        images_have_one_size=True,
        overflows_in_float16=True,
        bugs=("gemma3-needs-padded-prompts", "fsdp-seeks-gemma3s-pooling-head"),
        **_GEMMA3,
    ),
    "gemma3_text": Decoder(
        _defaults(262208, 2304, 9216, 26, 8, 4, 131072, sliding_window=4096, **_GEMMA),
        norms=_GEMMA_NORMS,
        qk_norm="head",
        full_every=6,
        lora_targets_since="0.16",
        rotary_tables=2,
        overflows_in_float16=True,
        bugs=("fsdp-seeks-gemma3s-tower",),
        **_GEMMA3,
    ),
    "phi3": replace(
        _NO_BIAS, defaults=_defaults(32064, 3072, 8192, 32, 32, None, 4096), fused_qkv=True, fused_gate_up=True
    ),
    "olmo2": Decoder(_OLMO, norms=_OLMO_NORMS, qk_norm="projection"),
    "olmo3": Decoder({**_OLMO, "sliding_window": 4096}, norms=_OLMO_NORMS, qk_norm="projection", full_every=4),
    "olmoe": Decoder(
        _defaults(50304, 2048, 2048, 16, 16, None, 4096, **_experts(64, 8)),
        qk_norm="projection",
        lora_converts_expert_targets=True,
    ),
    "glm": Decoder(_GLM, output_bias=False, fused_gate_up=True),
    "glm4": Decoder(_GLM, norms=_GLM_NORMS, output_bias=False, fused_gate_up=True, overflows_in_float16=True),
    "glm4_moe": Decoder(
        _defaults(151552, 4096, 10944, 46, 96, 8, 131072, partial_rotary_factor=0.5)
        | _experts(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1),
        output_bias=False,
        qk_norm="optional",
        lora_converts_expert_targets=True,
    ),
    "gpt_oss": Decoder(
        _defaults(201088, 2880, 2880, 36, 64, 8, 131072, head_dim=64, sliding_window=128, attention_bias=True)
        | _experts(128, 4),
        sinks=True,
        full_every=2,
        router="mlp.router",
        expert_bias=True,
        norm_scales_in_fp32=True,
        clamps_experts=True,
    ),
    "deepseek_v2": Decoder(
        _defaults(102400, 4096, 11008, 32, 32, None, 2048, **_LATENT) | _experts(64, None, 1407, n_shared_experts=2),
        lora_converts_expert_targets=True,
        second_runner_since="0.24",
    ),
    "deepseek_v3": Decoder(
        _defaults(129280, 7168, 18432, 61, 128, 128, 4096, **_LATENT)
        | _experts(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3),
        lora_converts_expert_targets=True,
    ),
    "llama4": Wrapper(
        "llama4_text",
        vision.llama4,
        _encoder(768, 5632, 34, 14, image_size=448),
        image_processors.in_tiles,
        tower_rotates_in_fp32=True,
        checkpoints_a_frozen_tower=True,
        lora_targets_since="0.16",
    ),
    "llama4_text": Decoder(
        _defaults(202048, 5120, 8192, 48, 40, 8, 131072, head_dim=128, attention_chunk_size=8192)
        | _experts(16, 1, intermediate_size_mlp=16384, n_shared_experts=1),
        full_every=4,
        mlp="feed_forward",
        router="feed_forward.router",
        shared_expert="feed_forward.shared_expert",
    ),
    "gpt2": Decoder(
        _defaults(50257, 768, None, 12, 12, None, 1024, tie_word_embeddings=True),
        norms=("ln_1", "ln_2"),
        qkv_bias=True,
        classic=Classic("wte", ("attn.c_attn",), "attn.c_proj", ("mlp.c_fc", "mlp.c_proj"), "ln_f", positions="wpe"),
        gelu_is_unfused=True,
        has_residual_dropout=True,
        default_tokens=dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
        tokenizer_drops_split_rules=True,
        lora_targets=("c_attn",),
        lora_targets_since=_ALWAYS,
        rotary_tables=0,
    ),
    "gpt_neox": Decoder(
        _defaults(50432, 6144, 24576, 44, 64, None, 2048, attention_bias=True, partial_rotary_factor=0.25),
        classic=Classic(
            "embed_in",
            ("attention.query_key_value",),
            "attention.dense",
            ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
            "final_layer_norm",
        ),
        lora_targets=("query_key_value",),
        lora_targets_since=_ALWAYS,
    ),
    "phi": Decoder(
        _defaults(51200, 2048, 8192, 24, 32, None, 2048, partial_rotary_factor=0.5),
        norms=("input_layernorm",),
        qkv_bias=True,
        classic=Classic(
            "embed_tokens",
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "self_attn.dense",
            ("mlp.fc1", "mlp.fc2"),
            "final_layernorm",
            head_bias=True,
        ),
        gelu_is_unfused=True,
        lora_targets=("q_proj", "v_proj", "fc1", "fc2"),
        lora_targets_since=_ALWAYS,
    ),
    "opt": Decoder(
        _defaults(50272, 768, 3072, 12, 12, None, 2048, tie_word_embeddings=True),
        norms=("self_attn_layer_norm", "final_layer_norm"),
        qkv_bias=True,
        classic=Classic(
            "embed_tokens",
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "self_attn.out_proj",
            ("fc1", "fc2"),
            "decoder.final_layer_norm",
            positions="embed_positions",
            extra_positions=2,
        ),
        lora_targets_since=_ALWAYS,
        rotary_tables=0,
    ),
    # The tensors of these are not known, so they are sized as a Llama of their dimensions.
    **dict.fromkeys(("bloom", "falcon"), Family(lora_targets=("query_key_value",), lora_targets_since=_ALWAYS)),
    **dict.fromkeys(("btlm", "chatglm", "codegen", "mpt", "stablelm"), Family(lora_targets_since=_ALWAYS)),
    **dict.fromkeys(
        ("deepseek_v32", "dots1", "ernie4_5_moe", "glm4_moe_lite", "hunyuan_v1_moe", "minimax", "minimax_m2"),
        Family(lora_converts_expert_targets=True),
    ),
    **dict.fromkeys(("gemma3n", "gemma3n_text"), Family(**_GEMMA3)),
    "gemma4": Family(norm_scales_in_fp32=True, lora_targets_since="0.19"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified"), Family(norm_scales_in_fp32=True)),
    "gpt_bigcode": Family(lora_targets=("c_attn",), lora_targets_since=_ALWAYS),
    **dict.fromkeys(("gpt_neo", "gptj"), Family(gelu_is_unfused=True, lora_targets_since=_ALWAYS)),
    **dict.fromkeys(("molmo2", "paligemma"), Family(images_attend_both_ways=True)),
    "nemotron_h": Family(lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"), lora_targets_since="0.20"),
    **dict.fromkeys(("rwkv", "rwkv7"), Family(lora_targets_since="0.18")),
}

# transformers keeps the trained bias of their experts' routers in a buffer, not among the parameters.
ROUTER_BIAS_IS_A_BUFFER = frozenset(
    """
    axk1 axk2 bailing_hybrid beam deepseek_v3 deepseek_v32 deepseek_v4 dots1 dots3_note ergo exaone_moe glm4_moe
    glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 hy_v4_vl inkling inkling2 inkling2_loop kimi_linear
    kolibri1 kolibri1_1 lfm2_moe longcat_flash mimo_v2_flash minicpm5_moe minimax_m2 minimax_m3_vl muse_spark
    nemotron_h solar_open step3p5 step3p7
    """.split()  # noqa: SIM905
)


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())
