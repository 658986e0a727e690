"""From the contents of config.json to a `Model`."""

from collections.abc import Mapping
from typing import Any

from grpo_launch.facts.model import Mixer, Model, Tensor
from grpo_launch.models.decoder import Decoder, decoder_tensors
from grpo_launch.models.families import ROUTER_BIAS_IS_A_BUFFER, family_of
from grpo_launch.models.fields import Fields
from grpo_launch.models.layers import layers_of, window_tokens
from grpo_launch.models.quantization import method_of, packing_of
from grpo_launch.models.vision import Wrapper, estimated_tower

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_SIZES_BY_LAYER = (
    "intermediate_size",
    "moe_intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_experts",
    "num_experts_per_tok",
    "sliding_window",
)
# Other spellings of a key, read when the usual one is missing.
_ALIASES: Mapping[str, tuple[str, ...]] = {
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


def model_from_config(name: str, config: Mapping[str, Any]) -> Model:
    whole = Fields(name, config)
    model_type = whole.text("model_type")
    if not model_type:
        raise whole.error("model_type", 'the name of an architecture, such as "llama"')
    if whole.flag("is_encoder_decoder"):
        raise whole.error("is_encoder_decoder", "false: GRPO trains decoder-only models")
    text, family = _text_model(whole)
    layers = layers_of(text, family or Decoder())
    tower, vision = _vision_tower(whole, text.size("hidden_size"))
    quantization = (whole if whole.flag("quantization_config") else text).section("quantization_config")
    has_window = any(layer.mixer in (Mixer.SLIDING, Mixer.CHUNKED) for layer in layers)
    experts = text.optional_size("num_experts") if any(layer.has_experts for layer in layers) else 0
    return Model(
        name=name,
        model_type=model_type,
        family=family_of(model_type),
        architecture=str(next(iter(whole.items("architectures")), "")),
        vocab_size=text.size("vocab_size"),
        hidden_size=text.size("hidden_size"),
        intermediate_size=text.size("intermediate_size"),
        attention_heads=text.size("num_attention_heads"),
        kv_heads=text.size("num_key_value_heads"),
        head_dim=text.size("head_dim"),
        context_tokens=text.optional_size("max_position_embeddings") or None,
        layers=layers,
        tensors=decoder_tensors(text, family or Decoder(), layers) + tower,
        tied_embeddings=text.flag("tie_word_embeddings"),
        checkpoint_dtype=written_dtype(whole) or written_dtype(text) or "float32",
        window_tokens=window_tokens(text) if has_window else None,
        experts=experts,
        experts_per_token=experts and text.size("num_experts_per_tok", 1),
        expert_intermediate_size=experts and text.size("moe_intermediate_size"),
        quantization=method_of(quantization),
        packing=packing_of(quantization),
        estimate_reason=_estimate_reason(whole, text, family, quantization),
        has_weights_in_buffers=_has_weights_in_buffers(text, family),
        config=text.values,
        vision_config=vision.values,
    )


def _has_weights_in_buffers(text: Fields, family: Decoder | None) -> bool | None:
    is_listed = str(text.values.get("model_type")).removesuffix("_text") in ROUTER_BIAS_IS_A_BUFFER
    if is_listed and text.optional_size("num_experts"):
        return True
    if family:
        return False
    return True if text.values.get("topk_method") == "noaux_tc" else None  # DeepSeek-V3's routing, under another name


def written_dtype(config: Fields) -> str | None:
    dtype = (config.text("dtype") or config.text("torch_dtype")).removeprefix("torch.")
    return {"float16": "float16", "float32": "float32", "float64": "float32", "": None}.get(dtype, "bfloat16")


def _text_model(whole: Fields) -> tuple[Fields, Decoder | None]:
    """The language model's config under its usual keys, with every size filled in."""
    text = next((whole.section(key) for key in _TEXT_SECTIONS if whole.flag(key)), whole)
    model_type = text.text("model_type", whole.text("model_type"))
    if isinstance(named := family_of(model_type), Wrapper):
        model_type = named.text_type
    family = inner if isinstance(inner := family_of(model_type), Decoder) else None
    outer = family_of(whole.text("model_type"))

    values = {**text.values, "model_type": model_type}
    for key, aliases in _ALIASES.items():
        if key not in values and (alias := next((alias for alias in aliases if alias in values), None)):
            values[key] = values[alias]
    if "tie_word_embeddings" in whole.values or (isinstance(outer, Wrapper) and outer.ties_embeddings):
        values["tie_word_embeddings"] = whole.values.get("tie_word_embeddings", values.get("tie_word_embeddings", True))
    text = Fields(whole.model_name, values, text.prefix).with_defaults(family.defaults if family else {})
    if family is None:
        _make_uniform(text)
    _fill_in_sizes(text)
    _fill_in_rotary(text)
    return text, family


def _make_uniform(text: Fields) -> None:
    """An unknown architecture may give a size for each layer, or have no attention heads at all."""
    for key in _SIZES_BY_LAYER:
        if isinstance(sizes := text.values.get(key), list):
            text.values[key] = max((size for size in sizes if isinstance(size, int)), default=None)
    text.size("num_attention_heads", max(1, text.size("hidden_size") // 128))


def _fill_in_sizes(text: Fields) -> None:
    hidden, heads = text.size("hidden_size"), text.size("num_attention_heads")
    if heads % text.size("num_key_value_heads", 1 if text.flag("multi_query") else heads):
        raise text.error("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    if text.optional_size("kv_lora_rank"):
        text.values["head_dim"] = text.size("qk_nope_head_dim") + text.size("qk_rope_head_dim", least=0)
    if text.values.get("head_dim") is None and hidden < heads:
        raise text.error("num_attention_heads", f"at most hidden_size, {hidden}")
    text.size("head_dim", hidden // heads)
    width = text.size("intermediate_size", 4 * hidden)
    if text.optional_size("num_experts"):
        text.size("moe_intermediate_size", width)
    if dense_width := text.optional_size("intermediate_size_mlp"):  # Llama 4's intermediate_size is an expert's
        text.values["intermediate_size"] = dense_width
    if text.flag("use_double_wide_mlp"):  # in some of Gemma 4's layers, and counted in all
        text.values["intermediate_size"] = 2 * width


def _fill_in_rotary(text: Fields) -> None:
    """Leaves one spelling of what transformers 4 calls rope_scaling and 5 calls rope_parameters."""
    rope = text.section("rope_scaling" if text.flag("rope_scaling") else "rope_parameters")
    if rope.flag("full_attention"):
        rope = rope.section("full_attention")
    partial = rope.fraction("partial_rotary_factor", text.fraction("partial_rotary_factor", 1.0))
    kind = "mrope" if rope.flag("mrope_section") else rope.text("rope_type") or rope.text("type", "default")
    original = rope.optional_size("original_max_position_embeddings")
    text.values["partial_rotary_factor"] = partial
    text.values["rope_scaling"] = {
        "rope_type": kind,
        "factor": rope.fraction("factor", 1.0) or 1.0,
        "original_max_position_embeddings": original or text.optional_size("original_max_position_embeddings"),
    }


def _vision_tower(whole: Fields, hidden: int) -> tuple[tuple[Tensor, ...], Fields]:
    vision = whole.section("vision_config")
    if isinstance(family := family_of(whole.text("model_type")), Wrapper):
        vision = vision.with_defaults(family.vision_defaults)
        return tuple(family.tower(whole, vision, hidden)), vision
    encoders = (encoder for encoder in (vision, whole.section("audio_config")) if encoder.values)
    return tuple(tensor for encoder in encoders for tensor in estimated_tower(encoder)), vision


def _estimate_reason(whole: Fields, text: Fields, family: Decoder | None, quantization: Fields) -> str | None:
    model_type = whole.text("model_type")
    if family is None:
        return f"the architecture {text.text('model_type')!r} is not known, so it is sized as a Llama of its dimensions"
    if not isinstance(family_of(model_type), Decoder | Wrapper):
        return f"what {model_type!r} adds around its language model is not known, so its size is estimated"
    if text.optional_size("word_embed_proj_dim") not in (0, text.size("hidden_size")):
        return "its embeddings are narrower than its layers, and are counted at the layers' width"
    if quantization.values and not packing_of(quantization):
        return f"the quantization {method_of(quantization)!r} is not known, so its weights are counted unquantized"
    return None
