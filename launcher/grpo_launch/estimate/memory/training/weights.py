"""A model's parameters as the trainer holds them: their size, and which of them train."""

from dataclasses import dataclass, replace
from functools import cached_property

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import FLOAT32, HALF, Loading, is_mixed_precision
from grpo_launch.estimate.memory.training.lora import Lora
from grpo_launch.facts.model import Model, Role, Tensor
from grpo_launch.upstream import transformers, trl

OUTSIDE_THE_LAYERS = (Role.EMBEDDING, Role.HEAD, Role.VISION)
_LAYER_LISTS = (".blocks.", ".layers.")
_BNB_BLOCK = 64  # weights to a scale
_BNB_NESTED_BLOCK = 256  # scales to a scale of scales
_OUTPUTS = ("o_proj", "out_proj", "attn.proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "w2")


@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    element_bytes: float
    is_quantized: bool
    trains: bool
    adapter_elements: int = 0
    is_copied: bool = False  # PEFT's modules_to_save trains a copy, and keeps the original frozen

    @property
    def trainable_elements(self) -> int:
        return (self.tensor.elements if self.trains else 0) + self.adapter_elements

    @property
    def is_in_a_tower_layer(self) -> bool:
        return self.tensor.role is Role.VISION and any(name in self.tensor.name for name in _LAYER_LISTS)

    @property
    def is_output(self) -> bool:
        """Whether it is the last projection of an attention or an MLP."""
        return self.tensor.name.removesuffix(".weight").endswith(_OUTPUTS)


@dataclass(frozen=True)
class Weights:
    all: tuple[Weight, ...]
    head: Weight  # the embedding, if they are tied
    embedding: Weight
    adapter_bytes: int
    lora: Lora | None
    sees_images: bool = False
    classifies: bool = False  # a reward model, which has no use for `head`

    @property
    def head_is_embedding(self) -> bool:
        return self.head is self.embedding

    @cached_property
    def frozen_bytes(self) -> float:
        frozen = (weight for weight in self.all if weight.is_copied or not weight.trains)
        return sum(weight.tensor.elements * weight.tensor.count * weight.element_bytes for weight in frozen)

    @cached_property
    def trainable_elements(self) -> int:
        return sum(weight.trainable_elements * weight.tensor.count for weight in self.all)

    @cached_property
    def trainable_bytes(self) -> float:
        return sum(self.gradient_bytes(weight) * weight.tensor.count for weight in self.all)

    @cached_property
    def unused_bytes(self) -> float:
        """Trainable, but without a gradient while no image enters."""
        vision = (weight for weight in self.all if weight.tensor.role is Role.VISION and not self.sees_images)
        return sum(self.gradient_bytes(weight) * weight.tensor.count for weight in vision)

    @property
    def used_share(self) -> float:
        """Of what trains."""
        return 1 - self.unused_bytes / self.trainable_bytes if self.trainable_bytes else 0

    @property
    def total_bytes(self) -> float:
        return self.frozen_bytes + self.trainable_bytes

    @cached_property
    def elements(self) -> int:
        return sum(weight.tensor.elements * weight.tensor.count for weight in self.all)

    @cached_property
    def largest_elements(self) -> int:
        return max(weight.tensor.elements for weight in self.all)

    @cached_property
    def in_layers(self) -> list[Weight]:
        return [weight for weight in self.all if weight.tensor.role not in OUTSIDE_THE_LAYERS]

    @cached_property
    def largest_trainable_layer_elements(self) -> int:
        return max((weight.trainable_elements for weight in self.in_layers), default=0)

    @cached_property
    def largest_trainable_elements(self) -> int:
        return max(weight.trainable_elements for weight in self.all)

    @cached_property
    def trained_ends(self) -> tuple[tuple[int, int], ...]:
        """Where the embedding and the head begin and end, in all that trains. A vision tower comes before them."""
        tower = sum(w.trainable_elements * w.tensor.count for w in self.all if w.tensor.role is Role.VISION)
        head = 0 if self.head_is_embedding else self.head.trainable_elements
        last = self.trainable_elements
        return (tower, tower + self.embedding.trainable_elements), (last - head, last)

    def gradient_bytes(self, weight: Weight) -> float:
        """Of one such tensor and its adapter."""
        own = weight.tensor.elements * weight.element_bytes if weight.trains else 0
        return own + weight.adapter_elements * self.adapter_bytes


def weights_of(job: Job, model: Model, loading: Loading, lora: Lora | None, *, trains: bool = True) -> Weights:
    float32_head = bool(job.value("cast_lm_head_to_fp32")) and not job.sharding.deepspeed
    head_role = Role.HEAD if any(tensor.role is Role.HEAD for tensor in model.tensors) else Role.EMBEDDING

    def weight_of(tensor: Tensor) -> Weight:
        if packed_bytes := _packed_bytes(job, model, loading, tensor):
            return Weight(tensor, packed_bytes, True, False, lora.adapter_elements(tensor) if lora else 0)
        element_bytes = FLOAT32 if float32_head and tensor.role is head_role else loading.stored_bytes
        if lora is None:
            return Weight(tensor, element_bytes, False, trains)
        whole = lora.trains_whole(tensor)
        return Weight(tensor, element_bytes, False, whole, lora.adapter_elements(tensor), is_copied=whole)

    weights = [weight_of(tensor) for tensor in model.tensors]
    embedding = _table(weights, model, Role.EMBEDDING)
    head = _table(weights, model, head_role)
    if lora and head is embedding and (embedding.is_copied or "lm_head" in lora.modules_to_save):
        # A trained copy of either unties them, and the other goes on sharing the frozen original.
        head = Weight(replace(head.tensor, name="lm_head.weight", role=Role.HEAD), head.element_bytes, False, False)
        if "lm_head" in lora.modules_to_save:
            head = replace(head, trains=True)
            weights.append(head)
    return Weights(tuple(weights), head, embedding, _adapter_bytes(job, loading), lora)


def _table(weights: list[Weight], model: Model, role: Role) -> Weight:
    """The vocabulary's, beside which there may be one of positions, or a wider one that feeds every layer."""
    tables = [weight for weight in weights if weight.tensor.role is role] or weights
    return max(tables, key=lambda weight: (weight.tensor.shape[1:] == (model.hidden_size,), weight.tensor.elements))


def _adapter_bytes(job: Job, loading: Loading) -> int:
    """PEFT keeps adapters in float32 over a 16-bit model, unless they are cast afterwards."""
    if job.sharding.deepspeed:
        stays = job.sharding.strategy is Strategy.ZERO3 and job.stack.has(trl.ZERO3_ADAPTERS_STAY_FLOAT32)
        return FLOAT32 if stays or not is_mixed_precision(job) else loading.stored_bytes
    if job.sharding.strategy is Strategy.DDP and loading.bnb_bits:
        return HALF if job.settings.bf16 and job.stack.has(trl.QUANTIZED_ADAPTERS_ARE_16_BIT) else FLOAT32
    return FLOAT32


def _packed_bytes(job: Job, model: Model, loading: Loading, tensor: Tensor) -> float | None:
    """Bytes to an element, scales included, if the tensor stays quantized."""
    if loading.bnb_bits is None:
        unpacked = trl.dequantizes(job.stack, model.quantization)
        return model.packing.bits / 8 if model.packing and model.packing.covers(tensor) and not unpacked else None
    # bitsandbytes replaces nn.Linear, which stacked experts are not.
    is_separate_expert = tensor.is_expert_matrix and not job.stack.has(transformers.EXPERTS_ARE_GROUPED)
    if not (tensor.is_linear or is_separate_expert):
        return None
    if loading.bnb_bits == 8:
        return 1 + FLOAT32 / tensor.shape[-1]  # a scale to a row
    scale = 1 + FLOAT32 / _BNB_NESTED_BLOCK if job.value("use_bnb_nested_quant") else FLOAT32
    return 0.5 + scale / _BNB_BLOCK
