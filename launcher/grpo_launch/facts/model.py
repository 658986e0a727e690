"""A model's shape, as its config and its tensor headers give it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any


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

    name: str  # within its layer: "self_attn.q_proj.weight"
    shape: tuple[int, ...]  # (out, in) for a linear layer; experts come first
    role: Role
    count: int = 1

    @property
    def elements(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    has_experts: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str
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
    estimate_reason: str | None = None  # why the shape is only an estimate, which widens the margin
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the text model's, with defaults filled in

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.elements * tensor.count for tensor in self.tensors)
