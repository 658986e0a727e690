"""Passes through transformers' model. The host launches kernels while the GPU runs them, so the slower counts."""

from dataclasses import dataclass
from functools import cached_property

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import FLOAT32, HALF, Attention, gathers_for_generation
from grpo_launch.estimate.memory.training.resident import Resident
from grpo_launch.estimate.time import constants
from grpo_launch.estimate.time.hardware import Hardware
from grpo_launch.estimate.time.work import Work, work_of
from grpo_launch.upstream import transformers

# Bytes read and written for each element by the operations between the matrix products, counted in Llama's layer and
# PEFT's adapter in 16 bits.
_STREAM_TRAFFIC = 84  # two norms through float32, and two residual sums
_ROTARY_TRAFFIC = 20
_GATE_TRAFFIC = 10
_ADAPTER_INPUT_TRAFFIC = {HALF: 2, FLOAT32: 14}  # a float32 adapter's input is cast there and back
_ADAPTER_OUTPUT_TRAFFIC = 12
_EAGER_SCORE_TRAFFIC = 32  # scaled, masked, and a softmax through float32
_LOGIT_TRAFFIC = 32  # cast, scaled, normalised, and their entropy
# A backward pass, in forward passes. Attention recomputes its scores.
_BACKWARD_TRAFFIC = 2
_BACKWARD_ATTENTION = 2.5


@dataclass(frozen=True)
class Shape:
    """A padded batch."""

    sequences: int
    prompt_tokens: float
    completion_tokens: float

    @property
    def length(self) -> float:
        return self.prompt_tokens + self.completion_tokens

    @property
    def tokens(self) -> float:
        return self.sequences * self.length


