"""Sizing the cases to a GPU, and the probes that need only torch."""

from functools import partial
from math import prod

import pytest

import grpo_launch
from grpo_launch.models import model_from_config
from grpo_launch.system.machine import described_machine
from scripts.gpu_check import shapes
from scripts.gpu_check.planned import largest_engine, largest_that_fits
from scripts.gpu_check.probes import FOLDER_VARIABLE, readings_in
from scripts.gpu_check.runner import SkipError
from tests.builders import make_stack
from tests.model_configs import make_model

COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": False}


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda gpus, keys: largest_that_fits(shapes.FOR_TRAINING, keys, partial(grpo_launch.plan, gpus=gpus))


@pytest.mark.parametrize("shape", shapes.FOR_SERVING, ids=lambda shape: shape.name)
def test_a_shape_has_the_published_model_s_parameters(shape):
    written = sum(map(prod, shape.tensors.values()))
    assert written == model_from_config(shape.name, shape.config).parameters == make_model(shape.name).parameters


@pytest.mark.parametrize(
    ("gpus", "keys", "model"),
    [
        ("1xH100", COLOCATED, "qwen2.5-1.5b"),
        ("1xH100", {"launch": {"strategy": "zero3", "num_processes": 1}}, "qwen2.5-1.5b"),
        ("8xH100", {"dtype": "float32"}, "qwen2.5-1.5b"),
        ("1xL4", {"dtype": "float32"}, "qwen2.5-0.5b"),
    ],
)
def test_a_case_takes_the_largest_model_that_fits_as_it_is(fitted, gpus, keys, model):
    shape, plan = fitted(gpus, keys)
    assert shape.name == model
    assert keys.items() <= plan.recipe.items()
    assert plan.budget.lengths.prompt_tokens == shape.prompt_tokens


def test_a_gpu_too_small_for_any_model_skips_the_case(fitted):
    with pytest.raises(SkipError, match=r"qwen2\.5-0\.5b"):
        fitted("1xL4:3", {})


@pytest.mark.parametrize(("gpu", "model", "dtype"), [("H100", "7b", "bfloat16"), ("T4", "1.5b", "float16")])
def test_vllm_alone_follows_the_gpu(gpu, model, dtype):
    shape, arguments, _ = largest_engine(shapes.FOR_SERVING, described_machine(f"1x{gpu}").gpus[0], make_stack())
    assert (shape.name, arguments["dtype"]) == (f"qwen2.5-{model}", dtype)


@pytest.mark.stack
@pytest.mark.filterwarnings("ignore:.*torch.distributed.*deprecated")  # older releases lack the new names
def test_the_torch_probes_run_and_leave_torch_s_own_memory_out(tmp_path, monkeypatch):
    import torch

    from scripts.gpu_check.probes import overheads

    counters = {
        "synchronize": lambda: None,
        "mem_get_info": lambda: (600 - 70 * torch.distributed.is_initialized(), 1000),
        "memory_reserved": lambda: 300,
        "max_memory_allocated": lambda: 280,
        "max_memory_reserved": lambda: 320,
    }
    for name, counter in counters.items():
        monkeypatch.setattr(torch.cuda, name, counter)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    overheads.measure_training("cpu", torch.float32, sequences=1, vocabulary=32, hidden=64, layers=1)
    overheads.measure_collectives("cpu", "gloo", rank=0, ranks=1, shard_elements=4)
    assert readings_in(tmp_path) == {
        "bare_context_bytes": 100,
        "context_bytes": 100,
        "tensor_peak_bytes": 280,
        "reserved_peak_bytes": 320,
        "nccl_bytes": 70,
    }
