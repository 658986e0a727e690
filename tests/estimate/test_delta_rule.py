"""The bytes of a linear-attention layer, against what autograd saves of the real one."""

from types import SimpleNamespace

import pytest

from grpo_launch.estimate.memory.training.delta_rule import delta_rule_bytes, gated_norm_bytes

pytestmark = pytest.mark.stack

KEY, VALUE, TOKENS = 128, 96, 1024


def saved_bytes(run):
    import torch

    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_the_rule_and_its_norm_keep_what_is_planned(autocast, trains):
    import torch
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    def heads(*width):
        return torch.rand(1, TOKENS, 2, *width, dtype=torch.bfloat16, requires_grad=True)

    def run():
        norm = qwen.Qwen3NextRMSNormGated(VALUE).bfloat16().requires_grad_(trains)
        with torch.autocast("cpu", enabled=autocast):
            inputs = heads(KEY), heads(KEY), heads(VALUE), -heads(), heads()
            norm(qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0], heads(VALUE))

    loading = SimpleNamespace(autocast=autocast, compute_bytes=2, stream_bytes=2)
    planned = delta_rule_bytes(KEY, VALUE, loading, solves_at_once=True) + gated_norm_bytes(
        VALUE, loading, trains=trains
    )
    assert 2 * TOKENS * planned == pytest.approx(saved_bytes(run), rel=0.01)
