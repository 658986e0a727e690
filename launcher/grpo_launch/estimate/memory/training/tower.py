"""A vision tower's activations, and the pixels that feed it.

Source: transformers' modeling files, and TRL's _generate_and_score_completions and _prepare_inputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from grpo_launch.estimate.memory.training.layers import Layers
from grpo_launch.estimate.memory.training.loading import FLOAT32, Attention
from grpo_launch.estimate.memory.training.operations import SOFTMAX_BACKWARD_COPIES, LayerCost, Linear, Operation
from grpo_launch.estimate.memory.training.weights import Weight
from grpo_launch.facts.images import Image, RowImages
from grpo_launch.facts.model import Model, Role

_CHANNELS = 3
_DEFAULT_HEADS = 16


def heaviest_images(rows: Sequence[RowImages], sequences: int, group: int) -> tuple[Image, ...]:
    """Of the worst batch of so many sequences, in which each row is repeated for its `group` of completions."""
    if not rows:
        return ()
    return tuple(image for index in range(sequences) for image in rows[min(index // group, len(rows) - 1)].images)


def pixel_values(model: Model, images: Sequence[Image]) -> int:
    """How many numbers the processor makes of a batch's images."""
    areas = [image.tiles * prod(image.tile) for image in images]
    if model.family.joins_images and images:  # padded to the widest and the tallest
        areas = [max(image.tile.width for image in images) * max(image.tile.height for image in images)] * len(images)
    return sum(areas) * _CHANNELS * int(model.vision_config.get("temporal_patch_size", 1))


def stored_bytes(images: Sequence[Image]) -> int:
    return sum(prod(image.stored) for image in images) * _CHANNELS


@dataclass(frozen=True)
class TowerCost:
    stored: float = 0  # from its forward pass until its backward pass, which follows the language model's
    outputs: float = 0  # while the language model's forward pass runs
    cached_casts: float = 0
    gradients: float = 0
    forward: float = 0  # peaks, with what is stored by then
    inference: float = 0
    last_backward: float = 0  # in its last layer, and in its first
    first_backward: float = 0


@dataclass(frozen=True)
class _Linear(Linear):
    @property
    def input_bytes(self) -> int:
        """A norm's result is float32 under autocast, whatever the weights are, if it is a LayerNorm."""
        is_widened = self.reads_the_stream and self.loading.autocast and _has_layer_norms(self.weights.all)
        return FLOAT32 if is_widened else super().input_bytes


