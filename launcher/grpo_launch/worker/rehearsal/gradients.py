"""Which of the optimizer's parameters get a gradient."""

from typing import Any

from grpo_launch.protocol.rehearsal import Gradients


class GradientWatch:
    """Made as training begins, when the optimizer has its parameters. TRL can thaw others later, to no effect."""

    def __init__(self, trainer: Any) -> None:
        self._names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
        self._reached: set[int] = set()
        if trainer.is_deepspeed_enabled:  # its optimizer holds flat copies
            self._parameters = [each for each in trainer.model.parameters() if each.requires_grad]
        else:
            self._parameters = [each for group in trainer.optimizer.param_groups for each in group["params"]]
        for parameter in filter(lambda each: each.requires_grad, self._parameters):  # a gradient may be used at once
            parameter.register_post_accumulate_grad_hook(lambda each: self._reached.add(id(each)))

    def before_the_optimizer_steps(self) -> Gradients:
        self._reached.update(id(each) for each in self._parameters if each.grad is not None)
        missed = (id(each) for each in self._parameters if id(each) not in self._reached)
        return Gradients(len(self._parameters), tuple(self._names.get(each, "(not the model's)") for each in missed))
