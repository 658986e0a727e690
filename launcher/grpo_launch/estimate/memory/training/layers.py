"""One decoder layer as a sequence of operations, each with what autograd keeps of it and what it needs in passing.

Source: transformers' modeling files, integrations/sdpa_attention.py and integrations/moe.py.
Every size is in bytes for a whole batch.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from grpo_launch.estimate.memory.training.delta_rule import CHUNK_TOKENS, delta_rule_bytes, gated_norm_bytes
from grpo_launch.estimate.memory.training.loading import FLOAT32, Attention, Loading
from grpo_launch.estimate.memory.training.operations import SOFTMAX_BACKWARD_COPIES, LayerCost, Linear, Operation
from grpo_launch.estimate.memory.training.sdpa import SdpaPath
from grpo_launch.estimate.memory.training.weights import Weight, Weights
from grpo_launch.facts.model import Layer, Mixer, Model, Role
from grpo_launch.units import round_up
from grpo_launch.upstream import transformers
from grpo_launch.upstream.releases import Stack

_LINEAR_MIXERS = ("linear_attn", "mamba", "mixer", "conv")


@dataclass(frozen=True)
class Layers:
    """The layers of one model, for one batch."""

    model: Model
    weights: Weights
    loading: Loading
    sequences: int
    length: int
    stack: Stack
    sdpa_path: SdpaPath
    fused_kernels: bool = False  # Liger's norm and SwiGLU

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def stream(self) -> int:
        """One copy of the hidden states."""
        return self.tokens * self.model.hidden_size * self.loading.stream_bytes

    @cached_property
    def shared(self) -> float:
        """What all layers are given: a mask for each kind of attention, and the rotary tables."""
        mask_bytes = self.loading.stream_bytes if self.loading.attention is Attention.EAGER else 1
        kinds = {layer.mixer for layer in set(self.model.layers)} - {Mixer.LINEAR}
        masks = sum(map(self._has_a_mask, kinds)) * self.tokens * self.length * mask_bytes
        return masks + len(kinds) * 2 * self.length * self.model.head_dim * self.loading.stream_bytes

    @cached_property
    def costs(self) -> list[tuple[LayerCost, int]]:
        """Of each kind of layer, with how many there are."""
        return [(self._costs[layer], count) for layer, count in Counter(self.model.layers).items()]

    def saved(self, *, input_has_gradient: bool) -> float:
        """By all layers. Autograd saves nothing until it meets something that trains."""
        saved = sum(cost.saved * count for cost, count in self.costs)
        for layer in () if input_has_gradient else self.model.layers:
            saved -= self._costs[layer].saved_before_gradients
            if self._costs[layer].gradients:
                break
        return saved

    def _has_a_mask(self, mixer: Mixer) -> bool:
        if self.loading.attention is not Attention.SDPA:
            return self.loading.attention is Attention.EAGER
        has_a_window = mixer in (Mixer.SLIDING, Mixer.CHUNKED) and self.length >= (self.model.window_tokens or 0)
        return has_a_window or self.sdpa_path is SdpaPath.MASKED

    @cached_property
    def _costs(self) -> dict[Layer, LayerCost]:
        return {layer: self._cost(layer) for layer in set(self.model.layers)}

    @property
    def cached_casts(self) -> float:
        return sum(cost.cached_casts * count for cost, count in self.costs)

    def _cost(self, layer: Layer) -> LayerCost:
        norm = self.norm(self.model.hidden_size, self.loading.stream_bytes)
        mixer = self._linear_mixer() if layer.mixer is Mixer.LINEAR else self._attention(layer.mixer)
        feed_forward = self._experts() if layer.has_experts else self._mlp(shared_expert=False)
        after = self.norm(self.model.hidden_size, self.loading.compute_bytes)
        if self.model.family.has_residual_dropout:  # a mask for each of the two branches
            mixer.append(Operation(saved=2 * self.tokens * self.model.hidden_size))
        if self._has("post_feedforward_layernorm") and self._has("pre_feedforward_layernorm"):
            return LayerCost.of([norm, *mixer, after, norm, *feed_forward, after])
        return LayerCost.of([norm, *mixer, norm, *feed_forward])

    def norm(self, width: int, input_bytes: int) -> Operation:
        """RMSNorm works in float32. Its weight's gradient needs the normalized values."""
        size = self.tokens * width
        if self.fused_kernels or self._has("ln_f.bias") or self._has("layernorm.bias"):  # LayerNorm is one kernel
            return Operation(size * input_bytes, size * input_bytes, 2 * size * input_bytes, 2 * size * input_bytes)
        normalized_bytes = FLOAT32 if self.model.family.norm_scales_in_fp32 else input_bytes
        saved = size * (FLOAT32 + (normalized_bytes if self.weights.lora is None else 0))
        return Operation(saved, 2 * size * FLOAT32, 3 * size * FLOAT32, 5 * size * FLOAT32 - (saved - size * FLOAT32))

    def _attention(self, mixer: Mixer) -> list[Operation]:
        model, compute = self.model, self.loading.compute_bytes
        inputs, outputs = self._projections(Role.ATTENTION, exclude=_LINEAR_MIXERS)
        heads = model.attention_heads
        query = value = heads * model.head_dim
        own_kv = 2 * model.kv_heads * model.head_dim
        if mixer is Mixer.LATENT:  # expanded to every head
            query = heads * (self._setting("qk_nope_head_dim") + self._setting("qk_rope_head_dim"))
            value = heads * self._setting("v_head_dim")
            own_kv = query + value + heads * self._setting("qk_nope_head_dim")
        # With a mask, which padding makes the rule, no kernel shares keys between heads.
        # A single head is repeated as a view, unless it has to be cast.
        is_view = model.kv_heads == 1 and self.loading.attention is Attention.SDPA and not self.loading.casts_weights
        has_a_mask = self._has_a_mask(mixer)
        kv = max(own_kv, query + value) if has_a_mask and not is_view else own_kv
        operands = self.tokens * (query + kv) * compute
        result = self.tokens * value * compute
        projected = self.tokens * (query + own_kv) * self.loading.stream_bytes

        operations = self._linears(inputs)
        if self._has("q_norm"):
            operations += [self.norm(width, self.loading.projected_bytes) for width in (query, own_kv // 2)]
        if sum(weight.tensor.shape[0] for weight in inputs) == 2 * query + own_kv:  # they also make an output gate
            operations.append(Operation(saved=result * (2 if self.weights.lora is None else 1)))
        if mixer is Mixer.LATENT:
            operations.append(self.norm(self._setting("kv_lora_rank") + self._setting("q_lora_rank"), compute))
        if self.loading.attention is Attention.EAGER:
            return [*operations, self._eager_scores(operands, projected, result), *self._linears(outputs)]
        if self.sdpa_path is SdpaPath.MATH and not has_a_mask:
            return [*operations, self._math_scores(projected, result), *self._linears(outputs)]
        # The memory-efficient kernel turns the mask into a bias, in each layer anew.
        bias = self.tokens * self.length * compute * has_a_mask
        core = Operation(
            saved=operands + result + bias + self.tokens * heads * FLOAT32,
            forward=projected,
            inference=projected + operands + result + bias,
            backward=operands + result,
        )
        # Flash attention's result is padded again, so the output projection keeps a copy of its own.
        is_saved = self.loading.attention is Attention.SDPA
        return [*operations, core, *self._linears(outputs, input_is_saved=is_saved)]

    def _eager_scores(self, operands: float, projected: float, result: float) -> Operation:
        compute, masked = self.loading.compute_bytes, self.loading.stream_bytes
        scores = self.tokens * self.length * self.model.attention_heads
        softmax = masked if self.model.has_attention_sinks else FLOAT32
        converted = compute if compute < softmax else 0
        tanh = compute if self.model.config.get("attn_logit_softcapping") else 0
        widened = softmax if masked < softmax else 0  # the softmax's input
        passing = scores * (masked + widened - converted)
        return Operation(
            saved=operands + scores * (softmax + converted + tanh),
            forward=projected + passing,
            inference=projected + operands + passing + scores * (softmax + converted),
            backward=scores * (SOFTMAX_BACKWARD_COPIES * softmax - converted) + result,
        )

    def _math_scores(self, projected: float, result: float) -> Operation:
        """ATen's _scaled_dot_product_attention_math. It widens its operands, and repeats the keys and values."""
        one = self.tokens * self.model.attention_heads * self.model.head_dim * FLOAT32
        scores = self.tokens * self.length * self.model.attention_heads * FLOAT32
        passing = projected + one + scores + self.length**2 * FLOAT32  # the unscaled keys, and a causal mask
        saved = 3 * one + scores
        return Operation(saved, passing, saved + passing, SOFTMAX_BACKWARD_COPIES * scores + result)

    def _linear_mixer(self) -> list[Operation]:
        """Budgeted as PyTorch's own chunked gated delta rule, which runs in float32 unless kernels are installed."""
        inputs, outputs = self._projections(Role.ATTENTION, include=_LINEAR_MIXERS)
        projected = sum(weight.tensor.shape[0] for weight in inputs)
        heads = self._setting("linear_num_value_heads") or self.model.attention_heads
        key = self._setting("linear_key_head_dim") or self.model.head_dim
        value = self._setting("linear_value_head_dim") or self.model.head_dim
        solves_at_once = self.stack.has(transformers.DELTA_RULE_IS_SOLVED_AT_ONCE)
        per_head = delta_rule_bytes(key, value, self.loading, solves_at_once=solves_at_once)
        per_head *= round_up(self.length, CHUNK_TOKENS) / self.length  # it pads to whole chunks
        per_head += gated_norm_bytes(value, self.loading, trains=self.weights.lora is None)
        convolved = max(0, projected - heads * value)  # all but the gate, kept before and after the convolution
        saved = self.tokens * (2 * convolved * self.loading.compute_bytes + heads * per_head)
        passing = self.tokens * heads * 2 * (key + value) * FLOAT32
        return [*self._linears(inputs), Operation(saved, passing, saved / 2, passing), *self._linears(outputs)]

    def _mlp(self, *, shared_expert: bool) -> list[Operation]:
        inputs, outputs = self._projections(Role.MLP)
        if any("shared_expert" in weight.tensor.name for weight in inputs):
            inputs, outputs = (
                [weight for weight in group if ("shared_expert" in weight.tensor.name) is shared_expert]
                for group in (inputs, outputs)
            )
        elif shared_expert:
            return []
        if not (inputs and outputs):
            return []
        wide = self.tokens * max(weight.tensor.shape[1] for weight in outputs) * self.loading.projected_bytes
        projected = self.tokens * sum(weight.tensor.shape[0] for weight in inputs) * self.loading.projected_bytes
        # A gated MLP keeps both projections and the activation; its backward holds three gradients of that width.
        is_gated = projected >= 2 * wide
        saved: float = projected + (wide if is_gated and not self.fused_kernels else 0)
        if self.model.family.gelu_is_unfused:
            # It starts from a power, which autocast takes in float32.
            saved += 3 * wide * (FLOAT32 / self.loading.projected_bytes if self.loading.autocast else 1)
        activation = Operation(
            saved=saved,
            forward=wide,
            inference=projected + wide,
            backward=wide if self.fused_kernels else 3 * wide if is_gated else 2 * wide,
        )
        first, *others = self._linears(inputs)
        # A second projection runs beside the first one's activation, and the last beside a fused one's whole result.
        of_the_gate = saved - wide
        others = [each.beside(forward=of_the_gate, inference=wide, backward=of_the_gate + wide) for each in others]
        last = [each.beside(inference=projected * (is_gated and not others)) for each in self._linears(outputs)]
        return [first, *others, activation, *last]

    def _experts(self) -> list[Operation]:
        model, loading = self.model, self.loading
        # Autocast does not reach the grouped product, which runs in the weights' dtype.
        element_bytes = (
            loading.stream_bytes if self.stack.has(transformers.EXPERTS_ARE_GROUPED) else loading.compute_bytes
        )
        routed = self.tokens * model.experts_per_token
        narrow = routed * model.hidden_size * element_bytes
        wide = routed * model.expert_intermediate_size * element_bytes
        tensors = [w for w in self.weights.all if w.tensor.role is Role.EXPERT and not w.tensor.name.endswith("bias")]
        down = [weight for weight in tensors if weight.is_output]
        up = [weight for weight in tensors if not weight.is_output]
        scores = self.tokens * model.experts * FLOAT32
        # DeepSeek routes in float32. Clamping keeps both projections twice, and writes the activation out.
        upcast = self.tokens * model.hidden_size * (FLOAT32 - loading.compute_bytes) if self._has("kv_b_proj") else 0
        activation = (6 if model.family.clamps_experts else 3) * wide

        def product(group: list[Weight], source: float, result: float) -> Operation:
            learns = any(weight.trainable_elements for weight in group)
            # PEFT adds an adapter's whole update to stacked experts, and autograd then treats that as a weight.
            merged = sum(w.tensor.elements * element_bytes for w in group if w.adapter_elements or w.is_quantized)
            casts = sum(w.tensor.elements * element_bytes for w in group if element_bytes < loading.stream_bytes)
            return Operation(
                saved=(source if learns else 0) + merged + casts,
                forward=(0 if learns else source) + result + merged,
                inference=narrow + source + result + 2 * merged,
                backward=source + result + merged,
                gradient=sum(self.weights.gradient_bytes(weight) for weight in group),
            )

        return [
            *self._linears([weight for weight in self.weights.all if _is_matrix(weight, Role.ROUTER)]),
            Operation(saved=scores + upcast, forward=scores, backward=2 * scores),
            product(up, narrow, 2 * wide),
            Operation(saved=activation, forward=wide, inference=narrow + activation + wide, backward=3 * wide),
            product(down, wide, narrow),
            Operation(saved=narrow, forward=2 * narrow, inference=4 * narrow, backward=3 * narrow),
            *self._mlp(shared_expert=True),
        ]

    def _linears(self, group: Iterable[Weight], *, input_is_saved: bool = False) -> list[Operation]:
        """Projections of one input, which autograd keeps once unless each of them makes a copy of its own."""
        operations = []
        for weight in group:
            reads_the_stream = weight.tensor.shape[1] == self.model.hidden_size and not weight.is_output
            linear = Linear(weight, self.weights, self.loading, self.tokens, reads_the_stream)
            operations.append(linear.operation(input_is_saved=input_is_saved))
            input_is_saved = input_is_saved or linear.saves_shared_input
        return operations

    def _projections(
        self, role: Role, include: tuple[str, ...] = ("",), exclude: tuple[str, ...] = ()
    ) -> tuple[list[Weight], list[Weight]]:
        """A block's matrices: those that lead into it, and the one that leads out."""
        matrices = [
            weight
            for weight in self.weights.all
            if _is_matrix(weight, role)
            and weight.tensor.name.startswith(include)
            and not weight.tensor.name.startswith(exclude)
        ]
        outputs = [weight for weight in matrices if weight.is_output]
        # An unknown architecture has names of its own, but its block too must end at the stream's width.
        outputs = outputs or [weight for weight in matrices if weight.tensor.shape[0] == self.model.hidden_size][-1:]
        return [weight for weight in matrices if all(weight is not output for output in outputs)], outputs

    def _has(self, name: str) -> bool:
        return any(name in tensor.name and tensor.role is not Role.VISION for tensor in self.model.tensors)

    def _setting(self, name: str) -> int:
        value = self.model.config.get(name)
        return value if isinstance(value, int) else 0


def _is_matrix(weight: Weight, role: Role) -> bool:
    return weight.tensor.role is role and len(weight.tensor.shape) == 2
