"""Which of a decoder's layers attend how, and which have experts."""

from grpo_launch.facts.model import Layer, Mixer
from grpo_launch.probe.model.families import Family
from grpo_launch.probe.model.fields import Fields

_MIXERS = {
    "sliding_attention": Mixer.SLIDING,
    "chunked_attention": Mixer.CHUNKED,
    "linear_attention": Mixer.LINEAR,
    "mamba": Mixer.LINEAR,
    "conv": Mixer.LINEAR,
}


def layers_of(config: Fields, family: Family) -> tuple[Layer, ...]:
    mixers = _mixers(config, family, config.depth("num_hidden_layers"))
    return tuple(Layer(mixer, _has_experts(config, index)) for index, mixer in enumerate(mixers))


def window_tokens(config: Fields) -> int:
    """The sliding window or the attention chunk; 0 if there is neither."""
    is_switched_off = not config.values.get("use_sliding_window", True)
    sliding = 0 if is_switched_off else config.optional_size("sliding_window")
    return config.optional_size("attention_chunk_size") or sliding


def _mixers(config: Fields, family: Family, depth: int) -> list[Mixer]:
    if config.optional_size("kv_lora_rank"):
        return [Mixer.LATENT] * depth
    has_window = window_tokens(config) > 0
    if written := config.items("layer_types"):
        if len(written) < depth:
            raise config.error("layer_types", f"a list of {depth}, one for each of num_hidden_layers")
        mixers = [_MIXERS.get(str(kind), Mixer.FULL) for kind in written[:depth]]
        return [mixer if has_window or mixer is Mixer.LINEAR else Mixer.FULL for mixer in mixers]

    if config.optional_size("linear_num_value_heads"):
        local = Mixer.LINEAR
    elif has_window:
        local = Mixer.CHUNKED if config.optional_size("attention_chunk_size") else Mixer.SLIDING
    else:
        return [Mixer.FULL] * depth
    if family.full_every:
        keys = ("sliding_window_pattern", "full_attention_interval", "no_rope_layer_interval")
        period = next(filter(None, map(config.optional_size, keys)), family.full_every)
        return [local if (index + 1) % period else Mixer.FULL for index in range(depth)]
    first_local = config.optional_size("max_window_layers")
    return [local if index >= first_local else Mixer.FULL for index in range(depth)]


def _has_experts(config: Fields, index: int) -> bool:
    if not config.optional_size("num_experts"):
        return False
    if config.values.get("moe_layers") is not None:
        return index in config.items("moe_layers")
    step = config.optional_size("decoder_sparse_step") or config.optional_size("interleave_moe_layer_step") or 1
    is_dense = index < config.optional_size("first_k_dense_replace") or index in config.items("mlp_only_layers")
    return not is_dense and (index + 1) % step == 0
