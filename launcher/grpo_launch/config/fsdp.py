"""FSDP, as an accelerate file chooses it or as the recipe's `fsdp:` does."""

from collections.abc import Mapping
from typing import Any

from grpo_launch.config.files import read_document
from grpo_launch.config.flags import guess_value
from grpo_launch.config.sharding import Sharding, Strategy
from grpo_launch.findings import Place
from grpo_launch.upstream.accelerate import FSDP_WRAPS_BY_LAYER
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.transformers import FSDP_KEY_MEANS_FSDP2

_SHARDING_OPTIONS = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")


def fsdp_sharding(fsdp_config: Mapping[str, Any]) -> Sharding:
    fsdp = _prefixed(fsdp_config)
    strategy = Strategy.FSDP2 if str(fsdp.get("fsdp_version")) == "2" else Strategy.FSDP1
    return Sharding(strategy, "all" if is_true(fsdp.get("fsdp_offload_params")) else "none", fsdp=fsdp)


def fsdp_of_recipe(fsdp: Any, fsdp_config: Any, stack: Stack, named_at: Place | None) -> Sharding:
    """transformers' `fsdp` and `fsdp_config`, in accelerate's names."""
    if isinstance(fsdp_config, str):
        inline = guess_value(fsdp_config)
        fsdp_config = inline if isinstance(inline, dict) else read_document(fsdp_config, "FSDP file", named_at).values
    config = _prefixed(fsdp_config if isinstance(fsdp_config, Mapping) else {})
    options = " ".join(map(str, fsdp) if isinstance(fsdp, list) else [str(fsdp)]).lower().split()
    config.setdefault("fsdp_version", 2 if stack.has(FSDP_KEY_MEANS_FSDP2) else 1)
    config["fsdp_offload_params"] = is_true(config.pop("fsdp_cpu_offload", False)) or "offload" in options
    if stack.has(FSDP_KEY_MEANS_FSDP2) or "auto_wrap" in options:
        by_size = "auto_wrap" in options and config.get("fsdp_min_num_params")
        config.setdefault("fsdp_auto_wrap_policy", "SIZE_BASED_WRAP" if by_size else FSDP_WRAPS_BY_LAYER)
    for option in (option for option in _SHARDING_OPTIONS if option in options):
        if str(config["fsdp_version"]) == "2":
            config.setdefault("fsdp_reshard_after_forward", option == "full_shard")
        else:
            config["fsdp_sharding_strategy"] = option.upper()
    return fsdp_sharding(config)


def _prefixed(config: Mapping[str, Any]) -> dict[str, Any]:
    return {f"fsdp_{str(name).removeprefix('fsdp_')}": value for name, value in config.items()}


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")
