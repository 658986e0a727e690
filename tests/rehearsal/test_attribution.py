"""Whose fault an exception is. No torch is needed."""

import json
import os

import pytest

from grpo_launch.protocol.rehearsal import Limit, Phase, Problem
from grpo_launch.worker.rehearsal import attribution
from grpo_launch.worker.rehearsal.attribution import MadeUp


def fail(error):
    raise error


def in_library(file, code):
    return lambda: exec(compile(code, f"/site-packages/{file}", "exec"))


def takes_nothing():
    pass


def test_a_wrong_call_by_a_library_is_shown_at_the_users_function():
    with pytest.raises(TypeError) as raised:
        in_library("trl/trainer/grpo_trainer.py", "takes_nothing(1)")()
    entry = attribution.classify(raised.value, MadeUp.NOTHING, "it", Phase.SETUP, None)
    assert entry.place.code == "def takes_nothing():"


def wraps_a_refusal():
    try:
        fail(ConnectionRefusedError())
    except OSError as error:
        raise RuntimeError("the judge failed") from error


@pytest.mark.parametrize(
    ("action", "made_up", "expected"),
    [
        (lambda: json.loads("prose"), MadeUp.NOTHING, Problem),
        (lambda: fail(FileNotFoundError("/data/gpu-runs/prompts.json")), MadeUp.NOTHING, Problem),
        (lambda: takes_nothing(use_liger_loss=True), MadeUp.NOTHING, Problem),
        (lambda: float("Eight GPUs"), MadeUp.NOTHING, Problem),
        (lambda: {}["loss"], MadeUp.TENSOR_VALUES, Problem),
        (lambda: fail(), MadeUp.TENSOR_VALUES, Problem),
        (lambda: fail(AssertionError("the loss is 0")), MadeUp.TENSOR_VALUES, Limit),
        (lambda: json.dumps({1j: 0}), MadeUp.TENSOR_VALUES, Problem),
        (lambda: fail(RuntimeError("shape '[3]' is invalid for input of size 4")), MadeUp.TENSOR_VALUES, Problem),
        (in_library("torch/optim/adam.py", "raise ValueError('Invalid learning rate')"), MadeUp.NOTHING, Problem),
        (in_library("deepspeed/runtime/config.py", "assert False, 'Check the batch'"), MadeUp.NOTHING, Problem),
        (in_library("deepspeed/runtime/engine.py", "assert False, 'No backend'"), MadeUp.NOTHING, Limit),
        (in_library("accelerate/accelerator.py", "(lambda: 0)(misspelt=1)"), MadeUp.NOTHING, Problem),
        (in_library("accelerate/accelerator.py", "(lambda: 0)(**{'its' + 'own': 1})"), MadeUp.NOTHING, Limit),
        (lambda: {}["loss"], MadeUp.ANYTHING, Limit),
        (lambda: fail(ModuleNotFoundError("No module named 'flash_attn'")), MadeUp.NOTHING, Limit),
        (lambda: fail(FileNotFoundError("model/head.safetensors")), MadeUp.NOTHING, Limit),
        (lambda: os.environ["NOT_SET_IN_THIS_TEST"], MadeUp.NOTHING, Limit),
        (wraps_a_refusal, MadeUp.NOTHING, Limit),
    ],
)
def test_only_what_the_real_run_would_raise_is_a_problem(action, made_up, expected):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        action()
    entry = attribution.classify(raised.value, made_up, "it", Phase.REWARD, None)
    assert type(entry) is expected
    assert entry.place.file == __file__
