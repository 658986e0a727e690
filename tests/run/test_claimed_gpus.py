"""A script that builds its own config keeps off the GPUs of other launches too."""

from dataclasses import replace

import pytest

from grpo_launch.findings import Premise
from grpo_launch.planner.planning import make_plan
from grpo_launch.recipe.launchers import Launcher
from grpo_launch.recipe.script import Script
from grpo_launch.run.command import Ports
from grpo_launch.run.door import door_request
from grpo_launch.run.invocation import invocation_for
from tests.builders import make_job
from tests.planning import make_facts, problems


def plan_beside(claimed, *, is_opaque=False, may_choose_the_cpu=False, ignore=(), **keys):
    doubts = dict.fromkeys(Premise, "it builds its own config")
    script = Script("train.py", is_module=False, doubts=doubts, may_choose_the_cpu=may_choose_the_cpu)
    job = replace(make_job(**keys), script=script)
    if is_opaque:
        command = replace(job.inherited.command, launcher=Launcher.OPAQUE)
        job = replace(job, inherited=replace(job.inherited, command=command))
    return make_plan(job, make_facts(gpus="2xH100", claimed_gpus=frozenset(claimed)), ignore=ignore)


def visible(plan, folder):
    return invocation_for(plan, folder, Ports()).commands[-1].env.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(("claimed", "ranks"), [({0, 1}, None), ({0}, 2)])
def test_too_few_unclaimed_gpus_refuse_it(claimed, ranks):
    assert problems(plan_beside(claimed, launch={"num_processes": ranks}))["not-enough-gpus"].blocks


@pytest.mark.parametrize(
    ("claimed", "how", "devices"),
    [
        ({0, 1}, {"may_choose_the_cpu": True}, ""),
        ({0, 1}, {"is_opaque": True}, ""),
        ({0}, {"is_opaque": True}, "1"),
        ((), {"is_opaque": True}, None),
    ],
)
def test_what_may_not_need_them_starts_without_seeing_them(claimed, how, devices, tmp_path):
    plan = plan_beside(claimed, **how)
    assert (plan.verdict, visible(plan, tmp_path)) == ("ready", devices)
    assert door_request(plan, (), starts_server=False).withheld_gpus == set(claimed)


def test_the_user_may_overrule_it(tmp_path):
    plan = plan_beside({0, 1}, ignore=["not-enough-gpus"])
    assert (plan.verdict, visible(plan, tmp_path)) == ("ready", None)
