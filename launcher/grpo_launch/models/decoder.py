"""The parameters of a language model, named and shaped as transformers 5 builds them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from grpo_launch.facts.family import Family
from grpo_launch.facts.model import Layer, Mixer, Role, Tensor
from grpo_launch.models.fields import Fields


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
class Decoder(Family):
    """A family whose tensors are known, by how they differ from Llama's."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    qkv_bias: str | bool = "attention_bias"  # the config key that decides, or the answer
    output_bias: str | bool = "attention_bias"
    qk_norm: Literal["head", "projection", "optional"] | None = None  # "optional": per head, if use_qk_norm
    fused_qkv: bool = False
    fused_gate_up: bool = False
    gated_query: bool = False  # q_proj also makes a gate for the output
    fused_delta_inputs: bool = False  # its linear attention has two input projections, not four
    sinks: bool = False
    full_every: int = 0  # each such layer attends to everything, and the others do not
    shared_expert: str = "mlp.shared_experts"
    router: str = "mlp.gate"
    mlp: str = "mlp"
    expert_bias: bool = False
    classic: Classic | None = None


def linear(name: str, outputs: int, inputs: int, role: Role, *, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", (outputs, inputs), role)
    if bias:
        yield Tensor(f"{name}.bias", (outputs,), role)


def norm(name: str, width: int, role: Role = Role.NORM, *, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", (width,), role)
    if bias:
        yield Tensor(f"{name}.bias", (width,), role)


def decoder_tensors(config: Fields, family: Decoder, layers: tuple[Layer, ...]) -> tuple[Tensor, ...]:
    counts = Counter(_ends(config, family.classic))
    for layer, repeats in Counter(layers).items():
        for tensor in _layer(config, family, layer):
            counts[tensor] += repeats
    return tuple(replace(tensor, count=count) for tensor, count in counts.items())


def _ends(config: Fields, classic: Classic | None) -> Iterator[Tensor]:
    vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
    yield from linear(classic.embedding if classic else "embed_tokens", vocab, hidden, Role.EMBEDDING)
    if classic and classic.positions:
        positions = config.size("max_position_embeddings") + classic.extra_positions
        yield from linear(classic.positions, positions, hidden, Role.EMBEDDING)
    if width := config.optional_size("hidden_size_per_layer_input"):  # Gemma 3n and 4: up to half of the model
        width *= config.size("num_hidden_layers")
        yield from linear(
            "embed_tokens_per_layer", config.size("vocab_size_per_layer_input", vocab), width, Role.EMBEDDING
        )
    yield from norm(classic.final_norm if classic else "norm", hidden, bias=bool(classic))
    if not config.flag("tie_word_embeddings"):
        yield from linear("lm_head", vocab, hidden, Role.HEAD, bias=bool(classic and classic.head_bias))


def _layer(config: Fields, family: Decoder, layer: Layer) -> Iterator[Tensor]:
    for name in family.norms:
        yield from norm(name, config.size("hidden_size"), bias=bool(family.classic))
    if family.classic:
        yield from _classic_layer(config, family, family.classic)
        return
    if layer.mixer is Mixer.LATENT:
        yield from _latent_attention(config)
    elif layer.mixer is Mixer.LINEAR and config.optional_size("linear_num_value_heads"):
        yield from _gated_delta_net(config, family)
    elif layer.mixer is Mixer.LINEAR and config.optional_size("mamba_expand"):
        yield from _mamba(config)
    else:
        yield from _attention(config, family)
    if layer.has_experts:
        yield from _experts(config, family)
    if not layer.has_experts or config.flag("enable_moe_block"):  # Gemma 4 runs both
        yield from _gated_mlp(config, family.mlp, config.size("intermediate_size"), fused=family.fused_gate_up)


def _decided(config: Fields, answer_or_key: str | bool) -> bool:
    return config.flag(answer_or_key) if isinstance(answer_or_key, str) else answer_or_key


def _attention(config: Fields, family: Decoder) -> Iterator[Tensor]:
    hidden, head_dim = config.size("hidden_size"), config.size("head_dim")
    query, key = config.size("num_attention_heads") * head_dim, config.size("num_key_value_heads") * head_dim
    if family.fused_qkv:
        outputs = {"qkv_proj": query + 2 * key}
    else:
        outputs = {"q_proj": 2 * query if family.gated_query else query, "k_proj": key, "v_proj": key}
    for name, width in outputs.items():
        yield from linear(f"self_attn.{name}", width, hidden, Role.ATTENTION, bias=_decided(config, family.qkv_bias))
    yield from linear("self_attn.o_proj", hidden, query, Role.ATTENTION, bias=_decided(config, family.output_bias))
    if family.qk_norm and (family.qk_norm != "optional" or config.flag("use_qk_norm")):
        for name, width in (("q_norm", query), ("k_norm", key)):
            yield from norm(f"self_attn.{name}", width if family.qk_norm == "projection" else head_dim)
    if family.sinks:
        yield Tensor("self_attn.sinks", (config.size("num_attention_heads"),), Role.ATTENTION)


def _latent_attention(config: Fields) -> Iterator[Tensor]:
    hidden, heads, bias = config.size("hidden_size"), config.size("num_attention_heads"), config.flag("attention_bias")
    rope, nope, value = config.optional_size("qk_rope_head_dim"), *map(config.size, ("qk_nope_head_dim", "v_head_dim"))
    kv_rank = config.size("kv_lora_rank")
    if query_rank := config.optional_size("q_lora_rank"):
        yield from linear("self_attn.q_a_proj", query_rank, hidden, Role.ATTENTION, bias=bias)
        yield from norm("self_attn.q_a_layernorm", query_rank)
        yield from linear("self_attn.q_b_proj", heads * (nope + rope), query_rank, Role.ATTENTION)
    else:
        yield from linear("self_attn.q_proj", heads * (nope + rope), hidden, Role.ATTENTION)
    yield from linear("self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden, Role.ATTENTION, bias=bias)
    yield from norm("self_attn.kv_a_layernorm", kv_rank)
    yield from linear("self_attn.kv_b_proj", heads * (nope + value), kv_rank, Role.ATTENTION)
    yield from linear("self_attn.o_proj", hidden, heads * value, Role.ATTENTION, bias=bias)


def _gated_delta_net(config: Fields, family: Decoder) -> Iterator[Tensor]:
    hidden, heads = config.size("hidden_size"), config.size("linear_num_value_heads")
    key = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    value = heads * config.size("linear_value_head_dim")
    if family.fused_delta_inputs:
        outputs = {"qkvz": 2 * key + 2 * value, "ba": 2 * heads}
    else:
        outputs = {"qkv": 2 * key + value, "z": value, "b": heads, "a": heads}
    for name, width in outputs.items():
        yield from linear(f"linear_attn.in_proj_{name}", width, hidden, Role.ATTENTION)
    yield from linear("linear_attn.out_proj", hidden, value, Role.ATTENTION)
    yield Tensor(
        "linear_attn.conv1d.weight", (2 * key + value, 1, config.size("linear_conv_kernel_dim")), Role.ATTENTION
    )
    yield Tensor("linear_attn.dt_bias", (heads,), Role.ATTENTION)
    yield Tensor("linear_attn.A_log", (heads,), Role.ATTENTION)
    yield from norm("linear_attn.norm", config.size("linear_value_head_dim"))


def _mamba(config: Fields) -> Iterator[Tensor]:
    """Its two large projections. Only architectures that are estimates have one."""
    hidden = config.size("hidden_size")
    inner = config.size("mamba_expand") * hidden
    yield from linear("mamba.in_proj", 2 * inner, hidden, Role.ATTENTION)
    yield from linear("mamba.out_proj", hidden, inner, Role.ATTENTION)


def _gated_mlp(config: Fields, name: str, width: int, *, fused: bool = False) -> Iterator[Tensor]:
    hidden, bias = config.size("hidden_size"), config.flag("mlp_bias")
    outputs = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
    for projection, rows in outputs.items():
        yield from linear(f"{name}.{projection}", rows, hidden, Role.MLP, bias=bias)
    yield from linear(f"{name}.down_proj", hidden, width, Role.MLP, bias=bias)


def _experts(config: Fields, family: Decoder) -> Iterator[Tensor]:
    hidden, count, width = map(config.size, ("hidden_size", "num_experts", "moe_intermediate_size"))
    yield from linear(family.router, count, hidden, Role.ROUTER, bias=family.expert_bias)
    for name, outputs, inputs in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
        yield Tensor(f"{family.mlp}.experts.{name}", (count, outputs, inputs), Role.EXPERT)
        if family.expert_bias:
            yield Tensor(f"{family.mlp}.experts.{name}_bias", (count, outputs), Role.EXPERT)
    if gated_width := config.optional_size("shared_expert_intermediate_size"):
        yield from _gated_mlp(config, family.shared_expert, gated_width)
        yield from linear("mlp.shared_expert_gate", 1, hidden, Role.ROUTER)
    elif shared := config.optional_size("n_shared_experts"):
        yield from _gated_mlp(config, family.shared_expert, shared * width)


def _classic_layer(config: Fields, family: Decoder, names: Classic) -> Iterator[Tensor]:
    hidden, width, bias = (
        config.size("hidden_size"),
        config.size("intermediate_size"),
        _decided(config, family.qkv_bias),
    )
    key = config.size("num_key_value_heads") * config.size("head_dim")
    outputs = (hidden + 2 * key,) if len(names.attention_in) == 1 else (hidden, key, key)
    for name, rows in zip(names.attention_in, outputs, strict=True):
        yield from linear(name, rows, hidden, Role.ATTENTION, bias=bias)
    yield from linear(names.attention_out, hidden, hidden, Role.ATTENTION, bias=bias)
    yield from linear(names.mlp[0], width, hidden, Role.MLP, bias=True)
    yield from linear(names.mlp[1], hidden, width, Role.MLP, bias=True)
