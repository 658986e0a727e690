"""A script that builds its own config keeps off the GPUs of other launches too."""

from dataclasses import replace

import pytest

from grpo_launch.config.launchers import Launcher
from grpo_launch.config.script import Script
from grpo_launch.findings import Dependency
from grpo_launch.planner.planning import make_plan
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Ports
from grpo_launch.run.trainer_check import check_request
from tests.builders import make_job
from tests.planning import make_facts, problems


def plan_beside(locked, *, is_opaque=False, may_choose_the_cpu=False, ignore=(), **keys):
    overrides = dict.fromkeys(Dependency, "it builds its own config")
    script = Script("train.py", is_module=False, overrides=overrides, may_choose_the_cpu=may_choose_the_cpu)
    job = replace(make_job(**keys), script=script)
    if is_opaque:
        command = replace(job.launcher_config.command, launcher=Launcher.OPAQUE)
        job = replace(job, launcher_config=replace(job.launcher_config, command=command))
    return make_plan(job, make_facts(gpus="2xH100", locked_gpus=frozenset(locked)), ignore=ignore)


def visible(plan, folder):
    return invocation_for(plan, folder, Ports()).commands[-1].env.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(("locked", "ranks"), [({0, 1}, None), ({0}, 2)])
def test_too_few_unlocked_gpus_refuse_it(locked, ranks):
    assert problems(plan_beside(locked, launch={"num_processes": ranks}))["not-enough-gpus"].blocks


@pytest.mark.parametrize(
    ("locked", "how", "devices"),
    [
        ({0, 1}, {"may_choose_the_cpu": True}, ""),
        ({0, 1}, {"is_opaque": True}, ""),
        ({0}, {"is_opaque": True}, "1"),
        ((), {"is_opaque": True}, None),
    ],
)
def test_what_may_not_need_them_starts_without_seeing_them(locked, how, devices, tmp_path):
    plan = plan_beside(locked, **how)
    assert (plan.verdict, visible(plan, tmp_path)) == ("ready", devices)
    assert check_request(plan, (), starts_server=False).withheld_gpus == set(locked)


def test_the_user_may_overrule_it(tmp_path):
    plan = plan_beside({0, 1}, ignore=["not-enough-gpus"])
    assert (plan.verdict, visible(plan, tmp_path)) == ("ready", None)
