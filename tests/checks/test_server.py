import pytest

from tests.planning import make_facts, plan_of, problems, stack_of


@pytest.mark.parametrize(
    ("trl", "vllm", "fails"), [("1.5.1", "0.17.1", True), ("1.5.1", "0.13.0", False), ("1.20.0", "0.35.0", False)]
)
def test_server_replicas_of_a_dense_model(trl, vllm, fails):
    launch = {"server": {"data_parallel_size": 2}}
    plan = plan_of(make_facts(gpus="4xH100"), stack_of(trl=trl, vllm=vllm), vllm_mode="server", launch=launch)
    assert ("server-replicas-unsupported" in problems(plan)) is fails


@pytest.mark.parametrize(("gpus", "fails"), [("4xT4", True), ("4xH100", False)])
def test_replicas_of_the_v0_engine_would_share_a_gpu(gpus, fails):
    stack, launch = stack_of(trl="0.21.0", vllm="0.10.0"), {"server": {"data_parallel_size": 2}}
    plan = plan_of(make_facts(gpus=gpus), stack, fix="none", vllm_mode="server", launch=launch)
    assert ("server-replicas-unsupported" in problems(plan)) is fails


@pytest.mark.parametrize(("name", "is_a_slip"), [("tensor_paralel_size", True), ("data_parallel_size_local", False)])
def test_a_misspelt_argument(name, is_a_slip):
    plan = plan_of(make_facts(gpus="2xH100"), vllm_mode="server", launch={"server": {name: 1}})
    assert ("bad-launch-setting" in problems(plan)) is is_a_slip
