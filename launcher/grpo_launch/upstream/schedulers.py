"""What lr_scheduler_kwargs may hold. Source: transformers' optimization.py. Other schedulers take any, or read none."""

from collections.abc import Mapping

_WITH_MIN_LR = ("num_cycles", "min_lr", "min_lr_rate")
SCHEDULER_ARGUMENTS: Mapping[str, tuple[str, ...]] = {
    "linear": (),
    "cosine": ("num_cycles",),
    "cosine_with_restarts": ("num_cycles",),
    "cosine_with_min_lr": _WITH_MIN_LR,
    "cosine_warmup_with_min_lr": (*_WITH_MIN_LR, "warmup_lr_rate"),
    "inverse_sqrt": ("timescale",),
    "polynomial": ("lr_end", "power"),
    "warmup_stable_decay": (
        *("num_decay_steps", "num_stable_steps", "warmup_type", "decay_type", "min_lr_ratio", "num_cycles"),
    ),
}
