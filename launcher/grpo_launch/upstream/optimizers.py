"""Optimizers that DeepSpeed, accelerate and FSDP treat alike."""

from grpo_launch.upstream.safe_corrections import TORCH_ADAMW

FLOAT32_ADAMW = TORCH_ADAMW | {"paged_adamw_32bit"}
# accelerate's utils/deepspeed.py:map_pytorch_optim_to_deepspeed. Any other becomes Adam with coupled weight decay.
HAVE_A_CPU_VERSION = FLOAT32_ADAMW | {"adagrad", "lion_32bit", "paged_lion_32bit"}
ADAMW_VARIANTS = frozenset(
    {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_4bit", "adamw_torch_8bit", "adamw_hf"}
)
NAMES_OF_TORCHS_CLASSES = {
    "torch.optim.adamw.AdamW": "adamw_torch",
    "torch.optim.sgd.SGD": "sgd",
    "torch.optim.rmsprop.RMSprop": "rmsprop",
    "torch.optim.adagrad.Adagrad": "adagrad",
}
STEP_IN_EVERY_BACKWARD_PASS = ("lomo", "adalomo")
