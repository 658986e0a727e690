import ast
import importlib.util
import inspect
from pathlib import Path

import pytest

from grpo_launch.upstream.transformers import SCHEDULER_ARGUMENTS
from grpo_launch.upstream.vllm.sampling import sampling_arguments
from tests.builders import make_stack
from tests.planning import make_facts, plan_of, problems, stack_of


def test_generation_arguments_are_those_of_whichever_generates():
    finding = problems(plan_of(generation_kwargs={"min_new_tokens": 4}))["generation-argument"]
    assert finding.blocks
    assert "min_tokens" in finding.help
    assert not problems(plan_of(generation_kwargs={"min_tokens": 4}))
    assert not problems(plan_of(generation_kwargs={"min_new_tokens": 4}, use_vllm=False))
    assert not problems(plan_of(generation_kwargs={"min_tokens": 4}, use_vllm=False))["generation-argument"].blocks


def test_vllms_own_server_takes_more():
    recipe = {"vllm_mode": "server", "vllm_max_model_length": None, "generation_kwargs": {"priority": 1}}
    assert not problems(plan_of(make_facts(gpus="2xH100"), **recipe))


@pytest.mark.parametrize("arguments", [{"dtype": "bf16"}, {"dtpye": "auto"}])
def test_a_loading_argument_that_fails(arguments):
    assert problems(plan_of(model_init_kwargs=arguments))["loading-argument"].blocks


def test_loading_arguments_that_work():
    arguments = {"dtype": "auto", "attention_dropout": 0.0, "use_cache": False, "device_map": "auto"}
    assert not problems(plan_of(make_facts(gpus="2xH100"), model_init_kwargs=arguments))


def test_a_device_map_on_several_ranks():
    recipe = {"model_init_kwargs": {"device_map": "auto"}}
    assert problems(plan_of(make_facts(gpus="2xH100"), stack_of(trl="0.24.0"), **recipe))["loading-argument"].blocks
    assert "loading-argument" not in problems(plan_of(stack=stack_of(trl="0.24.0"), **recipe))


def test_the_old_name_of_dtype_is_carried_over():
    plan = plan_of(dtype=None, model_init_kwargs={"torch_dtype": "bfloat16"})
    assert plan.job.recipe["model_init_kwargs"] == {"dtype": "bfloat16"}
    assert plan.budget.trainer.load_dtype == "bfloat16"


@pytest.mark.stack
def test_the_sampling_arguments_are_the_installed_vllms():
    source = Path(importlib.util.find_spec("vllm").origin).with_name("sampling_params.py").read_text()
    (params,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "SamplingParams")
    fields = {node.target.id for node in params.body if isinstance(node, ast.AnnAssign)}
    assert sampling_arguments(make_stack()) == {name for name in fields if not name.startswith("_")}


def test_an_argument_of_another_scheduler():
    floor = {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    assert "cosine_with_min_lr" in problems(plan_of(lr_scheduler_type="cosine", **floor))["rejected-settings"].help
    assert not problems(plan_of(lr_scheduler_type="cosine_with_min_lr", **floor))


@pytest.mark.stack
def test_the_schedulers_arguments_are_transformers_own():
    from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

    given = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch"}
    for name, arguments in SCHEDULER_ARGUMENTS.items():
        assert inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[name]).parameters.keys() - given == set(arguments)
