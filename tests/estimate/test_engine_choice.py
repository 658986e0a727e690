from dataclasses import replace

import pytest

from grpo_launch.upstream.vllm import V0_SWAP_BYTES
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

COLOCATED = {"trl": "0.18.2", "transformers": "4.52.4"}


def is_budgeted_as_v0(plan):
    return plan.budget.engine.host_bytes == V0_SWAP_BYTES


@pytest.mark.parametrize(
    ("vllm", "variable", "is_v0"),
    [
        ("0.8.5", None, False),
        ("0.8.5", "0", True),
        ("0.7.3", None, True),
        ("0.7.3", "1", False),
        ("0.11.0", "0", False),
    ],
)
@pytest.mark.parametrize("where", ["recipe", "shell"])
def test_the_engine_that_the_variable_chooses_is_budgeted(vllm, variable, is_v0, where):
    env, facts = {"VLLM_USE_V1": variable} if variable else {}, make_facts()
    if where == "shell":
        env, facts = {}, replace(facts, machine=replace(facts.machine, env=env))
    assert is_budgeted_as_v0(plan_of(facts, stack_of(vllm=vllm, **COLOCATED), env=env)) == is_v0


def test_the_engine_that_our_own_workaround_chooses_is_budgeted():
    plan = plan_of(make_facts(gpus="2xH100"), stack_of(trl="0.15.2", vllm="0.8.5"), num_generations=4)
    assert problems(plan)["engine-start-hang"].workaround.env == {"VLLM_USE_V1": "0"}
    assert is_budgeted_as_v0(plan)


@pytest.mark.parametrize(("vllm", "severities"), [("0.10.2", []), ("0.11.0", ["error"]), ("0.11.1", ["note"])])
def test_asking_for_v0_is_corrected_where_it_crashes_and_noted_where_it_is_ignored(vllm, severities):
    plan = plan_of(None, stack_of(trl="0.26.2", vllm=vllm), env={"VLLM_USE_V1": 0})

    assert [each.severity.value for each in plan.findings if each.code == "no-v0-engine"] == severities
    assert ("env.VLLM_USE_V1" in corrections(plan)) == (severities == ["error"])
