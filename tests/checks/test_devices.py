from dataclasses import replace

import pytest

from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.facts.machine import Machine
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from tests.builders import make_job
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

SERVER = {"vllm_mode": "server", "vllm_max_model_length": None}
RANK_ZERO = {"vllm_mode": None, "vllm_max_model_length": None, "dtype": None, "num_generations": 4}
EARLY_2025 = stack_of(trl="0.15.2", vllm="0.7.2", transformers="4.49.0", torch="2.5.1")


def indices(gpus):
    return [gpu.index for gpu in gpus]


def test_stated_ranks_take_the_freest_gpus_without_a_warning():
    plan = plan_of(make_facts(gpus="4xH100", free_gib={0: 70, 2: 5}), launch={"num_processes": 2})
    assert indices(plan.placement.trainer_gpus) == [1, 3]
    assert not problems(plan)


def test_leaving_out_a_busy_gpu_warns_with_the_batch_that_results():
    plan = plan_of(make_facts(gpus="3xH100", free_gib={1: 5}))
    assert indices(plan.placement.trainer_gpus) == [0, 2]
    assert "32 completions" in problems(plan)["gpu-left-out"].message


def test_a_gpu_in_light_use_or_the_only_one_is_kept():
    assert plan_of(make_facts(gpus="2xH100", free_gib={1: 75})).job.ranks == 2
    assert indices(plan_of(make_facts(free_gib={0: 40})).placement.trainer_gpus) == [0]


def test_another_launchs_gpu_is_never_taken():
    facts = make_facts(gpus="2xH100", locked_gpus=frozenset({0}))
    assert indices(plan_of(facts).placement.trainer_gpus) == [1]
    assert "another launch" in problems(plan_of(facts, launch={"num_processes": 2}))["not-enough-gpus"].notes[0]


def test_the_launchers_own_gpu_ids_limit_and_order_the_choice():
    job = replace(make_job(), launcher_config=LauncherConfig(gpu_ids=("3", "1")))
    assert indices(make_plan(job, make_facts(gpus="4xH100")).placement.trainer_gpus) == [3, 1]


def test_more_ranks_than_gpus_is_refused_with_the_accumulation_that_keeps_the_batch():
    plan = plan_of(make_facts(gpus="2xH100"), launch={"num_processes": 8})
    assert "gradient_accumulation_steps: 16" in problems(plan)["not-enough-gpus"].help


def test_no_gpu_is_refused_unless_the_recipe_uses_the_cpu():
    facts = replace(make_facts(), machine=Machine(()))
    assert problems(plan_of(facts))["not-enough-gpus"].blocks
    on_cpu = plan_of(facts, use_cpu=True, use_vllm=None, vllm_mode=None, vllm_max_model_length=None)
    assert on_cpu.verdict is Verdict.READY
    assert sum(on_cpu.budget.host.values()) > 2 * facts.model.parameters


def test_ranks_must_divide_over_the_machines():
    facts = make_facts(gpus="4xH100")
    assert "ranks-uneven" in problems(plan_of(facts, launch={"num_processes": 7, "num_machines": 2}))
    assert plan_of(facts, launch={"num_machines": 2}).job.ranks == 8


def test_a_server_gets_gpus_of_its_own():
    plan = plan_of(make_facts(gpus="4xH100"), launch={"server": {"tensor_parallel_size": 2}}, **SERVER)
    assert (indices(plan.placement.trainer_gpus), indices(plan.placement.engine_gpus)) == ([0, 1], [2, 3])
    assert not problems(plan)


def test_a_server_without_a_gpu_is_colocated():
    assert corrections(plan_of(**SERVER))["vllm_mode"] == "colocate"
    assert problems(plan_of(fix="none", **SERVER))["no-gpu-for-engine"].blocks


@pytest.mark.parametrize(
    ("keys", "answers"),
    [({"vllm_server_host": "node-7"}, False), ({"vllm_server_base_url": "http://localhost:9"}, False), ({}, True)],
)
def test_the_users_own_server_takes_no_gpu(keys, answers):
    plan = plan_of(make_facts(gpus="2xH100", server_answers=answers), **SERVER, **keys)
    assert (plan.job.ranks, plan.placement.engine_gpus, plan.budget.engine) == (2, (), None)


@pytest.mark.parametrize(
    ("device", "trainers", "engine"), [("auto", [0, 1], [2]), ("cuda:3", [0, 1], [3]), ("cuda:1", [0, 1], [])]
)
def test_an_engine_inside_rank_zero_sits_where_vllm_device_says(device, trainers, engine):
    plan = plan_of(make_facts(gpus="4xH100"), EARLY_2025, vllm_device=device, launch={"num_processes": 2}, **RANK_ZERO)
    assert (indices(plan.placement.trainer_gpus), indices(plan.placement.engine_gpus)) == (trainers, engine)
    assert plan.budget.engine is not None


@pytest.mark.parametrize(
    ("model", "gpus", "obstacle", "size"), [("qwen3-0.6b", 6, "6 ranks", 2), ("qwen2.5-0.5b", 4, "14 attention", 2)]
)
def test_tensor_parallelism_is_lowered_until_it_divides(model, gpus, obstacle, size):
    plan = plan_of(make_facts(model, f"{gpus}xH100"), vllm_tensor_parallel_size=4)
    assert obstacle in problems(plan)["tensor-parallel-indivisible"].message
    assert corrections(plan) == {"vllm_tensor_parallel_size": size}


def test_tensor_parallelism_that_divides_is_kept():
    assert not problems(plan_of(make_facts(gpus="4xH100"), vllm_tensor_parallel_size=4))


def limited_to(*gpu_ids, stack=None):
    return problems(make_plan(replace(make_job(stack), launcher_config=LauncherConfig(gpu_ids=gpu_ids)), make_facts()))


def test_a_limit_that_names_no_gpu_is_given_as_the_cause():
    assert "'5'" in limited_to("5")["not-enough-gpus"].message


def test_described_gpus_stand_for_the_uuids_that_are_named():
    assert not limited_to("GPU-5c89")
    assert "mig-slice" in limited_to("MIG-5c89", stack=stack_of(trl="0.26.2", vllm="0.10.2"))
