"""A model's shape, as its config and its tensor headers give it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any

from grpo_launch.facts.family import Family


class Role(str, Enum):
    EMBEDDING = "embedding"
    HEAD = "head"  # absent when tied to the embedding
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERT = "expert"
    ROUTER = "router"
    NORM = "norm"
    VISION = "vision"


class Mixer(str, Enum):
    FULL = "full"
    SLIDING = "sliding"
    CHUNKED = "chunked"
    LATENT = "latent"  # MLA
    LINEAR = "linear"  # Mamba and linear attention: a fixed state instead of a KV cache


@dataclass(frozen=True)
class Tensor:
    """A parameter of transformers' model, and how many layers have one like it."""

    name: str  # within its layer: "self_attn.q_proj.weight". A vision tower's keep their path, without layer numbers
    shape: tuple[int, ...]  # (out, in) for a linear layer; experts come first
    role: Role
    count: int = 1

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def is_linear(self) -> bool:
        """The weight of a projection inside a decoder layer: what LoRA adapts and quantization shrinks."""
        return self.role in (Role.ATTENTION, Role.MLP) and len(self.shape) == 2

    @property
    def is_expert_matrix(self) -> bool:
        return self.role is Role.EXPERT and len(self.shape) == 3


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    has_experts: bool = False


@dataclass(frozen=True)
class Packing:
    """How a quantized checkpoint stores its projections. Embeddings, the head, norms and routers stay as they are."""

    bits: float  # per weight, with its share of the scales and zero points
    experts_only: bool = False

    def covers(self, tensor: Tensor) -> bool:
        return tensor.is_expert_matrix or (tensor.is_linear and not self.experts_only)


# bitsandbytes: 4 bits, and a float32 scale for each block of 64.
BITSANDBYTES_4BIT = Packing(4 + 32 / 64)


# Compared and hashed by identity, so that what is derived from a model can be cached cheaply.
@dataclass(frozen=True, eq=False)
class Model:
    name: str
    model_type: str  # for messages; what follows from it is in `family`
    family: Family
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP
    attention_heads: int
    kv_heads: int
    head_dim: int
    context_tokens: int | None
    layers: tuple[Layer, ...]
    tensors: tuple[Tensor, ...]
    tied_embeddings: bool
    checkpoint_dtype: str  # "bfloat16", "float16" or "float32"
    window_tokens: int | None = None
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate_size: int = 0
    quantization: str | None = None  # the checkpoint's quant_method
    packing: Packing | None = None  # None also where the method is unknown: such weights count at full size
    embedding_rows: int | None = None  # in the checkpoint itself; None if its headers could not be read
    adapter_of: str | None = None  # the base model, if `name` holds only a PEFT adapter
    estimate_reason: str | None = None  # why the shape is only an estimate, which widens the margin
    has_weights_in_buffers: bool | None = None  # saved, but not among its parameters. None: its family is unknown
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the text model's, with defaults filled in
    vision_config: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.elements * tensor.count for tensor in self.tensors)

    @cached_property
    def has_vision(self) -> bool:
        return any(tensor.role is Role.VISION for tensor in self.tensors)

    @cached_property
    def has_attention_sinks(self) -> bool:
        return any("sink" in tensor.name for tensor in self.tensors)

    @cached_property
    def layers_by_mixer(self) -> Mapping[Mixer, int]:
        return dict(Counter(layer.mixer for layer in self.layers))

    @cached_property
    def expert_layers(self) -> int:
        return sum(layer.has_experts for layer in self.layers)
