"""Gives each batch the attention mask with which a real one takes most memory. Only for steps that are thrown away."""

import sys
from functools import partial
from typing import Any

from grpo_launch.protocol.padding import Padding


def pad_as_planned(trainer: Any) -> None:
    replace_the_mask = partial(_replace_the_mask, Padding.of_this_process())
    for model in (trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())):
        if model is not None and isinstance(model, sys.modules["torch"].nn.Module):
            model.register_forward_pre_hook(replace_the_mask, with_kwargs=True)


def _replace_the_mask(padding: Padding, _model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    torch, mask = sys.modules["torch"], kwargs.get("attention_mask")
    is_generating = kwargs.get("past_key_values") is not None
    if is_generating or mask is None or not torch.is_tensor(mask) or mask.dim() != 2:
        return None
    mask = torch.ones_like(mask)
    if padding.is_in(len(mask), is_training=torch.is_grad_enabled()):
        mask[0, 0] = 0
    return args, {**kwargs, "attention_mask": mask}
