"""What each release of transformers does. Sources: training_args.py, modeling_utils.py and integrations/."""

from collections.abc import Mapping
from functools import cache

from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.tables import changes_in, releases_in

EPOCH_OMITS_A_PARTIAL_STEP = VersionRange("transformers", before="4.52")
FSDP_KEY_MEANS_FSDP2 = VersionRange("transformers", since="5.10")
# DeepSpeed's "auto" precision is filled in from the launcher's variable, before the config has set that variable.
DEEPSPEED_PRECISION_IS_THE_LAUNCHERS = VersionRange("transformers", since="4.57", before="5.0")

# Tokenizer classes build their own pipeline around the file's vocabulary.
TOKENIZER_CLASS_OVERRIDES_ITS_FILE = VersionRange("transformers", since="5.0.0.dev0")

UNSET_DTYPE_IS_THE_CHECKPOINTS = VersionRange("transformers", since="5.0")  # float32 before
EXPERTS_ARE_GROUPED = VersionRange("transformers", since="5.0")  # one grouped product instead of a loop over nn.Linear
DELTA_RULE_IS_SOLVED_AT_ONCE = VersionRange("transformers", since="5.17")  # Qwen3-Next; before, row by row
SOFT_CAPS_NEED_EAGER_ATTENTION = VersionRange("transformers", since="5.21")  # Gemma 2; sdpa used to ignore them
UNMASKED_KEYS_ARE_NOT_REPEATED = VersionRange("transformers", since="4.54")  # sdpa gets `enable_gqa` instead
DEFAULT_ADAM_IS_FUSED = (VersionRange("transformers", since="4.55"), VersionRange("torch", since="2.8"))
LORA_REACHES_EXPERTS = VersionRange("transformers", before="5.0")  # later, only in families that PEFT converts

TOOLS_CAN_BE_PARSED = VersionRange("transformers", since="5.0.0.dev0")
METHODS_CAN_BE_TOOLS = VersionRange("transformers", since="5.2")

# Without the flash-attn package, a kernel from the Hub stands in if `kernels` is installed.
HUB_KERNELS_REPLACE_FLASH_ATTN = VersionRange("transformers", since="4.56")

# With fsdp_cpu_ram_efficient_loading, from_pretrained leaves every model empty on ranks above 0. Only the policy's
# weights are broadcast to them.
ONLY_RANK_ZERO_LOADS = VersionRange("transformers", before="5.23")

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


@cache
def releases_without(model_type: str) -> VersionRange | None:
    """Those that have no code for it. None if it is as old as the tables, or in no release."""
    first = next((release for release, changes in changes_in("transformers-models") if model_type in changes), None)
    is_new = first is not None and first > releases_in("transformers-models")[0]
    return VersionRange("transformers", before=str(first)) if is_new else None
