import pytest

from grpo_launch.gather import Target, gather_machine
from tests.builders import make_job
from tests.planning import make_facts, plan_of, problems, stack_of

TWO = {"num_machines": 2}


@pytest.mark.parametrize(
    ("gpus", "launch", "on_each"),
    [
        ("8xH100", TWO, 8),
        ("16xH100", TWO, 8),
        ("16xH100", {"num_machines": 4}, 4),
        ("16xH100", {**TWO, "num_processes": 32}, 16),
        ("16xH100", {}, 16),
    ],
)
def test_more_gpus_than_a_machine_usually_has_are_the_jobs_total(gpus, launch, on_each):
    assert len(gather_machine(make_job(launch=launch), Target(gpus)).machine.gpus) == on_each


def test_a_plan_says_what_it_takes_the_other_machines_to_be():
    reasons = {each.check: each.reason for each in plan_of(make_facts(gpus="8xH100"), launch=TWO).skipped}
    assert reasons["the other machines"].endswith("with 8 GPUs")


def test_a_server_of_ours_on_every_machine_is_a_waste():
    facts, server = make_facts(gpus="3xH100"), {"use_vllm": True, "vllm_mode": "server"}
    assert "server-on-every-machine" in problems(plan_of(facts, launch=TWO, **server))
    assert "server-on-every-machine" not in problems(plan_of(facts, launch=TWO, vllm_server_host="node03", **server))
    assert "server-on-every-machine" not in problems(plan_of(facts, **server))


def test_an_engine_inside_rank_0_needs_its_gpu_named():
    facts, old = make_facts(gpus="3xH100"), stack_of(trl="0.15.2")
    keys = {"use_vllm": True, "launch": TWO}
    finding = problems(plan_of(facts, old, **keys))["engine-on-another-machine"]
    assert finding.suggestion.sets == {"vllm_device": "cuda:2"}
    named = problems(plan_of(facts, old, vllm_device="cuda:2", **keys))
    assert named.keys().isdisjoint({"engine-on-another-machine", "no-gpu-for-engine"})
