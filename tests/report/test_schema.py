import json
from functools import cache
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.planning import run_cli

CHECKOUT = Path(__file__).parents[2]


@cache
def validator(stack="trl=1.20.0"):
    schema = json.loads(run_cli(CHECKOUT, "schema", "--stack", stack).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_our_recipes_are_valid(path):
    validator().validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-6",
        "learning_rate: 1.0e-6",
        "bf16: 'yes'",  # as an editor reads a bare yes
        "save_strategy: 'no'",
        "max_completion_length: null",
        "report_to: [wandb]",
        "reward_weights: [1, 1e-2]",
        "env: {NCCL_DEBUG: INFO}",
        "launch: {strategy: zero3, server: {tensor_parallel_size: 2}}",
        "{launch: {script: train.py}, my_own_key: 1}",
    ],
)
def test_what_works_is_valid(text):
    validator().validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "learning_rat: 1.0e-6",
        "learning_rate: fast",
        "num_generations: 2.5",
        "bf16: maybe",
        "vllm_mode: colocated",
        "reward_weights: [heavy]",
        "launch: {strategy: zero4}",
        "launch: {num_processes: 0}",
        "launch: {ranks: 2}",
        "{launch: {script: train.py}, learning_rate: fast}",
    ],
)
def test_a_slip_is_invalid(text):
    assert not validator().is_valid(yaml.safe_load(text))


def test_the_schema_follows_the_release_and_describes_its_keys():
    assert validator("trl=0.18.2").is_valid({"torch_dtype": "bfloat16"})
    assert not validator().is_valid({"torch_dtype": "bfloat16"})
    assert "KL" in validator().schema["properties"]["beta"]["description"]
