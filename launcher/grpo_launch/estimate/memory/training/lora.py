"""Which of a model's tensors PEFT adapts or trains, and how large the adapters are."""

import re
from dataclasses import dataclass
from math import prod
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import uses_peft
from grpo_launch.facts.model import Model, Role, Tensor
from grpo_launch.upstream import transformers

_ALL_LINEAR = "all-linear"
_DEFAULT_RANK = 16
# The separate projections that each of transformers 5's stacked expert tensors stands for.
_EXPERT_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}


@dataclass(frozen=True)
class Lora:
    rank: int
    dropout: bool
    dora: bool
    target_modules: tuple[str, ...]
    target_parameters: tuple[str, ...]
    modules_to_save: tuple[str, ...]
    reaches_experts: bool
    expert_modules: tuple[str, ...]

    def adapter_elements(self, tensor: Tensor) -> int:
        """Of the adapter on one such tensor; 0 if it has none."""
        if len(tensor.shape) < 2 or self.trains_whole(tensor) or not self._targets(tensor):
            return 0
        *experts, rows, columns = tensor.shape
        # A stacked gate and up projection takes twice the rank, so that it equals the two adapters it replaces.
        rank = self.rank * (2 if experts and "gate_up" in tensor.name and not self.target_parameters else 1)
        return prod(experts) * (rank * (rows + columns) + (rows if self.dora else 0))

    def trains_whole(self, tensor: Tensor) -> bool:
        return any(f".{name}." in f".{tensor.name}" for name in self.modules_to_save)

    def _targets(self, tensor: Tensor) -> bool:
        if any(name.endswith(tensor.name) or tensor.name.endswith(name) for name in self.target_parameters):
            return True
        if tensor.name.endswith("bias"):
            return False
        module = tensor.name.removesuffix(".weight")
        if len(tensor.shape) > 2:
            names = _EXPERT_PROJECTIONS.get(module.rpartition(".")[2], ()) if self.reaches_experts else ()
            known = set(names).intersection(self.expert_modules)
            return bool(known) and any(target in (*known, _ALL_LINEAR) for target in self.target_modules)
        if self.target_modules == (_ALL_LINEAR,):
            return tensor.role not in (Role.EMBEDDING, Role.HEAD) and (
                tensor.role is not Role.ROUTER or self.reaches_experts
            )
        return any(_names(target, module) for target in self.target_modules)


def lora_of(job: Job, model: Model) -> Lora | None:
    if not uses_peft(job):
        return None
    rank = job.value("lora_r")
    target_parameters = _as_names(job.value("lora_target_parameters"))
    return Lora(
        rank=max(1, rank) if isinstance(rank, int) else _DEFAULT_RANK,
        dropout=job.value("lora_dropout") != 0 and not job.value("disable_dropout"),
        dora=bool(job.value("use_dora")),
        target_modules=_as_names(job.value("lora_target_modules")) or model.family.lora_targets,
        target_parameters=target_parameters,
        modules_to_save=_as_names(job.value("lora_modules_to_save")),
        reaches_experts=job.stack.has(transformers.LORA_REACHES_EXPERTS) or model.family.lora_converts_expert_targets,
        expert_modules=model.family.expert_modules,
    )


def _as_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(str(name) for name in value) if isinstance(value, list | tuple) else ()


def _names(target: str, module: str) -> bool:
    """PEFT matches a name's end, or a regular expression. A user's expression is not run: its words are looked for."""
    if re.fullmatch(r"[\w.]+", target):
        return f".{module}".endswith(f".{target}") or target.endswith(f".{module}")
    leaf = module.rpartition(".")[2]
    words = set(re.findall(r"[A-Za-z]\w*", target))
    stems = words & {"q", "k", "v", "o", "gate", "up", "down"}
    if stems or any(word.endswith("_proj") for word in words):
        return leaf in words or leaf.removesuffix("_proj") in stems
    return "proj" in leaf or leaf in words
