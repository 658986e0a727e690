"""What DeepSpeed, accelerate and FSDP do to a recipe's optimizer, clipping and weights, without a word."""

from grpo_launch.upstream.releases import VersionRange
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

DEEPSPEED_CLIPS_BY_DEFAULT = VersionRange("deepspeed", since="0.19.3")  # runtime/constants.py
DEEPSPEED_DEFAULT_CLIPPING = 1.0
# The values of lr_scheduler_type that each of DeepSpeed's schedulers stands for.
DEEPSPEED_SCHEDULERS = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}
# runtime/lr_schedules.py: without warmup_max_lr these rise to 0.001, whatever the optimizer's rate is.
SCHEDULERS_WITH_A_DEFAULT_RATE = {
    "WarmupLR": VersionRange("deepspeed", before="0.17.2"),
    "WarmupDecayLR": VersionRange("deepspeed"),
}
DEEPSPEED_CASTS_BUFFERS = VersionRange("deepspeed", before="0.19.2")  # runtime/engine.py calls module.bfloat16()
# With fsdp_cpu_ram_efficient_loading, from_pretrained leaves every model empty on ranks above 0. Only the policy's
# weights are broadcast to them.
ONLY_RANK_ZERO_LOADS = VersionRange("transformers", before="5.23")
