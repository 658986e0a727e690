import socket
import uuid
from dataclasses import replace

from grpo_launch.config.request import Request
from grpo_launch.facts.machine import Gpu
from grpo_launch.gather import Target
from grpo_launch.launch import Launch
from grpo_launch.planner.options import PlanOptions
from grpo_launch.run.locks import Locks, locked_by_others
from tests.planning import make_facts, plan_of


def make_gpus(count):
    return [Gpu(index, "H100", 1, 1, uuid=str(uuid.uuid4())) for index in range(count)]


def test_a_gpu_is_held_by_one_launch_until_it_ends():
    gpus = make_gpus(3)
    with Locks() as first, Locks() as second:
        assert first.take_gpus(gpus[1:2]) is None
        assert second.take_gpus(gpus) == gpus[1]
        assert locked_by_others(gpus) == {1}  # the loser keeps nothing
    assert locked_by_others(gpus) == set()


def test_a_gpu_that_a_rival_has_given_up_is_planned_with_again(monkeypatch):
    facts, gpus = make_facts(), tuple(make_gpus(3))
    plan = replace(plan_of(facts), facts=replace(facts, machine=replace(facts.machine, gpus=gpus, is_here=True)))
    launch = Launch(Request({}), Target("3xH100"))
    launch._options = PlanOptions(locked_gpus=frozenset({0}))
    monkeypatch.setattr(launch, "plan", lambda: plan)
    with Locks() as rival:
        rival.take_gpus(gpus[2:])
        launch._plan_around_other_launches()
    assert launch._options.locked_gpus == {2}


def test_two_launches_take_different_ports_and_none_that_is_in_use():
    with Locks() as ended:
        busy = ended.take_port()
        survivor = socket.create_server(("127.0.0.1", busy))
    with survivor, Locks() as first, Locks() as second:
        assert len({busy, first.take_port(), first.take_port(), second.take_port()}) == 4


def test_a_port_that_torch_or_trl_would_pick_for_another_run_is_not_taken():
    with Locks() as locks:
        assert locks.take_port() not in (29500, 23456, 12355, 12345, 8000, 51216)
