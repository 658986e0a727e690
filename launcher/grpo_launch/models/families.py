"""What transformers builds for each `model_type`, and the defaults that it gives a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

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


@dataclass(frozen=True)
class Classic:
    """The module names of a decoder with LayerNorm, biases and an MLP of two matrices."""

    embedding: str
    attention_in: tuple[str, ...]  # one fused projection, or three
    attention_out: str
    mlp: tuple[str, str]
    final_norm: str
    positions: str | None = None  # a learned table
    extra_positions: int = 0
    head_bias: bool = False


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    norms: tuple[str, ...] = _TWO_NORMS
    qkv_bias: str | bool = "attention_bias"  # the config key that decides, or the answer
    output_bias: str | bool = "attention_bias"
    qk_norm: Literal["head", "projection", "optional"] | None = None  # "optional": per head, if use_qk_norm
    fused_qkv: bool = False
    fused_gate_up: bool = False
    gated_query: bool = False  # q_proj also makes a gate for the output
    sinks: bool = False
    full_every: int = 0  # each such layer attends to everything, and the others do not
    shared_expert: str = "mlp.shared_experts"
    router: str = "mlp.gate"
    mlp: str = "mlp"
    expert_bias: bool = False
    router_bias_is_a_buffer: bool = False  # e_score_correction_bias
    classic: Classic | None = None


def _defaults(*shape: int | None, **others: Any) -> dict[str, Any]:
    """`shape` follows _SHAPE_KEYS. None is derived from the other sizes."""
    return {**dict(zip(_SHAPE_KEYS, shape, strict=True)), **others}


_NO_BIAS = Family(qkv_bias=False, output_bias=False)
_LLAMA = Family(_defaults(32000, 4096, 11008, 32, 32, None, 2048))
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = Family(_defaults(151936, 4096, 22016, 32, 32, 32, 32768, **_QWEN_WINDOW), qkv_bias=True, output_bias=False)
_QWEN2_VL = replace(_QWEN2, defaults=_defaults(152064, 8192, 29568, 80, 64, 8, 32768, **_QWEN_WINDOW))
_QWEN3 = Family({**_QWEN2.defaults, "head_dim": 128}, qk_norm="head")
_DELTA_NET = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN_HYBRID = Family(qk_norm="head", gated_query=True, full_every=4, shared_expert="mlp.shared_expert")
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_OLMO = _defaults(50304, 4096, 11008, 32, 32, None, 2048)
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_GLM = _defaults(151552, 4096, 13696, 40, 32, 2, 131072, head_dim=128, attention_bias=True, partial_rotary_factor=0.5)


def _experts(count: int, per_token: int | None, width: int | None = None, **others: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width, **others}


FAMILIES: Mapping[str, Family] = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "mistral": replace(_NO_BIAS, defaults=_defaults(32000, 4096, 14336, 32, 32, 8, 131072, sliding_window=4096)),
    "ministral3": replace(_NO_BIAS, defaults=_defaults(131072, 4096, 14336, 34, 32, 8, 262144, head_dim=128)),
    "mixtral": replace(_NO_BIAS, defaults=_defaults(32000, 4096, 14336, 32, 32, 8, 131072, **_experts(8, 2))),
    "smollm3": Family(
        _defaults(128256, 2048, 11008, 36, 16, 4, 32768, tie_word_embeddings=True, use_sliding_window=False)
    ),
    "seed_oss": Family(
        _defaults(155136, 4096, 27648, 64, 80, 8, 524288, head_dim=128, attention_bias=True),
        output_bias="attention_out_bias",
    ),
    "qwen2": _QWEN2,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_moe": Family(
        _defaults(151936, 2048, 5632, 24, 16, 16, 32768, qkv_bias=True, **_QWEN_WINDOW)
        | _experts(60, 4, 1408, shared_expert_intermediate_size=5632),
        qkv_bias="qkv_bias",
        output_bias=False,
        shared_expert="mlp.shared_expert",
    ),
    "qwen3": _QWEN3,
    "qwen3_vl_text": replace(_QWEN3, defaults={**_QWEN3.defaults, "max_position_embeddings": 128000}),
    "qwen3_moe": Family(
        _defaults(151936, 2048, 6144, 24, 32, 4, 32768, use_sliding_window=False, **_experts(128, 8, 768)),
        qk_norm="head",
    ),
    "qwen3_vl_moe_text": Family(
        _defaults(151936, 2048, 5632, 24, 16, 16, 128000, **_experts(60, 4, 1408)), qk_norm="head"
    ),
    "qwen3_next": replace(
        _QWEN_HYBRID,
        defaults=_defaults(151936, 2048, 5632, 48, 16, 2, 32768, **_DELTA_NET)
        | _experts(512, 10, 512, shared_expert_intermediate_size=512),
    ),
    "qwen3_5_text": replace(_QWEN_HYBRID, defaults=_defaults(248320, 4096, 12288, 32, 16, 4, 32768, **_DELTA_NET)),
    "qwen3_5_moe_text": replace(
        _QWEN_HYBRID,
        defaults=_defaults(248320, 2048, None, 40, 16, 2, 32768, **_DELTA_NET)
        | _experts(256, 8, 512, shared_expert_intermediate_size=512),
    ),
    "gemma": Family(_defaults(256000, 3072, 24576, 28, 16, 16, 8192, **_GEMMA)),
    "gemma2": Family(
        _defaults(256000, 2304, 9216, 26, 8, 4, 8192, sliding_window=4096, final_logit_softcapping=30.0, **_GEMMA)
        | {"attn_logit_softcapping": 50.0},
        norms=_GEMMA_NORMS,
        full_every=2,
    ),
    "gemma3_text": Family(
        _defaults(262208, 2304, 9216, 26, 8, 4, 131072, sliding_window=4096, **_GEMMA),
        norms=_GEMMA_NORMS,
        qk_norm="head",
        full_every=6,
    ),
    "phi3": replace(
        _NO_BIAS, defaults=_defaults(32064, 3072, 8192, 32, 32, None, 4096), fused_qkv=True, fused_gate_up=True
    ),
    "olmo2": Family(_OLMO, norms=_OLMO_NORMS, qk_norm="projection"),
    "olmo3": Family({**_OLMO, "sliding_window": 4096}, norms=_OLMO_NORMS, qk_norm="projection", full_every=4),
    "olmoe": Family(_defaults(50304, 2048, 2048, 16, 16, None, 4096, **_experts(64, 8)), qk_norm="projection"),
    "glm": Family(_GLM, output_bias=False, fused_gate_up=True),
    "glm4": Family(_GLM, norms=_GLM_NORMS, output_bias=False, fused_gate_up=True),
    "glm4_moe": Family(
        _defaults(151552, 4096, 10944, 46, 96, 8, 131072, partial_rotary_factor=0.5)
        | _experts(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1),
        output_bias=False,
        qk_norm="optional",
        router_bias_is_a_buffer=True,
    ),
    "gpt_oss": Family(
        _defaults(201088, 2880, 2880, 36, 64, 8, 131072, head_dim=64, sliding_window=128, attention_bias=True)
        | _experts(128, 4),
        sinks=True,
        full_every=2,
        router="mlp.router",
        expert_bias=True,
    ),
    "deepseek_v2": Family(
        _defaults(102400, 4096, 11008, 32, 32, None, 2048, **_LATENT) | _experts(64, None, 1407, n_shared_experts=2)
    ),
    "deepseek_v3": Family(
        _defaults(129280, 7168, 18432, 61, 128, 128, 4096, **_LATENT)
        | _experts(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3),
        router_bias_is_a_buffer=True,
    ),
    "llama4_text": Family(
        _defaults(202048, 5120, 8192, 48, 40, 8, 131072, head_dim=128, attention_chunk_size=8192)
        | _experts(16, 1, intermediate_size_mlp=16384, n_shared_experts=1),
        full_every=4,
        mlp="feed_forward",
        router="feed_forward.router",
        shared_expert="feed_forward.shared_expert",
    ),
    "gpt2": Family(
        _defaults(50257, 768, None, 12, 12, None, 1024, tie_word_embeddings=True),
        norms=("ln_1", "ln_2"),
        qkv_bias=True,
        classic=Classic("wte", ("attn.c_attn",), "attn.c_proj", ("mlp.c_fc", "mlp.c_proj"), "ln_f", positions="wpe"),
    ),
    "gpt_neox": Family(
        _defaults(50432, 6144, 24576, 44, 64, None, 2048, attention_bias=True, partial_rotary_factor=0.25),
        classic=Classic(
            "embed_in",
            ("attention.query_key_value",),
            "attention.dense",
            ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
            "final_layer_norm",
        ),
    ),
    "phi": Family(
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
    ),
    "opt": Family(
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
    ),
}

# The language model inside each multimodal wrapper, where its text_config does not say.
TEXT_MODEL_TYPES: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}

# Other spellings of a key, read when the usual one is missing.
ALIASES: Mapping[str, tuple[str, ...]] = {
    "vocab_size": ("padded_vocab_size",),
    "hidden_size": ("n_embd", "d_model", "n_embed"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_sequence_length", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "moe_intermediate_size": ("expert_ffn_hidden_size",),
    "head_dim": ("attention_head_dim",),
    "first_k_dense_replace": ("num_dense_layers",),
    "partial_rotary_factor": ("rotary_pct",),
}
