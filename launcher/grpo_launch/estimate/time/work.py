"""The arithmetic that a model's shape asks for, whoever runs it."""

from dataclasses import dataclass
from functools import lru_cache

from grpo_launch.facts.model import Mixer, Model, Role

_IN_THE_LAYERS = (Role.ATTENTION, Role.MLP, Role.ROUTER)


@dataclass(frozen=True)
class Work:
    model: Model
    dense_elements: int  # of the layers' weights, those that every token meets
    expert_elements: int
    head_elements: int

    @property
    def layer_flops(self) -> float:
        """For one token, without attention over its context."""
        return 2 * (self.dense_elements + self.expert_elements * self.used_experts_fraction(1))

    @property
    def head_flops(self) -> float:
        return 2 * self.head_elements

    def used_experts_fraction(self, tokens: float) -> float:
        """The part of the experts that this many tokens reach, if they are routed evenly."""
        model = self.model
        return float(1 - (1 - min(1, model.experts_per_token / model.experts)) ** tokens) if model.experts else 1.0

    def read_fraction(self, tokens: float) -> float:
        """The part of all weights that a pass of this many tokens reads. It only looks rows up in the embedding."""
        read = self.dense_elements + self.head_elements + self.expert_elements * self.used_experts_fraction(tokens)
        return min(1, read / self.model.parameters)

    def attended_tokens(self, context_tokens: float) -> float:
        """What one token attends to, summed over the layers."""
        window = min(context_tokens, self.model.window_tokens or context_tokens)
        spans = {Mixer.SLIDING: window, Mixer.CHUNKED: window, Mixer.LINEAR: 0}
        return sum(count * spans.get(mixer, context_tokens) for mixer, count in self.model.layers_by_mixer.items())

    def attention_flops(self, context_tokens: float) -> float:
        """For one token: its scores, and their product with the values."""
        return 4 * self.model.attention_heads * self.model.head_dim * self.attended_tokens(context_tokens)


@lru_cache(maxsize=16)
def work_of(model: Model) -> Work:
    def elements(*roles: Role) -> int:
        return sum(tensor.elements * tensor.count for tensor in model.tensors if tensor.role in roles)

    return Work(model, elements(*_IN_THE_LAYERS), elements(Role.EXPERT), model.vocab_size * model.hidden_size)
