"""What each of transformers' and DeepSpeed's optimizers keeps for a parameter, and allocates while it steps."""

from dataclasses import dataclass

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import FLOAT32
from grpo_launch.upstream import transformers

_EIGHT_BIT = 1 + FLOAT32 / 256  # and a scale to each block
_FOUR_BIT = 0.5 + FLOAT32 / 128


@dataclass(frozen=True)
class Optimizer:
    moments: int
    moment_bytes: float | None = None  # None: the parameter's own dtype
    temporaries: int = 0  # copies of all parameters at once, which torch's foreach implementations make
    tensor_temporaries: int = 0  # float32 copies of one tensor at a time
    upcasts: int = 0  # more of those, of a 16-bit tensor and its gradient

    def state_bytes(self, elements: float, parameter_bytes: float) -> float:
        return self.moments * (parameter_bytes if self.moment_bytes is None else elements * self.moment_bytes)

    def step_bytes(self, parameter_bytes: float, largest_elements: float, *, in_float32: bool = True) -> float:
        copies = self.tensor_temporaries + (0 if in_float32 else self.upcasts)
        return self.temporaries * parameter_bytes + copies * largest_elements * FLOAT32


_FUSED_ADAM = Optimizer(2)
_FOREACH_ADAM = Optimizer(2, temporaries=1)  # the square roots of the second moments

# The first entry all of whose words are in the optimizer's name. Paged states count: they leave the GPU only when it
# is full, and then every step pays for it.
_BY_WORDS = (
    (("adafactor",), Optimizer(0, tensor_temporaries=2, upcasts=2)),
    (("lomo",), Optimizer(0, tensor_temporaries=2)),
    (("ademamix", "8bit"), Optimizer(3, _EIGHT_BIT)),
    (("ademamix",), Optimizer(3, FLOAT32)),
    (("lion", "8bit"), Optimizer(1, _EIGHT_BIT)),
    (("lion",), Optimizer(1, FLOAT32)),
    (("rmsprop", "8bit"), Optimizer(1, _EIGHT_BIT)),
    (("rmsprop", "bnb"), Optimizer(1, FLOAT32)),
    (("rmsprop",), Optimizer(1, temporaries=1)),
    (("adagrad",), Optimizer(1, temporaries=2)),
    (("schedule_free_sgd",), Optimizer(1)),
    (("sgd",), Optimizer(0)),
    (("grokadamw",), Optimizer(3, tensor_temporaries=2)),
    (("4bit",), Optimizer(2, _FOUR_BIT)),
    (("8bit",), Optimizer(2, _EIGHT_BIT)),
    (("32bit",), Optimizer(2, FLOAT32)),
    (("fused",), _FUSED_ADAM),
)


def optimizer_of(job: Job) -> Optimizer:
    """An optimizer that is not listed, such as a low-rank one, is budgeted as Adam, which none of them exceeds."""
    if "optimizer" in job.sharding.deepspeed:
        return _FUSED_ADAM
    if "optim" not in job.recipe and job.stack.has(*transformers.DEFAULT_ADAM_IS_FUSED):
        return _FUSED_ADAM
    name = str(job.value("optim"))
    if name == "adafactor" and (job.sharding.deepspeed or job.sharding.strategy is Strategy.FSDP1):
        return Optimizer(1, FLOAT32, tensor_temporaries=2)  # it factors matrices, and is given flat partitions
    return next((optimizer for words, optimizer in _BY_WORDS if all(word in name for word in words)), _FOREACH_ADAM)