@dataclass(frozen=True)
class Passes:
    job: Job
    resident: Resident
    hardware: Hardware

    def forward_seconds(self, shape: Shape) -> float:
        gpu_seconds = sum(self._layers(shape)) + sum(self._head(shape))
        return max(gpu_seconds, self._launch_seconds(shape.tokens)) + self.gather_seconds

    def backward_seconds(self, shape: Shape, *, recomputes: bool) -> float:
        """Without the reduction of its gradients."""
        linear, attention, traffic = self._layers(shape)
        head, logits = self._head(shape)
        products = 1 if self.resident.weights.lora else 2  # a frozen weight needs no gradient of its own
        gpu_seconds = (
            products * (linear + head) + _BACKWARD_ATTENTION * attention + _BACKWARD_TRAFFIC * traffic + logits
        )
        gpu_seconds += recomputes * (linear + attention + traffic)
        return max(gpu_seconds, (1 + recomputes) * self._launch_seconds(shape.tokens)) + self.gather_seconds

    def generate_seconds(self, shape: Shape) -> float:
        """transformers' `generate`, which carries every sequence along until the longest has ended."""
        model, loading = self.resident.model, self.resident.loading
        # The cache is copied to append to it, then read. Under a mask it is first copied for every head.
        heads = 3 * model.kv_heads + (0 if loading.attention is Attention.FLASH else 2 * model.attention_heads)
        attended = shape.sequences * self._work.attended_tokens(shape.prompt_tokens + shape.completion_tokens / 2)
        cache_seconds = attended * 2 * heads * model.head_dim * loading.stream_bytes / self.hardware.memory_bytes
        token = Shape(shape.sequences, 0, 1)
        gpu_seconds = sum(self._layers(token)) + sum(self._head(token)) + cache_seconds

        gathers_once = gathers_for_generation(self.job)
        token_seconds = max(gpu_seconds, self._launch_seconds(token.tokens, is_gathered=gathers_once))
        token_seconds += 0 if gathers_once else self.gather_seconds
        return self.forward_seconds(Shape(shape.sequences, shape.prompt_tokens, 0)) + (
            shape.completion_tokens * token_seconds
        )

    @cached_property
    def gather_seconds(self) -> float:
        """To bring every weight to this rank once."""
        sharding, size_bytes = self.job.sharding, self.resident.weights.total_bytes
        if not sharding.strategy.shards_weights:
            return 0
        from_host = size_bytes / self.job.ranks / self.hardware.pcie_bytes if sharding.offload == "all" else 0
        return from_host + self.hardware.gather_seconds(size_bytes, self.job.ranks)

    def _layers(self, shape: Shape) -> tuple[float, float, float]:
        """The GPU's seconds in a forward pass: for the projections, for attention, and for all between them."""
        hardware, loading, work = self.hardware, self.resident.loading, self._work
        linear = max(
            hardware.matmul_seconds(shape.tokens * work.layer_flops, loading.compute_bytes),
            self._weight_traffic * work.read_fraction(shape.tokens) / hardware.memory_bytes,
        )
        # Given a padding mask, no kernel skips the half that causality hides.
        context = shape.length / 2 if loading.attention is Attention.FLASH else shape.length
        attention = hardware.matmul_seconds(shape.tokens * work.attention_flops(context), loading.compute_bytes)
        if loading.attention is Attention.EAGER:
            scores = shape.tokens * work.model.attention_heads * work.attended_tokens(context)
            attention += scores * _EAGER_SCORE_TRAFFIC / hardware.memory_bytes
        return linear, attention, shape.tokens * self._token_traffic / hardware.memory_bytes

    def _head(self, shape: Shape) -> tuple[float, float]:
        """Likewise: for the logits, and for what is made of them."""
        tokens, hardware = shape.sequences * shape.completion_tokens, self.hardware
        return (
            hardware.matmul_seconds(tokens * self._work.head_flops, self.resident.loading.compute_bytes),
            tokens * self.resident.model.vocab_size * _LOGIT_TRAFFIC / hardware.memory_bytes,
        )

    def _launch_seconds(self, tokens: float, *, is_gathered: bool = False) -> float:
        model = self.resident.model
        adapters, quantized, projections = self._module_counts
        wrappers: float = quantized
        if self.job.sharding.strategy is Strategy.ZERO3 and not is_gathered:
            wrappers += projections + adapters
        if not self.job.stack.has(transformers.EXPERTS_ARE_GROUPED):
            wrappers += model.expert_layers * model.experts * self._work.used_experts_fraction(tokens)
        return (
            len(model.layers) * constants.LAYER_LAUNCH_SECONDS
            + adapters * constants.ADAPTER_LAUNCH_SECONDS
            + wrappers * constants.WRAPPER_LAUNCH_SECONDS
        )

    @cached_property
    def _module_counts(self) -> tuple[int, int, int]:
        """Of the layers' projections: those with an adapter, those that are quantized, and all."""
        linears = [weight for weight in self.resident.weights.all if weight.tensor.is_linear]
        return (
            sum(weight.tensor.count for weight in linears if weight.adapter_elements),
            sum(weight.tensor.count for weight in linears if weight.is_quantized),
            sum(weight.tensor.count for weight in linears),
        )

    @cached_property
    def _weight_traffic(self) -> float:
        """A weight that is dequantized or cast is written once more, and read again."""
        weights, loading = self.resident.weights, self.resident.loading
        is_converted = loading.bnb_bits or loading.casts_weights
        return weights.total_bytes + (2 * weights.elements * loading.compute_bytes if is_converted else 0)

    @cached_property
    def _token_traffic(self) -> float:
        model, weights = self.resident.model, self.resident.weights
        rotated = (model.attention_heads + model.kv_heads) * model.head_dim
        gated = (len(model.layers) - model.expert_layers) * model.intermediate_size
        gated += model.expert_layers * model.experts_per_token * model.expert_intermediate_size
        layers = len(model.layers) * (_STREAM_TRAFFIC * model.hidden_size + _ROTARY_TRAFFIC * rotated)
        adapted = (weight.tensor for weight in weights.all if weight.adapter_elements and weight.tensor.is_linear)
        input_traffic = _ADAPTER_INPUT_TRAFFIC[weights.adapter_bytes]
        adapters = sum(
            tensor.count * (_ADAPTER_OUTPUT_TRAFFIC * tensor.shape[0] + input_traffic * tensor.shape[1])
            for tensor in adapted
        )
        return (layers + _GATE_TRAFFIC * gated + adapters) * self.resident.loading.compute_bytes / HALF

    @cached_property
    def _work(self) -> Work:
        return work_of(self.resident.model)
