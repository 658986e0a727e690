"""Passes through a whole model, as the few moments at which their memory can peak."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from grpo_launch.estimate.memory.training.head import HeadCost
from grpo_launch.estimate.memory.training.layers import Layers
from grpo_launch.estimate.memory.training.loading import FLOAT32, Attention
from grpo_launch.estimate.memory.training.points import Point
from grpo_launch.estimate.memory.training.tower import TowerCost
from grpo_launch.facts.model import Mixer, Model

_SAMPLING_COPIES = 4  # of one position's float32 logits: the original, the scaled and filtered ones, the softmax


@dataclass(frozen=True)
class Moment:
    point: Point
    activations: float
    logits: float = 0
    weight_casts: float = 0
    kv_cache: float = 0
    fresh_gradients: float = 0  # computed, and not yet added to the model's or reduced
    finished_share: float = 0  # of this pass's gradients
    of_earlier_layers: float = 0  # the part of all this that has grown through a forward pass


def training_moments(
    layers: Layers,
    tower: TowerCost,
    head: HeadCost,
    reference_pass: Iterable[Moment],
    *,
    checkpointing: bool,
    accumulates: bool,
) -> list[Moment]:
    """Between the first and the last layer these change linearly, so no other layer needs a moment of its own.

    `reference_pass` runs between the forward and the backward pass, with frozen weights, whose casts are not cached.
    `accumulates`: a gradient is added to one that exists, and does not stay.
    """
    model, weights, stream = layers.model, layers.weights, layers.stream
    cached_casts = layers.cached_casts
    head_gradient, embedding_gradient = map(weights.gradient_bytes, (weights.head, weights.embedding))
    if checkpointing:
        stored, kept_casts = len(model.layers) * stream + layers.shared, 0.0
    else:
        stored, kept_casts = layers.saved(input_has_gradient=bool(embedding_gradient or tower.gradients)), cached_casts
    final_norm = layers.norm(model.hidden_size, layers.loading.stream_bytes)
    at_head = stored + final_norm.saved + stream

    everything = max(1, weights.trainable_bytes - weights.unused_bytes)
    # A tied head's gradient waits for the embedding's, so it is not yet the model's.
    waiting = head_gradient if weights.head_is_embedding else 0
    summed = waiting if head.gradient_is_a_view else 0

    def backward(point: Point, activations: float, finished: float, casts: float = 0, fresh: float = 0) -> Moment:
        return Moment(point, activations, 0, casts, 0, waiting + fresh, max(0, finished) / everything)

    def last_backward(activations: float, of_earlier_layers: float) -> Moment:
        moment = backward(Point.LAYERS_BACKWARD, activations, head_gradient - waiting, kept_casts)
        return replace(moment, of_earlier_layers=of_earlier_layers)

    earlier, before_the_tower = _of_earlier_layers(layers, stored), everything - embedding_gradient - tower.gradients
    moments = [
        Moment(Point.EMBEDDING, stream),
        Moment(Point.BETWEEN_LAYERS, stored + stream, 0, cached_casts, of_earlier_layers=earlier),
        Moment(Point.HEAD, at_head, head.forward, cached_casts),
        *(
            Moment(each.point, at_head + each.activations, head.saved + each.logits, kept_casts, each.kv_cache)
            for each in reference_pass
        ),
        Moment(Point.LOSS, at_head, head.loss, kept_casts),
        Moment(Point.HEAD_BACKWARD, at_head, head.backward, kept_casts),
        last_backward(at_head + final_norm.backward, stored),
        backward(Point.EMBEDDING_BACKWARD, stream, everything - embedding_gradient, fresh=embedding_gradient + summed),
    ]
    for cost, _ in layers.costs:
        working = (cost.backward if accumulates else cost.first_backward) + stream
        if checkpointing:
            forward = stored + 3 * stream + cost.inference
            # While a layer is run again, the residual, its normalized copy and the incoming gradient wait.
            working = max(working, cost.forward + cost.cached_casts + 3 * stream)
            if layers.loading.stream_bytes == FLOAT32:  # the first norm keeps the very tensor that was stored
                working -= stream
            last, first = stored + working, stream + layers.shared + working
        else:
            forward = stored - cost.saved + cost.forward + layers.shared + 2 * stream
            last, first = stored - cost.saved - cost.cached_casts + working, working
        moments += [
            Moment(Point.LAYERS, forward, 0, cached_casts, of_earlier_layers=earlier),
            last_backward(last, earlier),
            backward(Point.FIRST_LAYER_BACKWARD, first, before_the_tower - cost.gradients),
        ]
    if not tower.outputs:
        return moments
    # The tower runs before the layers, and its backward pass between theirs and the embedding's.
    tower_casts = 0 if checkpointing else tower.cached_casts
    if checkpointing and not embedding_gradient:  # the embeddings are made a leaf, apart from the copy with the images
        tower = replace(tower, stored=tower.stored + stream)
    return [
        *(_above_the_tower(moment, tower, tower_casts) for moment in moments),
        Moment(Point.TOWER, stream + tower.forward, 0, tower.cached_casts),
        backward(Point.TOWER_BACKWARD, stream + tower.last_backward, before_the_tower, tower_casts),
        backward(Point.TOWER_BACKWARD, stream + tower.first_backward, everything - embedding_gradient),
    ]


def _above_the_tower(moment: Moment, tower: TowerCost, kept_casts: float) -> Moment:
    if moment.point in (Point.EMBEDDING, Point.EMBEDDING_BACKWARD):
        return moment
    is_forward = moment.point in (Point.LAYERS, Point.BETWEEN_LAYERS, Point.HEAD)
    return replace(
        moment,
        activations=moment.activations + tower.stored + tower.outputs * is_forward,
        weight_casts=moment.weight_casts + (tower.cached_casts if moment.weight_casts else kept_casts),
    )


def inference_moments(
    layers: Layers, tower: TowerCost, head: HeadCost, *, builds_cache: bool, repeats: bool = False
) -> list[Moment]:
    """A forward pass without gradients. `repeats`: it follows another in one loop, whose logits are still there."""
    cache = _cache_bytes(layers.model, layers.sequences, layers.length, layers.loading.stream_bytes)
    cache, leftover = cache * builds_cache, head.leftover * repeats
    # The embeddings, the layer's input, the residual and the normalized input.
    working = 4 * layers.stream + layers.shared + max((cost.inference for cost, _ in layers.costs), default=0)
    between = 2 * layers.stream + layers.shared
    casts = layers.cached_casts + tower.cached_casts
    growth = _of_earlier_layers(layers, cache + layers.cached_casts)
    return [
        Moment(Point.EMBEDDING, layers.stream, leftover),
        Moment(Point.TOWER, layers.stream + tower.inference, leftover, tower.cached_casts),
        Moment(Point.LAYERS, working + tower.outputs, leftover, casts, cache, of_earlier_layers=growth),
        Moment(Point.BETWEEN_LAYERS, between + tower.outputs, leftover, casts, cache, of_earlier_layers=growth),
        Moment(Point.HEAD, layers.stream + tower.outputs, head.inference + leftover, casts, cache),
        Moment(Point.LOSS, tower.outputs, max(head.converting + leftover, head.scoring), kv_cache=cache),
    ]


def _of_earlier_layers(layers: Layers, of_all_layers: float) -> float:
    return of_all_layers * (1 - 1 / len(layers.model.layers))


def generation_moments(prefill: Layers, tower: TowerCost, completion_tokens: int) -> list[Moment]:
    """transformers' `generate`: the prompts all at once, and the last step of decoding."""
    model, loading, sequences = prefill.model, prefill.loading, prefill.sequences
    length = prefill.length + completion_tokens
    casts_head = loading.weight_bytes > loading.compute_bytes
    head_cast = prefill.weights.head.tensor.elements * loading.compute_bytes if casts_head else 0
    sampling = _SAMPLING_COPIES * sequences * model.vocab_size * FLOAT32
    moments = inference_moments(prefill, tower, HeadCost(inference=sampling + head_cast), builds_cache=True)
    # One layer's keys and values are copied to append to them, and again for every head that shares them.
    heads = model.kv_heads + (0 if loading.attention is Attention.FLASH else model.attention_heads)
    copies = 2 * sequences * length * heads * model.head_dim * loading.stream_bytes
    cache = _cache_bytes(model, sequences, length, loading.stream_bytes)
    return [*moments, Moment(Point.LAYERS, copies, sampling, prefill.cached_casts + head_cast, cache)]


def _cache_bytes(model: Model, sequences: int, length: int, element_bytes: int) -> float:
    """Latent attention is cached expanded. A sliding layer counts in full: it keeps a whole prompt, at the least."""
    width = 2 * model.kv_heads * model.head_dim
    sizes = (model.config.get(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    latent = model.attention_heads * sum(size for size in sizes if isinstance(size, int))
    mixers = Counter(layer.mixer for layer in model.layers)
    attending = len(model.layers) - mixers[Mixer.LINEAR] - mixers[Mixer.LATENT]
    return sequences * length * (attending * width + mixers[Mixer.LATENT] * latent) * element_bytes
