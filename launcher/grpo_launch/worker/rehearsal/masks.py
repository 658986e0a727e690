"""Gives each batch the padding with which a real one takes most memory, since the made-up rows are all alike."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpo_launch.planner.plan import Plan


@dataclass
class Masks:
    math_rows: int  # a batch of no more may hold no padding, and then takes SDPA's math kernel
    trains_without_padding: bool

    def follow(self, plan: "Plan") -> None:
        """A script's model and batch may be known only at the trainer check."""
        if budget := plan.budget:
            self.math_rows = budget.trainer.math_rows
            self.trains_without_padding = budget.trainer.trains_without_padding

    def apply_to(self, trainer: Any) -> None:
        import torch

        for model in (trainer.model, getattr(trainer, "ref_model", None), *trainer.reward_funcs):
            if isinstance(model, torch.nn.Module):
                model.register_forward_pre_hook(self._replace_the_mask, with_kwargs=True)

    def _replace_the_mask(self, _model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        import torch

        mask = kwargs.get("attention_mask")
        if not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
            return None
        mask = torch.ones_like(mask)
        if len(mask) > self.math_rows and not (self.trains_without_padding and torch.is_grad_enabled()):
            mask[0, 0] = 0
        return args, {**kwargs, "attention_mask": mask}
