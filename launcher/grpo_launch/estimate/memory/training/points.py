"""The points of a pass through a model, and the weights that a sharded model has gathered at each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum


class Point(Enum):
    """In the order in which a pass gets there. Without gradients it ends at LOSS."""

    EMBEDDING = "embedding"
    TOWER = "vision tower"
    LAYERS = "layers"
    BETWEEN_LAYERS = "between layers"
    HEAD = "head"
    LOSS = "loss"  # the model has returned
    HEAD_BACKWARD = "head, backward"
    LAYERS_BACKWARD = "layers, backward"
    FIRST_LAYER_BACKWARD = "first layer, backward"
    TOWER_BACKWARD = "vision tower, backward"
    EMBEDDING_BACKWARD = "embedding, backward"


POINTS_WITH_GRADIENTS = (
    Point.LAYERS_BACKWARD,
    Point.FIRST_LAYER_BACKWARD,
    Point.TOWER_BACKWARD,
    Point.EMBEDDING_BACKWARD,
)


@dataclass(frozen=True)
class Gathered:
    """Bytes of weights that were collected from all ranks, with the buffers that they came through."""

    most: Mapping[Point, float] = field(default_factory=dict)
    by_layer: Mapping[Point, Sequence[float]] = field(default_factory=dict)  # where it differs between them

    def at(self, point: Point, of_earlier_layers: float = 0) -> float:
        """What it adds to a peak. In a layer before the last, that is less the bytes which the later ones store."""
        if len(sizes := self.by_layer.get(point, ())) < 2:
            return self.most.get(point, 0)
        each = of_earlier_layers / (len(sizes) - 1)
        return max(size - later * each for later, size in enumerate(reversed(sizes)))

    @property
    def peak(self) -> float:
        return max(self.most.values(), default=0)
