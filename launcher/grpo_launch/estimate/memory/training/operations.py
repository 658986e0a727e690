"""What one operation holds in each pass, how a layer's operations add up, and the commonest one: a projection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from grpo_launch.estimate.memory.training.loading import Loading
from grpo_launch.estimate.memory.training.weights import Weight, Weights

SOFTMAX_BACKWARD_COPIES = 3  # the gradient that comes in, its product with the result, and the one that goes out


@dataclass(frozen=True)
class Operation:
    saved: float = 0  # from the forward pass until the backward pass
    forward: float = 0  # more while it runs, when autograd is saving
    inference: float = 0  # everything that is alive while it runs, when nothing is saved
    backward: float = 0  # more while its backward runs: the gradients that come in and go out
    gradient: float = 0  # of its weights
    cached_casts: float = 0  # 16-bit copies of trainable weights, which autocast holds until the forward pass ends

    def beside(self, *, forward: float = 0, inference: float = 0, backward: float = 0) -> "Operation":
        """With tensors of other operations that are alive while it runs."""
        return replace(
            self,
            forward=self.forward + forward,
            inference=self.inference + inference,
            backward=self.backward + backward,
        )


@dataclass(frozen=True)
class LayerCost:
    saved: float
    saved_before_gradients: float  # by the operations before the first that trains
    cached_casts: float
    gradients: float
    forward: float  # peaks, with what has been saved by then
    inference: float
    backward: float  # when the weights' gradients are added to ones that exist
    first_backward: float  # when they stay

    @classmethod
    def of(cls, operations: Sequence[Operation]) -> "LayerCost":
        gradients = pending = sum(operation.gradient for operation in operations)
        saved = casts = forward = backward = first_backward = 0.0
        for operation in operations:
            saved += operation.saved
            casts += operation.cached_casts
            forward = max(forward, saved + operation.forward)
            backward = max(backward, saved + casts + operation.backward + operation.gradient)
            first_backward = max(first_backward, saved + casts + operation.backward + pending)
            pending -= operation.gradient
        inference = max(operation.inference for operation in operations)
        before = sum(each.saved for each in takewhile(lambda each: not each.gradient, operations))
        return cls(saved, before, casts, gradients, forward, inference, backward, first_backward)


@dataclass(frozen=True)
class Linear:
    """A projection with its adapter, if it has one. Source: PEFT's tuners/lora/layer.py and dora.py."""

    weight: Weight
    weights: Weights
    loading: Loading
    tokens: int
    reads_the_stream: bool  # whose dtype autocast may have to lower

    @property
    def input_bytes(self) -> int:
        return self.loading.stream_bytes if self.reads_the_stream else self.loading.projected_bytes

    @property
    def adapter_bytes(self) -> int:
        return self.loading.compute_bytes if self.loading.gathers_in_16_bits else self.weights.adapter_bytes

    @property
    def copies_input(self) -> bool:
        lora = self.weights.lora
        if self.input_bytes > self.loading.compute_bytes:
            return True
        if lora is None or not self.weight.adapter_elements:
            return False
        return lora.dropout or self.adapter_bytes != self.loading.compute_bytes

    @property
    def saves_shared_input(self) -> bool:
        if self.loading.frozen_linears_save_inputs:
            return True
        return self.weight.trainable_elements > 0 and not self.copies_input

    def operation(self, *, input_is_saved: bool) -> Operation:
        weight, compute = self.weight, self.loading.compute_bytes
        source, result = self.tokens * weight.tensor.shape[1], self.tokens * weight.tensor.shape[0]
        cast = weight.tensor.elements * compute if self.loading.casts_weights and not weight.is_quantized else 0
        unpacked = weight.tensor.elements * compute if weight.is_quantized else 0
        adapter = self._adapter(source, result)
        saves_input = (weight.trains and self.copies_input) or (self.saves_shared_input and not input_is_saved)
        passing = (source + result) * self.loading.projected_bytes + unpacked
        among_the_saved = source * self.loading.projected_bytes if self.saves_shared_input else 0
        return Operation(
            saved=adapter.saved + source * compute * saves_input + (0 if weight.trains else cast),
            forward=adapter.forward + passing - among_the_saved,
            inference=adapter.inference + passing + cast,
            backward=adapter.backward + passing,
            gradient=self.weights.gradient_bytes(weight),
            cached_casts=adapter.cached_casts + (cast if weight.trains else 0),
        )

    def _adapter(self, source: int, result: int) -> Operation:
        """What it adds, for an input and an output of so many elements."""
        lora, tensor, own = self.weights.lora, self.weight.tensor, self.adapter_bytes
        if lora is None or not self.weight.adapter_elements:
            return Operation()
        operand = self.loading.compute_bytes if self.loading.autocast else own
        # The input is cast to the adapter's dtype, dropped out and cast to the operand's. The last copy is saved.
        # Over bitsandbytes' layers, PEFT leaves the first cast to autocast.
        carried = self.input_bytes if self.weight.is_quantized and self.loading.autocast else own
        cast = source * carried * (carried != self.input_bytes)
        dropped, mask = source * carried * lora.dropout, source * lora.dropout
        lowered = source * operand * (carried != operand)
        last_copy = lowered or dropped or cast
        before_the_last = cast + dropped + lowered - last_copy
        update = 2 * result * operand  # before and after it is scaled, while the first cast is still bound to its name
        saved = (self.tokens * lora.rank + (source if self.copies_input else 0)) * operand + mask
        dora = 0
        if lora.dora:  # it keeps the base's and the adapter's results, and after dropout applies the weight again
            copies_weight = self.weight.is_quantized or not own == operand == self.loading.weight_bytes
            saved += (2 * result + tensor.elements * lora.dropout * copies_weight) * operand
            dora = (2 * tensor.elements + tensor.shape[1] ** 2) * own
        return Operation(
            saved=saved,
            forward=max(before_the_last, update + min(cast, before_the_last)) + dora,
            inference=cast + max(dropped + max(mask, lowered), update) + dora,
            backward=max(before_the_last, update) + dora,
            cached_casts=self.weight.adapter_elements * operand * (own > operand),
        )
