"""How the trainer's model states are spread over the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from grpo_launch.config.dotted import leaves, value_at, with_value
from grpo_launch.config.launch import Launch, Offload
from grpo_launch.upstream.accelerate import FSDP_WRAPS_BY_LAYER
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.transformers import ONLY_RANK_ZERO_LOADS

AUTO = "auto"  # transformers fills it in from the recipe and the model
LOADS_ON_RANK_ZERO = "fsdp_cpu_ram_efficient_loading"


class Strategy(str, Enum):
    DDP = "ddp"  # one process too
    ZERO1 = "zero1"
    ZERO2 = "zero2"
    ZERO3 = "zero3"
    FSDP1 = "fsdp1"  # only ever read from the user's files
    FSDP2 = "fsdp2"

    @property
    def is_deepspeed(self) -> bool:
        return self in (Strategy.ZERO1, Strategy.ZERO2, Strategy.ZERO3)

    @property
    def is_fsdp(self) -> bool:
        return self in (Strategy.FSDP1, Strategy.FSDP2)

    @property
    def shards_weights(self) -> bool:
        return self is Strategy.ZERO3 or self.is_fsdp

    @property
    def offloads(self) -> tuple[Offload, ...]:
        """What it can keep in host RAM, least first. FSDP moves everything or nothing."""
        if self is Strategy.ZERO3:
            return ("none", "optimizer", "all")
        if self.is_deepspeed:
            return ("none", "optimizer")
        return ("none", "all") if self.is_fsdp else ("none",)


ZERO_STAGES = (Strategy.DDP, Strategy.ZERO1, Strategy.ZERO2, Strategy.ZERO3)

_OUR_DEEPSPEED = {
    "train_batch_size": AUTO,
    "train_micro_batch_size_per_gpu": AUTO,
    "gradient_accumulation_steps": AUTO,
    "gradient_clipping": AUTO,
    "bf16": {"enabled": AUTO},
    "fp16": {"enabled": AUTO},
}
# "auto" sizes these by the model's width. DeepSpeed's own defaults take about 1 GiB each, whatever the model.
_OUR_BUCKETS = {"reduce_bucket_size": AUTO}
_OUR_STAGE_3_BUCKETS = {"stage3_prefetch_bucket_size": AUTO, "stage3_param_persistence_threshold": AUTO}
_OUR_FSDP = {
    "fsdp_version": 2,
    "fsdp_auto_wrap_policy": FSDP_WRAPS_BY_LAYER,
    "fsdp_offload_params": False,
    "fsdp_reshard_after_forward": True,
    "fsdp_state_dict_type": "FULL_STATE_DICT",
}
_ALIKE_IN_BOTH_FSDPS = (
    "fsdp_activation_checkpointing",
    "fsdp_auto_wrap_policy",
    "fsdp_min_num_params",
    "fsdp_state_dict_type",
    "fsdp_transformer_layer_cls_to_wrap",
)


@dataclass(frozen=True)
class Sharding:
    strategy: Strategy = Strategy.DDP
    offload: Offload = "none"
    # DeepSpeed's JSON as it will run, with "auto" unresolved. A missing key takes DeepSpeed's own default.
    # Empty unless DeepSpeed runs, which at stage 0 it does under DDP too.
    deepspeed: Mapping[str, Any] = field(default_factory=dict)
    # accelerate's `fsdp_config`, by its own key names.
    fsdp: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_plain_ddp(self) -> bool:
        """torch's own, and not DeepSpeed at stage 0."""
        return self.strategy is Strategy.DDP and not self.deepspeed

    def deepspeed_section(self, name: str) -> Mapping[str, Any]:
        section = self.deepspeed.get(name)
        return section if isinstance(section, Mapping) else {}


def resolve_sharding(launch: Launch, chosen: Sharding | None, stack: Stack) -> Sharding:
    """The sharding that runs: `launch:` over what the user's files and flags chose, keeping what still applies."""
    base = chosen or Sharding()
    strategy = Strategy(launch.strategy or base.strategy)
    offload = _within_reach(launch.offload or base.offload, strategy)
    if strategy.is_fsdp:
        fsdp = base.fsdp if strategy is base.strategy else _as_fsdp2(base.fsdp, stack)
        if offload != base.offload or strategy is not base.strategy:
            fsdp = {**fsdp, "fsdp_offload_params": offload == "all"}
        return Sharding(strategy, offload, fsdp={**fsdp, **(launch.fsdp or {})})
    if strategy is Strategy.DDP and (launch.strategy or not base.deepspeed):
        return Sharding()

    config = base.deepspeed if strategy is base.strategy else _at_stage(base.deepspeed, strategy)
    if launch.offload or strategy is not base.strategy:
        config = _with_offload(config, offload)
    for dotted_key, value in leaves(launch.deepspeed or {}):
        config = with_value(config, dotted_key, value)
    return Sharding(strategy, offload, deepspeed=config)


def is_offloaded(config: Mapping[str, Any], part: str) -> bool:
    """Whether a DeepSpeed JSON moves its `optimizer` or its `param` off the GPU."""
    old_spelling = "cpu_offload" if part == "optimizer" else "cpu_offload_param"
    device = value_at(config, f"zero_optimization.offload_{part}.device")
    return device in ("cpu", "nvme") or value_at(config, f"zero_optimization.{old_spelling}") is True


def _within_reach(offload: Offload, strategy: Strategy) -> Offload:
    if offload in strategy.offloads:
        return offload
    return "optimizer" if strategy.is_deepspeed else "none"


def _as_fsdp2(fsdp1: Mapping[str, Any], stack: Stack) -> dict[str, Any]:
    ours = {**_OUR_FSDP, LOADS_ON_RANK_ZERO: not stack.has(ONLY_RANK_ZERO_LOADS)}
    return {**ours, **{name: fsdp1[name] for name in _ALIKE_IN_BOTH_FSDPS if name in fsdp1}}


def _at_stage(config: Mapping[str, Any], strategy: Strategy) -> dict[str, Any]:
    zero = {**_OUR_BUCKETS, **config.get("zero_optimization", {}), "stage": ZERO_STAGES.index(strategy)}
    if strategy is Strategy.ZERO3:
        # Without the gather, the saved model has no weights.
        zero = {**_OUR_STAGE_3_BUCKETS, **zero, "stage3_gather_16bit_weights_on_model_save": True}
    else:  # below stage 3 nothing fills in their "auto"
        zero = {name: value for name, value in zero.items() if not str(name).startswith("stage3_")}
    return {**(config or _OUR_DEEPSPEED), "zero_optimization": zero}


def _with_offload(config: Mapping[str, Any], offload: Offload) -> dict[str, Any]:
    zero = {
        name: value for name, value in config["zero_optimization"].items() if not str(name).startswith("cpu_offload")
    }
    for part, is_wanted in (("optimizer", offload != "none"), ("param", offload == "all")):
        if not is_wanted:
            zero.pop(f"offload_{part}", None)
        elif not is_offloaded({"zero_optimization": zero}, part):
            zero = with_value(zero, f"offload_{part}.device", "cpu")
    return {**config, "zero_optimization": zero}
