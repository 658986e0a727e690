"""The parameters of the vision towers and projectors around a language model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from grpo_launch.facts.family import Family
from grpo_launch.facts.model import Role, Tensor
from grpo_launch.models.decoder import linear, norm
from grpo_launch.models.fields import Fields
from grpo_launch.models.image_processors import ImageProcessor, Settings

_CHANNELS = 3


@dataclass(frozen=True)
class Wrapper(Family):
    """A family that puts a vision tower before a language model."""

    text_type: str  # the language model, where text_config does not say
    # From the wrapper's config, its vision_config and the language model's hidden size.
    tower: Callable[[Fields, Fields, int], Iterator[Tensor]]
    vision_defaults: Mapping[str, object]
    image_processor: Callable[[Settings, Settings], ImageProcessor | None]
    ties_embeddings: bool = False  # by default, whatever its language model's default is


def _linear(name: str, outputs: int, inputs: int, *, bias: bool = True) -> Iterator[Tensor]:
    return linear(name, outputs, inputs, Role.VISION, bias=bias)


def _norm(name: str, width: int, *, bias: bool = True) -> Iterator[Tensor]:
    return norm(name, width, Role.VISION, bias=bias)


def _repeated(count: int, prefix: str, *parts: Iterable[Tensor]) -> Iterator[Tensor]:
    if count:
        yield from (replace(tensor, name=f"{prefix}.{tensor.name}", count=count) for tensor in chain(*parts))


def _squares(prefix: str, names: Iterable[str], width: int, *, bias: bool = True) -> Iterator[Tensor]:
    for name in names:
        yield from _linear(f"{prefix}.{name}", width, width, bias=bias)


def _mlp(up: str, down: str, inputs: int, inner: int, outputs: int, *, bias: bool = True) -> Iterator[Tensor]:
    return chain(_linear(up, inner, inputs, bias=bias), _linear(down, outputs, inner, bias=bias))


def _gated_mlp(prefix: str, width: int, inner: int, *, bias: bool) -> Iterator[Tensor]:
    yield from _linear(f"{prefix}.gate_proj", inner, width, bias=bias)
    yield from _mlp(f"{prefix}.up_proj", f"{prefix}.down_proj", width, inner, width, bias=bias)


def _qwen_trunk(vision: Fields, width: int, mlp: Iterable[Tensor], *, norm_bias: bool) -> Iterator[Tensor]:
    patch = vision.size("patch_size")
    shape = (width, _CHANNELS, vision.size("temporal_patch_size", 2), patch, patch)
    yield Tensor("visual.patch_embed.proj.weight", shape, Role.VISION)
    yield from _repeated(
        vision.depth("depth"),
        "visual.blocks",
        _norm("norm1", width, bias=norm_bias),
        _norm("norm2", width, bias=norm_bias),
        _linear("attn.qkv", 3 * width, width),
        _linear("attn.proj", width, width),
        mlp,
    )


def qwen2_vl(wrapper: Fields, vision: Fields, hidden: int) -> Iterator[Tensor]:
    width = vision.size("embed_dim")
    merged = width * vision.size("spatial_merge_size", 2) ** 2
    mlp = _mlp("mlp.fc1", "mlp.fc2", width, int(width * vision.fraction("mlp_ratio", 4)), width)
    yield from _qwen_trunk(vision, width, mlp, norm_bias=True)
    yield from _norm("visual.merger.ln_q", width)
    yield from _mlp("visual.merger.mlp.0", "visual.merger.mlp.2", merged, merged, vision.size("hidden_size"))


def qwen2_5_vl(wrapper: Fields, vision: Fields, hidden: int) -> Iterator[Tensor]:
    width = vision.size("hidden_size")
    merged = width * vision.size("spatial_merge_size", 2) ** 2
    mlp = _gated_mlp("mlp", width, vision.size("intermediate_size"), bias=True)
    yield from _qwen_trunk(vision, width, mlp, norm_bias=False)
    yield from _norm("visual.merger.ln_q", width, bias=False)
    yield from _mlp("visual.merger.mlp.0", "visual.merger.mlp.2", merged, merged, vision.size("out_hidden_size"))


def qwen3_vl(wrapper: Fields, vision: Fields, hidden: int, *, has_deepstack: bool = True) -> Iterator[Tensor]:
    width = vision.size("hidden_size")
    merged = width * vision.size("spatial_merge_size", 2) ** 2
    mlp = _mlp("mlp.linear_fc1", "mlp.linear_fc2", width, vision.size("intermediate_size"), width)
    yield from _qwen_trunk(vision, width, mlp, norm_bias=True)
    yield Tensor("visual.patch_embed.proj.bias", (width,), Role.VISION)
    yield from _linear("visual.pos_embed", vision.size("num_position_embeddings", 2304), width, bias=False)
    merger = tuple(_mlp("linear_fc1", "linear_fc2", merged, merged, vision.size("out_hidden_size")))
    yield from _repeated(1, "visual.merger", _norm("norm", width), merger)
    if has_deepstack:
        stacked = len(vision.items("deepstack_visual_indexes"))
        yield from _repeated(stacked, "visual.deepstack_merger_list", _norm("norm", merged), merger)


def gemma3(wrapper: Fields, vision: Fields, hidden: int) -> Iterator[Tensor]:
    width, patch = vision.size("hidden_size"), vision.size("patch_size")
    mlp = tuple(_mlp("mlp.fc1", "mlp.fc2", width, vision.size("intermediate_size"), width))
    yield Tensor("vision_tower.embeddings.patch_embedding.weight", (width, _CHANNELS, patch, patch), Role.VISION)
    yield Tensor("vision_tower.embeddings.patch_embedding.bias", (width,), Role.VISION)
    positions = (vision.size("image_size") // patch) ** 2
    yield from _linear("vision_tower.embeddings.position_embedding", positions, width, bias=False)
    yield from _repeated(
        vision.depth("num_hidden_layers"),
        "vision_tower.encoder.layers",
        _norm("layer_norm1", width),
        _norm("layer_norm2", width),
        _squares("self_attn", ("q_proj", "k_proj", "v_proj", "out_proj"), width),
        mlp,
    )
    yield from _norm("vision_tower.post_layernorm", width)
    if vision.flag("vision_use_head"):
        pooling = _linear("attention.in_proj", 3 * width, width), _linear("attention.out_proj", width, width)
        probe = Tensor("probe", (1, 1, width), Role.VISION)
        yield from _repeated(1, "vision_tower.head", [probe], *pooling, _norm("layernorm", width), mlp)
    yield Tensor("multi_modal_projector.mm_input_projection_weight", (width, hidden), Role.VISION)
    yield from _norm("multi_modal_projector.mm_soft_emb_norm", width, bias=False)


def llama4(wrapper: Fields, vision: Fields, hidden: int) -> Iterator[Tensor]:
    width, patch, inner = map(vision.size, ("hidden_size", "patch_size", "intermediate_size"))
    positions = (vision.size("image_size") // patch) ** 2 + 1
    yield Tensor("vision_model.class_embedding", (width,), Role.VISION)
    yield Tensor("vision_model.positional_embedding_vlm", (positions, width), Role.VISION)
    yield from _linear("vision_model.patch_embedding.linear", width, _CHANNELS * patch**2, bias=False)
    yield from _repeated(1, "vision_model", _norm("layernorm_pre", width), _norm("layernorm_post", width))
    yield from _repeated(
        vision.depth("num_hidden_layers"),
        "vision_model.model.layers",
        _norm("input_layernorm", width),
        _norm("post_attention_layernorm", width),
        _squares("self_attn", ("q_proj", "k_proj", "v_proj", "o_proj"), width),
        _mlp("mlp.fc1", "mlp.fc2", width, inner, width),
    )
    adapted = vision.size("projector_output_dim", 4096)
    adapter = _mlp("fc1", "fc2", inner, vision.size("projector_input_dim", 4096), adapted, bias=False)
    yield from _repeated(1, "vision_model.vision_adapter.mlp", adapter)
    yield from _linear("multi_modal_projector.linear_1", hidden, vision.size("vision_output_dim", 7680), bias=False)


def mistral3(wrapper: Fields, vision: Fields, hidden: int) -> Iterator[Tensor]:
    width, patch = vision.size("hidden_size"), vision.size("patch_size")
    yield Tensor("vision_tower.patch_conv.weight", (width, _CHANNELS, patch, patch), Role.VISION)
    yield from _norm("vision_tower.ln_pre", width, bias=False)
    yield from _repeated(
        vision.depth("num_hidden_layers"),
        "vision_tower.transformer.layers",
        _norm("attention_norm", width, bias=False),
        _norm("ffn_norm", width, bias=False),
        _squares("attention", ("q_proj", "k_proj", "v_proj", "o_proj"), width, bias=False),
        _gated_mlp("feed_forward", width, vision.size("intermediate_size"), bias=False),
    )
    yield from _repeated(
        1,
        "multi_modal_projector",
        _norm("norm", width, bias=False),
        _linear("patch_merger.merging_layer", width, width * wrapper.size("spatial_merge_size", 2) ** 2, bias=False),
        _mlp("linear_1", "linear_2", width, hidden, hidden, bias=wrapper.flag("multimodal_projector_bias")),
    )


def estimated_tower(vision: Fields) -> Iterator[Tensor]:
    """A plain vision transformer of the sizes given, or else of ViT-L's."""
    width = vision.optional_size("embed_dim") or vision.optional_size("hidden_size") or 1024
    depth = vision.optional_size("num_hidden_layers") or vision.optional_size("depth") or 24
    inner = vision.optional_size("intermediate_size") or 4 * width
    attention = _squares("self_attn", ("q_proj", "k_proj", "v_proj", "o_proj"), width)
    return _repeated(depth, "vision_tower.layers", attention, _mlp("mlp.fc1", "mlp.fc2", width, inner, width))
