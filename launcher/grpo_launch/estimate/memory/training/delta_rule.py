"""What a linear-attention layer keeps for one token and one head, when its kernels are not installed.

Source: `torch_chunk_gated_delta_rule` and the gated norm, in transformers' modeling_qwen3_next.py.
"""

from grpo_launch.estimate.memory.training.loading import FLOAT32, Loading

CHUNK_TOKENS = 64
_COPIED_FOR_A_ROW = sum(row**2 + row for row in range(CHUNK_TOKENS)) / CHUNK_TOKENS  # it, and the square before it


def delta_rule_bytes(key: int, value: int, loading: Loading, *, solves_at_once: bool) -> float:
    """`key` and `value` are a head's widths. The rule runs in float32, and autocast lowers only its products."""
    state = key * value / CHUNK_TOKENS
    keys = 6 * key  # queries and keys before and after their norm; keys times beta; the solved keys
    values = 2 * value  # as given, and solved
    pairs = 2 * CHUNK_TOKENS  # the decays, and the triangular system
    in_float32 = keys + values + pairs + state
    of_products = 2 * key + value + 3 * CHUNK_TOKENS  # decayed queries and keys; the update; three sets of scores
    if not solves_at_once:  # but row by row, and the decays are kept more often
        in_float32 += _COPIED_FOR_A_ROW + pairs
    if loading.autocast:
        copies = 5 * key + value + 2 * state  # of the operands that would otherwise be shared
        return in_float32 * FLOAT32 + (of_products + copies) * loading.compute_bytes
    if loading.compute_bytes == FLOAT32:  # no cast makes the inputs contiguous, so the products copy their operands
        in_float32 += 4 * key + value
    return (in_float32 + of_products) * FLOAT32


def gated_norm_bytes(value: int, loading: Loading, *, trains: bool) -> float:
    """Its input, the gate and the gate's activation in float32; the scaled values; and for its weight, the unscaled."""
    return value * (3 * FLOAT32 + loading.stream_bytes + trains * loading.compute_bytes)
