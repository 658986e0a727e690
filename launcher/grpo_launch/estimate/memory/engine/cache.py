"""How vLLM divides its KV pool into blocks, and how many of them a request takes."""

from collections import Counter
from dataclasses import dataclass

from grpo_launch.estimate.memory.engine.setup import Setup
from grpo_launch.estimate.memory.engine.weights import kv_heads_per_gpu
from grpo_launch.facts.model import Mixer, Model
from grpo_launch.units import ceil_div, round_up
from grpo_launch.upstream import vllm
from grpo_launch.upstream.releases import Stack


@dataclass(frozen=True)
class CacheLayout:
    """Layers of one kind form groups of equal size, and a block holds `block_tokens` for the layers of one group."""

    bytes_per_token: int  # over every layer that attends
    block_tokens: int
    block_bytes: int
    groups: tuple[Mixer, ...]
    window_tokens: int
    in_flight_tokens: int  # scheduled at once, and so held beside a window
    state_blocks: int  # of one request, in a group of linear layers
    reserved_blocks: int  # V1's null block

    def blocks_to_admit(self, tokens: int) -> int:
        """What vLLM demands at start-up for a request this long: its peak, during prefill."""
        return sum(self._blocks(mixer, tokens, self.in_flight_tokens) for mixer in self.groups)

    def blocks_to_hold(self, tokens: int) -> int:
        """What a request this long keeps while it decodes."""
        return sum(self._blocks(mixer, tokens, 1) for mixer in self.groups)

    def _blocks(self, mixer: Mixer, tokens: int, in_flight_tokens: int) -> int:
        if mixer is Mixer.LINEAR:
            return self.state_blocks
        if mixer is Mixer.SLIDING:  # one more, as the window need not start with a block
            return ceil_div(min(self.window_tokens - 1 + in_flight_tokens, tokens), self.block_tokens) + 1
        if mixer is Mixer.CHUNKED:
            tokens = min(self.window_tokens + in_flight_tokens, tokens)
        return ceil_div(max(1, tokens), self.block_tokens)


def cache_layout(model: Model, setup: Setup, stack: Stack) -> CacheLayout:
    layers = _layers_by_kind(model, setup, stack)
    fewest, most = min(layers.values()), max(layers.values())
    group_size = most if most < 1.5 * fewest else fewest  # the last group of a kind is padded
    layer_token_bytes = _elements_per_token(model, setup, stack) * setup.kv_dtype_bytes
    # Every group has pages of one size, so blocks grow until one holds a linear layer's state.
    state_tokens = ceil_div(_state_bytes(model, setup), layer_token_bytes) if Mixer.LINEAR in layers else 1
    block_tokens = round_up(state_tokens, setup.block_tokens)
    return CacheLayout(
        bytes_per_token=layer_token_bytes * (len(model.layers) - layers[Mixer.LINEAR]),
        block_tokens=block_tokens,
        block_bytes=layer_token_bytes * block_tokens * group_size,
        groups=tuple(mixer for mixer, count in layers.items() for _ in range(ceil_div(count, group_size))),
        window_tokens=model.window_tokens or 0,
        in_flight_tokens=setup.batched_tokens * (2 if stack.has(vllm.TWO_BATCHES_IN_FLIGHT) else 1),
        state_blocks=2 if stack.has(vllm.CACHES_LINEAR_PREFIXES) else 1,
        reserved_blocks=0 if setup.is_v0 else 1,
    )


def _layers_by_kind(model: Model, setup: Setup, stack: Stack) -> Counter[Mixer]:
    """Where the engine cannot free what a layer no longer sees, that layer costs as much as a full one."""
    layers = Counter(model.layers_by_mixer)
    if setup.is_v0 or (len(layers) > 1 and not stack.has(vllm.GROUPS_MIXED_LAYERS)):
        layers[Mixer.FULL] += layers.pop(Mixer.SLIDING, 0)
    if not stack.has(vllm.GROUPS_CHUNKED_LAYERS):
        layers[Mixer.FULL] += layers.pop(Mixer.CHUNKED, 0)
    return +layers


def _elements_per_token(model: Model, setup: Setup, stack: Stack) -> int:
    head_dim = model.head_dim
    if Mixer.LATENT in model.layers_by_mixer:
        if stack.has(vllm.CACHES_LATENTS):  # whole on every GPU
            return int(model.config["kv_lora_rank"] + model.config["qk_rope_head_dim"])
        head_dim = 256  # padded for FlashAttention
    return 2 * kv_heads_per_gpu(model, setup.tensor_parallel) * head_dim


def _state_bytes(model: Model, setup: Setup) -> int:
    """A gated delta net's convolution and recurrent state. An unknown linear layer is assumed to be like one."""
    config = model.config
    heads = config.get("linear_num_value_heads")
    if not heads:
        return ceil_div(model.hidden_size * model.head_dim * 4, setup.tensor_parallel)
    key_dim, value_dim = config["linear_key_head_dim"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * key_dim + heads * value_dim
    convolution = channels * (config["linear_conv_kernel_dim"] - 1) * setup.dtype_bytes
    recurrent = heads * key_dim * value_dim * (4 if config.get("mamba_ssm_dtype") == "float32" else setup.dtype_bytes)
    return ceil_div(convolution + recurrent, setup.tensor_parallel)
