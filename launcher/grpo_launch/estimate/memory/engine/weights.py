"""What vLLM reports as the model's weights on one GPU: its shard of the parameters, and the rotary tables."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache

from grpo_launch.estimate.memory.engine.setup import Setup
from grpo_launch.facts.model import BITSANDBYTES_4BIT, Mixer, Model, Packing, Role, Tensor
from grpo_launch.units import MIB, ceil_div, round_up
from grpo_launch.upstream import vllm
from grpo_launch.upstream.releases import Stack

_PACKINGS = {"bitsandbytes": BITSANDBYTES_4BIT, "fp8": Packing(8)}
# Projections that vLLM loads into one tensor.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_REPLICATED = ("q_a_proj", "kv_a_proj_with_mqa")


def weights_bytes(model: Model, setup: Setup, stack: Stack) -> int:
    packing = model.packing or _PACKINGS.get(setup.quantization or "")
    splits_blocks = not stack.has(vllm.LOADS_WITHOUT_SPLITTING_BLOCKS)
    parameters = _parameter_bytes(
        model, setup.tensor_parallel, setup.data_parallel, setup.dtype_bytes, packing, splits_blocks
    )
    return parameters + _rotary_elements(model) * setup.dtype_bytes


@lru_cache(maxsize=16)
def fullest_stage(model: Model, stages: int) -> Model:
    """A pipeline's stage has its part of the layers, and at either end the embedding or the head."""
    if stages == 1:
        return model
    tensors = tuple(
        tensor if tensor.role is Role.VISION else replace(tensor, count=ceil_div(tensor.count, stages))
        for tensor in model.tensors
        if tensor.role is not Role.HEAD
    )
    return replace(model, layers=model.layers[-ceil_div(len(model.layers), stages) :], tensors=tensors)


def kv_heads_per_gpu(model: Model, tensor_parallel: int) -> int:
    """With more GPUs than KV heads, each head is replicated."""
    return max(1, model.kv_heads // tensor_parallel)


def padded_vocab(model: Model) -> int:
    return round_up(model.vocab_size, 64)


@lru_cache(maxsize=64)
def _parameter_bytes(
    model: Model,
    tensor_parallel: int,
    data_parallel: int,
    dtype_bytes: int,
    packing: Packing | None,
    splits_blocks: bool,
) -> int:
    allocations: Counter[tuple[str, int]] = Counter()
    for tensor in model.tensors:
        bits = packing.bits if packing and packing.covers(tensor) else 8 * dtype_bytes
        elements = _elements_per_gpu(tensor, model, tensor_parallel, data_parallel)
        name = ".".join(_FUSED.get(part, part) for part in tensor.name.split("."))
        allocations[name, tensor.count] += int(elements * int(bits) / 8)
        allocations[f"{name}.scales", tensor.count] += int(elements * (bits % 1) / 8)
        if packing and packing.covers(tensor) and "kv_b_proj" in name:  # MLA decodes with an unpacked copy
            allocations[f"{name}.unpacked", tensor.count] += int(elements * dtype_bytes)
    return sum(_allocated(size, splits_blocks) * count for (_, count), size in allocations.items())


def _elements_per_gpu(tensor: Tensor, model: Model, tensor_parallel: int, data_parallel: int) -> float:
    module = tensor.name.split(".")[-2:][0]
    if tensor.role in (Role.NORM, Role.ROUTER) or module in _REPLICATED:
        return tensor.elements
    if tensor.role in (Role.EMBEDDING, Role.HEAD):
        is_vocabulary = tensor.shape[:1] == (model.vocab_size,)
        return (
            tensor.elements // model.vocab_size * padded_vocab(model) / tensor_parallel
            if is_vocabulary
            else tensor.elements
        )
    if tensor.role is Role.EXPERT:
        return _expert_elements(tensor, model, tensor_parallel * data_parallel)
    if tensor.role is Role.ATTENTION:
        kv_share = kv_heads_per_gpu(model, tensor_parallel) / model.kv_heads
        if module in ("k_proj", "v_proj"):
            return tensor.elements * kv_share
        if module == "qkv_proj":
            per_head = tensor.elements / (model.attention_heads + 2 * model.kv_heads)
            return per_head * (model.attention_heads / tensor_parallel + 2 * model.kv_heads * kv_share)
    return tensor.elements / tensor_parallel


def _expert_elements(tensor: Tensor, model: Model, shards: int) -> float:
    """Experts are split over the data-parallel engines too."""
    if model.quantization != "mxfp4" or not tensor.is_expert_matrix:
        return tensor.elements / shards
    # quantization/mxfp4.py pads for Marlin's tiles. The Triton kernels' own layout pads about as much.
    width, hidden = model.expert_intermediate_size, model.hidden_size
    return tensor.elements / (width * hidden) * round_up(width // shards, 128) * round_up(hidden, 256)


def _allocated(size_bytes: int, splits_blocks: bool) -> int:
    """torch gives a tensor of 10 MiB or more a block of its own, in steps of 2 MiB, and may leave it the remainder."""
    if size_bytes < 10 * MIB:
        return size_bytes
    block_bytes = round_up(size_bytes, 2 * MIB)
    may_split = splits_blocks or size_bytes < vllm.UNSPLIT_BLOCK_BYTES
    return size_bytes if may_split and block_bytes - size_bytes > MIB else block_bytes


def _rotary_elements(model: Model) -> int:
    """The cosines and sines of every position, whatever max_model_len is. Layers that rotate alike share one table."""
    if not model.family.rotary_tables:
        return 0
    context = model.context_tokens or vllm.DEFAULT_CONTEXT_TOKENS
    rope = model.config["rope_scaling"]
    original = rope["original_max_position_embeddings"] or context
    positions = {
        "linear": context * rope["factor"],
        "dynamic": context * rope["factor"],
        "yarn": original * rope["factor"],
        "longrope": context + original,
        "mrope": 4 * context,
    }.get(rope["rope_type"], context)
    positions += (model.family.rotary_tables - 1) * context  # only the first is scaled
    if Mixer.LATENT in model.layers_by_mixer:
        return int(positions * model.config["qk_rope_head_dim"])
    return int(positions * model.head_dim * model.config["partial_rotary_factor"])
