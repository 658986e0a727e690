"""Passes through a whole model, as the few moments at which their memory can peak."""

from collections import Counter
from dataclasses import dataclass

from grpo_launch.facts.model import Mixer, Model
from grpo_launch.memory.training.head import HeadCost
from grpo_launch.memory.training.layers import Layers
from grpo_launch.memory.training.loading import FLOAT32, Attention

_SAMPLING_COPIES = 4  # of one position's float32 logits: the original, the scaled and filtered ones, the softmax


@dataclass(frozen=True)
class Moment:
    activations: float = 0
    logits: float = 0
    weight_casts: float = 0
    kv_cache: float = 0
    fresh_gradients: float = 0  # computed, and not yet added to the model's or reduced
    finished_gradients: float | None = None  # bytes, as on one GPU; None before the backward pass reaches a weight


def training_moments(layers: Layers, head: HeadCost, *, checkpointing: bool, accumulates: bool) -> list[Moment]:
    """`accumulates`: the gradients of an earlier micro-batch are there already."""
    model, weights, stream = layers.model, layers.weights, layers.stream
    costs = [(layers.cost(layer), count) for layer, count in Counter(model.layers).items()]
    cached_casts = sum(cost.cached_casts * count for cost, count in costs)
    if checkpointing:
        stored, kept_casts = len(model.layers) * stream + layers.shared, 0.0
        # In float32 the first norm keeps the very tensor that the checkpoint does.
        overlap = stream if layers.loading.stream_bytes == FLOAT32 else 0
    else:
        stored, kept_casts, overlap = sum(cost.saved * count for cost, count in costs), cached_casts, 0
    final_norm = layers.norm(model.hidden_size, layers.loading.stream_bytes)
    at_head = stored + final_norm.saved + stream

    head_gradient = weights.gradient_bytes(weights.head)
    # A tied head's gradient waits for the embedding's, so it is not yet the model's.
    waiting = head_gradient if weights.head_is_embedding else 0
    everything = weights.trainable_bytes - weights.unused_bytes
    embedding_gradient = weights.gradient_bytes(weights.embedding)
    moments = [
        Moment(at_head, head.forward, cached_casts),
        Moment(at_head, head.loss, kept_casts),
        Moment(at_head, head.backward, kept_casts),
        Moment(stored + final_norm.saved + final_norm.backward, 0, kept_casts, 0, waiting, head_gradient - waiting),
        Moment(
            stream,
            fresh_gradients=waiting + embedding_gradient,
            finished_gradients=everything - embedding_gradient,
        ),
    ]
    for cost, _ in costs:
        working = (cost.backward if accumulates else cost.first_backward) + stream - overlap
        if checkpointing:
            moments.append(Moment(stored + stream + cost.inference, 0, cached_casts))
            working = max(working, cost.forward + cost.cached_casts + 2 * stream - overlap)
            top, bottom = stored + working, stream + layers.shared + working
        else:
            moments.append(Moment(stored - cost.saved + cost.forward + layers.shared, 0, cached_casts))
            top, bottom = stored - cost.saved - cost.cached_casts + working, working
        moments.append(Moment(top, 0, kept_casts, 0, waiting, head_gradient - waiting))
        moments.append(Moment(bottom, 0, 0, 0, waiting, everything - embedding_gradient - cost.gradients))
    return moments


def inference_moments(layers: Layers, head_bytes: float, *, builds_cache: bool) -> list[Moment]:
    """A forward pass without gradients."""
    costs = [(layers.cost(layer), count) for layer, count in Counter(layers.model.layers).items()]
    cached_casts = sum(cost.cached_casts * count for cost, count in costs)
    cache = _cache_bytes(layers.model, layers.sequences, layers.length, layers.loading.stream_bytes)
    cache = cache if builds_cache else 0
    # The embeddings, the layer's input, the residual and the normalized input.
    working = 4 * layers.stream + layers.shared + max((cost.inference for cost, _ in costs), default=0)
    return [Moment(working, 0, cached_casts, cache), Moment(layers.stream, head_bytes, cached_casts, cache)]


def generation_moments(prefill: Layers, completion_tokens: int) -> list[Moment]:
    """transformers' `generate`: the prompts all at once, and the last step of decoding."""
    model, loading, sequences = prefill.model, prefill.loading, prefill.sequences
    length = prefill.length + completion_tokens
    head_cast = prefill.weights.head.tensor.elements * loading.compute_bytes if loading.casts_weights else 0
    sampling = _SAMPLING_COPIES * sequences * model.vocab_size * FLOAT32
    moments = inference_moments(prefill, sampling + head_cast, builds_cache=True)
    # One layer's keys and values are copied to append to them, and again for every head that shares them.
    heads = model.kv_heads + (0 if loading.attention is Attention.FLASH else model.attention_heads)
    copies = 2 * sequences * length * heads * model.head_dim * loading.stream_bytes
    cache = _cache_bytes(model, sequences, length, loading.stream_bytes)
    return [*moments, Moment(copies, sampling, moments[0].weight_casts + head_cast, cache)]


def _cache_bytes(model: Model, sequences: int, length: int, element_bytes: int) -> float:
    """transformers caches latent attention expanded, and keeps a sliding layer's whole prompt until it decodes."""
    width = 2 * model.kv_heads * model.head_dim
    sizes = (model.config.get(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    latent = model.attention_heads * sum(size for size in sizes if isinstance(size, int))
    mixers = Counter(layer.mixer for layer in model.layers)
    attending = len(model.layers) - mixers[Mixer.LINEAR] - mixers[Mixer.LATENT]
    return sequences * length * (attending * width + mixers[Mixer.LATENT] * latent) * element_bytes
