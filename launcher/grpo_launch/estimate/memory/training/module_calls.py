"""The order in which a pass calls a model's modules, which is all that ZeRO-3 knows of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from grpo_launch.estimate.memory.training.points import Point
from grpo_launch.estimate.memory.training.weights import Weight, Weights
from grpo_launch.facts.model import Role

_MODULES_WITHOUT_WEIGHTS = 4  # a layer itself, its attention, its MLP and the activation


class Pass(Enum):
    SCORING = "scoring"  # a training pass's first half
    WITHOUT_ADAPTERS = "without adapters"  # as the reference
    TRAINING = "training"


class Parameter(NamedTuple):
    name: str
    layer: int
    elements: int
    size_bytes: float
    is_frozen: bool = False
    is_expert: bool = False  # or in their place their adapter, since the product then takes a merged copy


class Call(NamedTuple):
    point: Point
    layer: int = 0
    uses: tuple[Parameter, ...] = ()
    releases: tuple[Parameter, ...] = ()  # unless DeepSpeed expects to use them again
    frees: tuple[Parameter, ...] = ()  # even then


_Module = tuple[Parameter, ...]


@dataclass(frozen=True)
class Modules:
    weights: Weights
    layers: int
    persistent_elements: float  # a parameter of no more is never released, and is left out
    recomputes_layers: bool
    holds_the_head: bool  # a fused head's weight is read in the model's own forward, and so for the whole pass
    scores_without_adapters: bool
    saves_experts: bool  # the grouped product keeps views of them, which outlive their release
    keeps_recomputed_weights: bool  # frozen ones, until the pass ends

    def calls(self, kind: Pass) -> list[Call]:
        decoder = self._decoder(adapts=kind is not Pass.WITHOUT_ADAPTERS)
        forward = self._forward(kind, decoder)
        return [*forward, *self._backward(decoder)] if kind is Pass.TRAINING else [*forward]

    def _forward(self, kind: Pass, decoder: list[list[_Module]]) -> Iterator[Call]:
        adapts = kind is not Pass.WITHOUT_ADAPTERS
        saves_experts = self._keeps_experts and kind is Pass.TRAINING
        yield Call(Point.EMBEDDING, uses=self._head if self.holds_the_head else ())
        yield self._embedding_call(Point.EMBEDDING)
        for module in chain.from_iterable(self._tower(adapts=adapts)):
            yield Call(Point.TOWER, 0, module, module)
        for layer, modules in enumerate(decoder):
            for module in modules:
                yield Call(Point.LAYERS, layer, module, () if saves_experts and _has_experts(module) else module)
        yield Call(Point.HEAD, 0, self._head, self._head)
        yield Call(Point.LOSS)

    def _backward(self, decoder: list[list[_Module]]) -> Iterator[Call]:
        if self.holds_the_head:  # so that the buffer that it came through is gone before its gradient is made
            yield Call(Point.LOSS, 0, self._head)
        yield Call(Point.HEAD_BACKWARD, 0, self._head, () if self.holds_the_head else self._head)
        for layer, modules in reversed(list(enumerate(decoder))):
            point = Point.LAYERS_BACKWARD if layer else Point.FIRST_LAYER_BACKWARD
            yield from self._layer_backward(point, layer, modules)
        if any(weight.trainable_elements for weight in self._tower_weights):
            for modules in reversed(self._tower(adapts=True)):
                yield from self._layer_backward(Point.TOWER_BACKWARD, 0, modules)
        if self.weights.embedding.trainable_elements or self.recomputes_layers:  # which makes its result need one
            yield self._embedding_call(Point.EMBEDDING_BACKWARD)

    def _layer_backward(self, point: Point, layer: int, modules: Sequence[_Module]) -> Iterator[Call]:
        """Frozen weights that were used again stay until the module whose backward pass asked for that is done."""
        recomputed: _Module = ()
        if self.recomputes_layers:
            yield from (Call(point, layer, module, _trained(module)) for module in modules)
            recomputed = tuple(parameter for parameter in chain(*modules) if parameter.is_frozen)
        for module in reversed(modules):
            if self._keeps_experts and _has_experts(module):  # DeepSpeed takes them for released
                yield Call(point, layer, _copies(module), _copies(module), module)
            elif self.keeps_recomputed_weights:
                yield Call(point, layer, module, _trained(module))
            else:
                yield Call(point, layer, module, module, recomputed)
                recomputed = ()

    def _embedding_call(self, point: Point) -> Call:
        table = self._module([self.weights.embedding], 0)
        return Call(point, 0, table, () if self.holds_the_head and table == self._head else table)

    @property
    def _keeps_experts(self) -> bool:
        return self.saves_experts and not self.recomputes_layers

    @cached_property
    def _head(self) -> _Module:
        head = () if self.weights.classifies else self._module([self.weights.head], 0)
        # Once the model has read both a trained copy and its original, DeepSpeed gathers them together.
        has_both = self.holds_the_head and self.scores_without_adapters and self.weights.head.trains
        return head + _copies(head) * has_both

    @cached_property
    def _tower_weights(self) -> list[Weight]:
        return [weight for weight in self.weights.all if weight.tensor.role is Role.VISION and self.weights.sees_images]

    def _tower(self, *, adapts: bool) -> list[list[_Module]]:
        depth = max((weight.tensor.count for weight in self._tower_weights), default=0)
        return [self._layer(self._tower_weights, layer, depth, adapts=adapts) for layer in range(depth)]

    def _decoder(self, *, adapts: bool) -> list[list[_Module]]:
        return [self._layer(self.weights.in_layers, layer, self.layers, adapts=adapts) for layer in range(self.layers)]

    def _layer(self, weights: Sequence[Weight], layer: int, depth: int, *, adapts: bool) -> list[_Module]:
        """A tensor that only some layers have is taken to be spread evenly over them."""
        own = [w for w in weights if (layer + 1) * w.tensor.count // depth > layer * w.tensor.count // depth]
        experts = [weight for weight in own if weight.tensor.role is Role.EXPERT]
        others = [[w] for w in own if w.tensor.role is not Role.EXPERT and not w.tensor.name.endswith("bias")]
        modules: list[_Module] = [()] * _MODULES_WITHOUT_WEIGHTS
        for group in filter(None, [*others, experts]):
            half = sum(weight.adapter_elements for weight in group) // 2
            modules += [()] * bool(half) + [self._module(group, layer)]  # PEFT's wrapper comes first
            if half and adapts:  # its dropout, and its two matrices
                matrix = Parameter("", layer, half, half * self.weights.adapter_bytes, is_expert=group is experts)
                names = (f"{group[0].tensor.name}.{each}" for each in "AB")
                modules += [(), *(self._sharded([matrix._replace(name=name)]) for name in names)]
        return modules

    def _module(self, weights: Iterable[Weight], layer: int) -> _Module:
        return self._sharded(_parameter(weight, layer) for weight in weights)

    def _sharded(self, parameters: Iterable[Parameter]) -> _Module:
        return tuple(each for each in parameters if each.elements > self.persistent_elements)


def _parameter(weight: Weight, layer: int) -> Parameter:
    tensor, size_bytes = weight.tensor, weight.tensor.elements * weight.element_bytes
    is_expert = tensor.is_expert_matrix and not weight.adapter_elements
    return Parameter(tensor.name, layer, tensor.elements, size_bytes, not weight.trains, is_expert)


def _copies(module: _Module) -> _Module:
    return tuple(parameter._replace(name=f"{parameter.name}, again") for parameter in module)


def _trained(module: _Module) -> _Module:
    return tuple(parameter for parameter in module if not parameter.is_frozen)


def _has_experts(module: _Module) -> bool:
    return any(parameter.is_expert for parameter in module)
