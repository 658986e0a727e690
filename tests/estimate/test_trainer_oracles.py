"""The trainer's plan against the real GRPOTrainer and the real DeepSpeed."""

import pytest

from tests.oracles import adapters, deepspeed_states, trainer_trace
from tests.oracles.trainer_settings import FULL_LOGITS, FUSED_HEAD

pytestmark = pytest.mark.stack


def misses(rows, under, over):
    errors = {name: planned / reference - 1 for name, planned, reference in rows}
    return {name: f"{error:+.1%}" for name, error in errors.items() if not -under <= error <= over}


@pytest.mark.parametrize(
    "settings",
    [FUSED_HEAD[::3], pytest.param(FUSED_HEAD[1::3] + FUSED_HEAD[2::3], marks=pytest.mark.slow)],
    ids=["a third", "the rest"],
)
def test_the_peak_is_the_traced_one_with_the_fused_head(tmp_path, settings):
    assert misses(trainer_trace.rows(tmp_path, settings), under=0.01, over=0.03) == {}


def test_the_peak_is_the_traced_one_with_full_logits(tmp_path, stack_2025):
    assert misses(trainer_trace.rows(tmp_path, FULL_LOGITS, stack_2025), under=0.01, over=0.03) == {}


@pytest.mark.slow
def test_model_states_are_those_of_two_deepspeed_ranks(tmp_path):
    assert misses(deepspeed_states.rows(tmp_path), under=0.02, over=0.02) == {}


def test_adapters_are_as_large_as_pefts():
    assert misses(adapters.rows(), under=0.001, over=0.001) == {}


def test_the_trace_counts_what_a_real_backward_pass_allocates():
    """The oracle's own check: against the CPU allocator, with tensors that hold values."""
    torch = pytest.importorskip("torch")
    from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors

    def train():
        embedding = torch.nn.Embedding(4096, 64)
        mlp = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.SiLU(), torch.nn.Linear(1024, 64))
        tokens = torch.zeros(1024, 1, dtype=torch.long)
        for _ in range(2):
            hidden = embedding(tokens[:, 0])
            logits = torch.nn.functional.linear(hidden + mlp(hidden), embedding.weight)
            (logits.gather(1, tokens)[:, 0] - logits.logsumexp(1)).sum().backward()

    with HollowTensors() as tensors:
        train()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        train()

    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    assert tensors.peak_bytes == pytest.approx(peak, rel=0.01)


def test_a_hollow_tensor_may_be_larger_than_ram():
    import torch

    from grpo_launch.worker.rehearsal.hollow_tensors import RAM_BYTES, HollowTensors

    with HollowTensors() as tensors:
        flat = torch.empty(RAM_BYTES, dtype=torch.bfloat16)
        flat.float()
    assert tensors.peak_bytes == 6 * RAM_BYTES
