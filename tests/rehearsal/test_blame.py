"""Whose fault an exception is. No torch is needed."""

import json
import os

import pytest

from grpo_launch.protocol.rehearsal import Limit, Phase, Problem
from grpo_launch.worker.rehearsal import blame
from grpo_launch.worker.rehearsal.blame import Doubt


def fail(error):
    raise error


def wraps_a_refusal():
    try:
        fail(ConnectionRefusedError())
    except OSError as error:
        raise RuntimeError("the judge failed") from error


@pytest.mark.parametrize(
    ("action", "doubt", "expected"),
    [
        (lambda: json.loads("prose"), Doubt.NONE, Problem),
        (lambda: fail(FileNotFoundError("/data/gpu-runs/prompts.json")), Doubt.NONE, Problem),
        (lambda: {}["loss"], Doubt.TENSORS, Problem),
        (lambda: fail(), Doubt.TENSORS, Problem),
        (lambda: fail(AssertionError("the loss is 0")), Doubt.TENSORS, Limit),
        (lambda: {}["loss"], Doubt.ALL, Limit),
        (lambda: fail(ModuleNotFoundError("No module named 'flash_attn'")), Doubt.NONE, Limit),
        (lambda: fail(FileNotFoundError("model/head.safetensors")), Doubt.NONE, Limit),
        (lambda: os.environ["NOT_SET_IN_THIS_TEST"], Doubt.NONE, Limit),
        (wraps_a_refusal, Doubt.NONE, Limit),
    ],
)
def test_only_what_the_real_run_would_raise_is_a_problem(action, doubt, expected):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        action()
    entry = blame.judge(raised.value, doubt, "it", Phase.REWARD, None)
    assert type(entry) is expected
    assert entry.place.file == __file__