@dataclass(frozen=True)
class Tower:
    """For the images of the batch that `text` is for."""

    text: Layers
    images: tuple[Image, ...]

    def cost(self, *, checkpointing: bool = False) -> TowerCost:
        if not (self.images and self._block):
            return TowerCost()
        depth, layer, stream = self._block[0].tensor.count, LayerCost.of(self._layer()), self._stream
        projector = LayerCost.of(self._projector())
        pixels = pixel_values(self.text.model, self.images) * self._compute  # cast for the convolution
        features = self._image_tokens * self.text.model.hidden_size * self._compute * self._projectors
        # The layer's input, the residual and the normalized input; before them, the embeddings or every layer's result.
        streams = (3 + (depth if self.text.model.family.tower_keeps_every_layer else 0)) * stream
        inference = pixels + self._shared + streams + layer.inference
        outputs = 2 * features + stream
        gradients = sum(self.text.weights.gradient_bytes(weight) * weight.tensor.count for weight in self._weights)
        casts = depth * layer.cached_casts + projector.cached_casts
        if not (layer.gradients or (checkpointing and self.text.model.family.checkpoints_a_frozen_tower)):
            return TowerCost(projector.saved * bool(gradients), outputs, casts, gradients, inference, inference)
        base = self._shared + (pixels if any(weight.trains for weight in self._block) else 0)
        if checkpointing and self.text.weights.lora and self.text.model.family.has_siglip_tower:
            base += stream  # the convolution's result is made a leaf, before the positions are added
        working = layer.backward + stream
        if checkpointing:
            layers: float = depth * stream
            forward = max(inference, pixels + self._shared + 3 * stream + layer.inference) + layers
            working = max(working, layer.forward + layer.cached_casts + 3 * stream)
            working -= stream if self._norm_keeps_its_input else 0
            last, first = layers + working, stream + working
        else:
            layers = depth * layer.saved
            forward = base + layers - layer.saved + layer.forward + 2 * stream
            last, first = layers - layer.saved - layer.cached_casts + working, working
        stored = base + layers + projector.saved
        return TowerCost(stored, outputs, casts, gradients, forward, inference, base + last, base + first)

    def _layer(self) -> list[Operation]:
        attending = [weight for weight in self._block if "att" in weight.tensor.name]
        feeding = [weight for weight in self._block if "att" not in weight.tensor.name]
        return [self._norm(), *self._attention(attending), self._norm(), *self._mlp(feeding)]

    def _norm(self) -> Operation:
        size = self._patches * self._width
        if not _has_layer_norms(self._weights):
            saved = size * (FLOAT32 + (self._stream_bytes if self.text.weights.lora is None else 0))
            return Operation(saved, 2 * size * FLOAT32, 3 * size * FLOAT32, 5 * size * FLOAT32 - saved)
        size *= FLOAT32 if self.text.loading.autocast else self._stream_bytes
        return Operation(size, size, 2 * size, 2 * size)

    def _attention(self, matrices: list[Weight]) -> list[Operation]:
        family, attention = self.text.model.family, self.text.loading.attention
        inputs, outputs = _inputs_and_outputs(matrices)
        one = self._patches * self._width * self._compute
        # Queries and keys are rotated into copies. The values, as a view, keep a fused projection's whole result.
        operands = (5 if len(inputs) == 1 else 3) * one
        # In float32: both, the finished queries, and three terms of the keys.
        rotating = 6 * self._patches * self._width * FLOAT32 if family.tower_rotates_in_fp32 else 0
        is_split = len(inputs) == 1 and attention is not Attention.FLASH  # by image, and joined into a copy
        core = Operation(
            saved=operands + one + self._patches * self._heads * FLOAT32,
            forward=max(one, rotating - 3 * one),
            inference=max(operands + 2 * one, 3 * one + rotating),
            backward=max(4 * one + self._patches * self._width * FLOAT32, rotating - operands),
        )
        if attention is Attention.EAGER:
            core = self._eager_scores(core)
        is_saved = not is_split and attention is not Attention.EAGER
        return [*self._linears(inputs, self._patches), core, *self._linears(outputs, self._patches, is_saved=is_saved)]

    def _eager_scores(self, fused: Operation) -> Operation:
        """The softmax is in float32. Layers that attend within windows are budgeted as the others."""
        scores = sum(length**2 for length in self._sequences) * self._heads
        at_once = max(self._sequences) ** 2 * self._heads if self.text.model.family.tower_splits_images else scores
        converted = self._compute if self._compute < FLOAT32 else 0
        return Operation(
            saved=fused.saved + scores * (FLOAT32 + converted),
            forward=fused.forward + at_once * (self._compute + FLOAT32 - converted),
            inference=fused.inference + at_once * (self._compute + 2 * FLOAT32),
            backward=fused.backward + at_once * (SOFTMAX_BACKWARD_COPIES * FLOAT32 - converted),
        )

    def _mlp(self, matrices: list[Weight]) -> list[Operation]:
        inputs, outputs = _inputs_and_outputs(matrices)
        wide = self._patches * outputs[0].tensor.shape[1] * self._compute
        # A gated MLP keeps both projections and the activation. quick_gelu keeps its sigmoid.
        kept = 3 if len(inputs) > 1 else 2 if self.text.model.vision_config.get("hidden_act") == "quick_gelu" else 1
        activation = Operation(kept * wide, wide, min(kept + 1, 3) * wide, min(kept + 1, 3) * wide)
        return [*self._linears(inputs, self._patches), activation, *self._linears(outputs, self._patches)]

    def _projector(self) -> list[Operation]:
        """A norm over the patches, then an MLP over the merged ones; once more for each layer that is also fed on."""
        pools = self.text.model.family.has_siglip_tower  # which keeps the norm's result in the dtype that it has
        merged = self._patches * self._width * (FLOAT32 if pools and self.text.loading.autocast else self._compute)
        matrices = [weight for weight in self._weights if _is_matrix(weight) and weight not in self._block]
        linears = [
            op for weight in matrices for op in self._linears([weight], self._image_tokens) * weight.tensor.count
        ]
        return [self._norm(), Operation(saved=merged)] * self._projectors + linears

    def _linears(self, group: Iterable[Weight], tokens: int, *, is_saved: bool = False) -> list[Operation]:
        operations = []
        for weight in group:
            linear = _Linear(weight, self.text.weights, self.text.loading, tokens, not weight.is_output)
            operations.append(linear.operation(input_is_saved=is_saved))
            is_saved = is_saved or linear.saves_shared_input
        return operations

    @cached_property
    def _weights(self) -> list[Weight]:
        return [weight for weight in self.text.weights.all if weight.tensor.role is Role.VISION]

    @cached_property
    def _block(self) -> list[Weight]:
        """The matrices of one of its layers."""
        return [weight for weight in self._weights if _is_matrix(weight) and weight.is_in_a_tower_layer]

    @cached_property
    def _sequences(self) -> list[int]:
        """The lengths within which it attends, in patches."""
        area = int(self.text.model.vision_config["patch_size"]) ** 2
        lengths = [prod(image.tile) // area for image in self.images for _ in range(image.tiles)]
        return [sum(lengths)] if self.text.model.family.joins_images else lengths

    @cached_property
    def _patches(self) -> int:
        return sum(self._sequences)

    @cached_property
    def _image_tokens(self) -> int:
        return sum(image.tokens for image in self.images)

    @property
    def _shared(self) -> float:
        """What all layers are given: the rotary tables, and the mask that keeps joined images apart."""
        family = self.text.model.family
        is_masked = family.joins_images and self.text.loading.attention is not Attention.FLASH
        tables = 2 * self._patches * self._width / self._heads * FLOAT32 * family.tower_rotates_in_fp32
        return tables + self._patches**2 * self._stream_bytes * is_masked

    @property
    def _projectors(self) -> int:
        return (
            sum(
                weight.tensor.count
                for weight in self._weights
                if weight.tensor.name.endswith("fc2.weight") and "merger" in weight.tensor.name
            )
            or 1
        )

    @property
    def _norm_keeps_its_input(self) -> bool:
        return self._stream_bytes == FLOAT32 or (_has_layer_norms(self._weights) and not self.text.loading.autocast)

    @property
    def _width(self) -> int:
        return self._block[0].tensor.shape[1]

    @property
    def _heads(self) -> int:
        config = self.text.model.vision_config
        return int(config.get("num_attention_heads") or config.get("num_heads") or _DEFAULT_HEADS)

    @property
    def _compute(self) -> int:
        return self.text.loading.compute_bytes

    @property
    def _stream_bytes(self) -> int:
        """Under autocast it stays as the convolution left it, unless a float32 table or norm is applied to it."""
        return self._compute if self.text.model.family.tower_splits_images else self.text.loading.stream_bytes

    @property
    def _stream(self) -> int:
        return self._patches * self._width * self._stream_bytes


def _has_layer_norms(weights: Iterable[Weight]) -> bool:
    names = (weight.tensor.name for weight in weights if weight.tensor.role is Role.VISION)
    return any("norm" in name and name.endswith(".bias") for name in names)


def _is_matrix(weight: Weight) -> bool:
    return len(weight.tensor.shape) == 2 and "embed" not in weight.tensor.name


def _inputs_and_outputs(matrices: list[Weight]) -> tuple[list[Weight], list[Weight]]:
    return [each for each in matrices if not each.is_output], [each for each in matrices if each.is_output]
