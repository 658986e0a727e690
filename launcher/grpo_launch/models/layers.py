"""Which of a decoder's layers attend how, and which have experts."""

from grpo_launch.facts.model import Layer, Mixer
from grpo_launch.models.decoder import Decoder
from grpo_launch.models.fields import Fields

_MIXERS = {
    "sliding_attention": Mixer.SLIDING,
    "chunked_attention": Mixer.CHUNKED,
    "linear_attention": Mixer.LINEAR,
    "mamba": Mixer.LINEAR,
    "conv": Mixer.LINEAR,
    # Blocks that are only a feed-forward network. Like a linear layer, they cache no tokens.
    "mlp": Mixer.LINEAR,
    "moe": Mixer.LINEAR,
}
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # Nemotron-H's


def layers_of(config: Fields, family: Decoder) -> tuple[Layer, ...]:
    kinds = _written_kinds(config)
    depth = config.depth("num_hidden_layers", len(kinds) or None)
    if 0 < len(kinds) < depth:
        raise config.error("layer_types", f"a list of {depth}, one for each of num_hidden_layers")
    mixers = _written_mixers(config, kinds[:depth]) if kinds else _patterned_mixers(config, family, depth)
    if config.optional_size("kv_lora_rank"):
        mixers = [mixer if mixer is Mixer.LINEAR else Mixer.LATENT for mixer in mixers]
    feed_forwards = kinds if "moe" in kinds else config.items("mlp_layer_types")
    return tuple(Layer(mixer, _has_experts(config, index, feed_forwards)) for index, mixer in enumerate(mixers))


def _written_kinds(config: Fields) -> list[str]:
    """Each layer's kind, where the config lists them."""
    pattern = [_PATTERN_LETTERS.get(letter) for letter in config.text("hybrid_override_pattern")]
    return list(map(str, config.items("layer_types") or config.items("layers_block_type") or pattern))


def window_tokens(config: Fields) -> int:
    """The sliding window or the attention chunk; 0 if there is neither."""
    is_switched_off = not config.values.get("use_sliding_window", True)
    sliding = 0 if is_switched_off else config.optional_size("sliding_window")
    return config.optional_size("attention_chunk_size") or sliding


def _written_mixers(config: Fields, kinds: list[str]) -> list[Mixer]:
    mixers = [_MIXERS.get(kind, Mixer.FULL) for kind in kinds]
    return [mixer if mixer is Mixer.LINEAR or window_tokens(config) else Mixer.FULL for mixer in mixers]


def _patterned_mixers(config: Fields, family: Decoder, depth: int) -> list[Mixer]:
    attending = config.items("attn_layer_indices") or config.items("full_attn_idxs")
    if period := config.optional_size("attn_layer_period"):
        attending = list(range(config.optional_size("attn_layer_offset"), depth, period))
    if attending:
        return [Mixer.FULL if index in attending else Mixer.LINEAR for index in range(depth)]

    if config.optional_size("linear_num_value_heads"):
        local = Mixer.LINEAR
    elif window_tokens(config):
        local = Mixer.CHUNKED if config.optional_size("attention_chunk_size") else Mixer.SLIDING
    else:
        return [Mixer.FULL] * depth
    if family.full_every:
        keys = ("sliding_window_pattern", "full_attention_interval", "no_rope_layer_interval")
        period = next(filter(None, map(config.optional_size, keys)), family.full_every)
        return [local if (index + 1) % period else Mixer.FULL for index in range(depth)]
    first_local = config.optional_size("max_window_layers")
    return [local if index >= first_local else Mixer.FULL for index in range(depth)]


def _has_experts(config: Fields, index: int, feed_forwards: list[str]) -> bool:
    if not config.optional_size("num_experts"):
        return False
    if index < len(feed_forwards):
        return feed_forwards[index] in ("sparse", "moe")
    if period := config.optional_size("expert_layer_period"):
        return index % period == config.optional_size("expert_layer_offset")
    if config.values.get("moe_layers") is not None:
        return index in config.items("moe_layers")
    step = config.optional_size("decoder_sparse_step") or config.optional_size("interleave_moe_layer_step") or 1
    is_dense = index < config.optional_size("first_k_dense_replace") or index in config.items("mlp_only_layers")
    return not is_dense and (index + 1) % step == 0
