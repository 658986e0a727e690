import socket
import uuid

from grpo_launch.facts.machine import Gpu
from grpo_launch.run.claims import Claims, claimed_by_others


def cards(count):
    return [Gpu(index, "H100", 1, 1, uuid=str(uuid.uuid4())) for index in range(count)]


def test_a_gpu_is_held_by_one_launch_until_it_ends():
    gpus = cards(3)
    with Claims() as first, Claims() as second:
        assert first.take_gpus(gpus[1:2]) is None
        assert second.take_gpus(gpus) == gpus[1]
        assert claimed_by_others(gpus) == {1}  # the loser keeps nothing
    assert claimed_by_others(gpus) == set()


def test_two_launches_take_different_ports_and_none_that_is_in_use():
    with Claims() as ended:
        busy = ended.take_port()
        survivor = socket.create_server(("127.0.0.1", busy))
    with survivor, Claims() as first, Claims() as second:
        assert len({busy, first.take_port(), first.take_port(), second.take_port()}) == 4


def test_a_port_that_torch_or_trl_would_pick_for_another_run_is_not_taken():
    with Claims() as claims:
        assert claims.take_port() not in (29500, 23456, 12355, 12345, 8000, 51216)
