"""The budget's many components, gathered into the few parts that a chart can show."""

from dataclasses import dataclass

from grpo_launch.estimate.memory.budget import GpuBudget
from grpo_launch.estimate.memory.phases import Usage


@dataclass(frozen=True)
class Part:
    name: str
    letter: str  # what its bar is drawn with, so that it reads without colour
    colour: str
    components: tuple[str, ...]


OVERHEADS = Part("overheads", ":", "#8c8c8c", ())
PARTS = (
    Part("policy", "P", "#3b82c4", ("policy_weights", "gathered_weights", "weight_casts")),
    Part("gradients", "G", "#56b4e9", ("gradients", "buckets")),
    Part("optimizer", "O", "#8a6fd1", ("optimizer", "optimizer_buffers")),
    Part("other models", "R", "#cc79a7", ("reference_model", "reward_models")),
    Part("activations", "A", "#e69f00", ("activations", "pixels")),
    Part("logits", "L", "#d55e00", ("logits",)),
    Part("counted states", "S", "#2f5f98", ("counted_states",)),
    Part("counted transients", "T", "#c47f17", ("counted_transients",)),
    Part("vLLM", "V", "#008f6b", ("engine_weights", "engine_activations", "engine_graphs", "engine_runtime")),
    Part("KV cache", "K", "#6cc794", ("kv_cache", "generation_cache")),
    OVERHEADS,
)
_PART_OF = {component: part for part in PARTS for component in part.components}


def bytes_by_part(usage: Usage) -> dict[Part, int]:
    sizes = dict.fromkeys(PARTS, 0)
    for component, size in usage.items():
        sizes[_PART_OF.get(component, OVERHEADS)] += size
    return {part: size for part, size in sizes.items() if size}


def legend(budget: GpuBudget) -> dict[Part, int]:
    """Every part that some phase has, with its bytes at the peak."""
    drawn = {part for usage in budget.phases.values() for part in bytes_by_part(usage)}
    at_peak = bytes_by_part(budget.phases[budget.peak_phase])
    return {part: at_peak.get(part, 0) for part in PARTS if part in drawn}
