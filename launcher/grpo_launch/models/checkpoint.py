"""What a checkpoint's own tensors add to, or correct in, the shape that its config gives."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from grpo_launch.facts.model import Model, Role, Tensor
from grpo_launch.models.headers import Stored, is_embedding

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_LAYER_PREFIX = re.compile(r"^.*?\.\d+\.")
_NUMBER = re.compile(r"\.\d+\.")

# The first that matches a tensor's name decides.
_ROLES = (
    (re.compile(r"vis(ion|ual)|audio|projector"), Role.VISION),
    (re.compile(r"norm|\bln_"), Role.NORM),
    (re.compile(r"^(\w+\.)*(lm_head|embed_out|output)\.\w+$"), Role.HEAD),
    (re.compile(r"embed|\bw[tp]e\b"), Role.EMBEDDING),
    (re.compile(r"router|\.gate\."), Role.ROUTER),
    (re.compile(r"\.experts\."), Role.EXPERT),
    (re.compile(r"att(n|ention)|mixer|mamba|conv"), Role.ATTENTION),
)


def with_checkpoint(model: Model, stored: Mapping[str, Stored], *, dtype_is_written: bool) -> Model:
    """`stored` holds at least the embedding's shard, and every shard if the model is an estimate."""
    embeddings = [name for name in stored if is_embedding(name) and _role(name) is Role.EMBEDDING]
    embedding = stored[min(embeddings, key=len)] if embeddings else None
    if embedding and len(embedding.shape) == 2:
        model = replace(model, embedding_rows=embedding.shape[0])
        if not dtype_is_written:
            model = replace(model, checkpoint_dtype=_DTYPES.get(embedding.dtype, model.checkpoint_dtype))
    if not model.estimate_reason or model.quantization or not embedding:  # packed shapes are not the parameters'
        return model
    tensors = _tensors(stored)
    return replace(
        model,
        tensors=tensors,
        tied_embeddings=not any(tensor.role is Role.HEAD for tensor in tensors),
        estimate_reason=f"the architecture {model.model_type!r} is not fully known: its weights are counted from the "
        "checkpoint, but its activations and KV cache are sized as a Llama's",
    )


def _role(name: str) -> Role:
    return next((role for pattern, role in _ROLES if pattern.search(name)), Role.MLP)


def _tensors(stored: Mapping[str, Stored]) -> tuple[Tensor, ...]:
    counts: Counter[Tensor] = Counter()
    for name, entry in stored.items():
        role = _role(name)
        within_layer = name if role is Role.VISION else _LAYER_PREFIX.sub("", name)
        counts[Tensor(_NUMBER.sub(".", within_layer), entry.shape, role)] += 1
    return tuple(replace(tensor, count=count) for tensor, count in counts.items())
