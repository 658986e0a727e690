"""What a checkpoint's quantization_config says about the size of its weights."""

from grpo_launch.facts.model import BITSANDBYTES_4BIT, Packing
from grpo_launch.models.fields import Fields

_SCALE_BITS = 16


def method_of(config: Fields) -> str | None:
    is_bitsandbytes = config.flag("load_in_4bit") or config.flag("load_in_8bit")  # old configs name no method
    return config.text("quant_method", "bitsandbytes" if is_bitsandbytes else "").lower() or None


def packing_of(config: Fields) -> Packing | None:
    """None for no quantization, or a method that is not known."""
    match method_of(config):
        case "fp8" | "fbgemm_fp8":
            return Packing(8 + 32 / 128**2 if config.items("weight_block_size") else 8)
        case "mxfp4":
            return Packing(4 + 8 / 32, experts_only=True)
        case "awq" | "gptq" | "auto-round":
            bits = config.size("bits", 4, most=16)
            return _grouped(bits, config.size("group_size", 128, least=-1), zero_point_bits=bits)
        case "bitsandbytes" if config.flag("load_in_8bit"):
            return Packing(8)
        case "bitsandbytes":
            # Double quantization stores the scales in 8 bits, with a float32 scale for each 256 of them.
            return Packing(4 + (8 + 32 / 256) / 64) if config.flag("bnb_4bit_use_double_quant") else BITSANDBYTES_4BIT
        case "compressed-tensors":
            return _compressed(config.section("config_groups"))
    return None


def _grouped(bits: int, group_size: int, *, zero_point_bits: int) -> Packing:
    return Packing(bits + (_SCALE_BITS + zero_point_bits) / group_size if group_size > 0 else bits)


def _compressed(groups: Fields) -> Packing | None:
    packings = []
    for name in groups.values:
        weights = groups.section(name).section("weights")
        bits = weights.size("num_bits", 16, most=32)
        zero_point_bits = 0 if weights.values.get("symmetric", True) else bits
        packings.append(_grouped(bits, weights.size("group_size", -1, least=-1), zero_point_bits=zero_point_bits))
    return max(packings, key=lambda packing: packing.bits, default=None)
