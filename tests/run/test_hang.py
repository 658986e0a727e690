from types import SimpleNamespace

import pytest

from grpo_launch.protocol.heartbeat import HEARTBEAT_BYTES, Heartbeat, heartbeat_path, of_ranks, read_heartbeats
from grpo_launch.protocol.stacks import ANSWER_NAME
from grpo_launch.run.supervise import hang
from grpo_launch.run.supervise.hang import culprit

IN_A_COLLECTIVE = '  File "site-packages/torch/distributed/distributed_c10d.py", line 1 in all_gather'


def rank(number, phase="reward", entered=5, stack=""):
    return Heartbeat(pid=100 + number, rank=number, phase=phase, step=3, phases_entered=entered, stack=stack)


@pytest.mark.parametrize(
    ("ranks", "stopped", "said"),
    [
        (
            [rank(0), rank(1, "save")],
            {101: ""},
            "rank 1 is stopped by a signal, in phase save, after 3 optimizer steps",
        ),
        ([rank(0, stack=IN_A_COLLECTIVE), rank(1)], {}, "rank 1 is stuck in phase reward"),
        ([rank(0, "generate", entered=4), rank(1, "backward")], {}, "rank 0 is stuck in phase generate"),
        ([rank(0, stack=IN_A_COLLECTIVE), rank(1, stack=IN_A_COLLECTIVE)], {}, "every rank on this machine is stuck"),
        ([], {7: "rank 1 (process 7)"}, "rank 1 (process 7) is stopped"),
        ([], {}, "none of its processes is a rank"),
    ],
)
def test_the_stuck_rank_is_told_from_those_that_wait_for_it(ranks, stopped, said):
    assert said in culprit(ranks, stopped)


def test_a_launcher_that_imports_trl_is_no_rank():
    launcher, alone = Heartbeat(pid=9), Heartbeat(pid=8, phases_entered=2)
    assert of_ranks({9: launcher, 100: rank(0)}) == [rank(0)]
    assert of_ranks({9: launcher, 8: alone}) == [alone]


def test_a_deep_stack_keeps_its_innermost_frames(tmp_path):
    path = heartbeat_path(tmp_path, 100)
    path.parent.mkdir()
    path.write_bytes(rank(0, stack="\n".join(f"frame {depth}" for depth in range(1000))).encoded())
    assert path.stat().st_size == HEARTBEAT_BYTES
    assert read_heartbeats(tmp_path)[100].stack.startswith("frame 0\nframe 1\n")


def test_a_stack_is_awaited_to_its_end_though_the_rank_is_held_up_halfway(tmp_path, monkeypatch):
    pieces = ['  File "train.py", line 9 in reward\n', "", "", '  File "train.py", line 20 in <module>\n']
    unwritten = iter(pieces)

    def write_the_next(_seconds):
        with (tmp_path / ANSWER_NAME).open("a") as answer:
            answer.write(next(unwritten, ""))

    monkeypatch.setattr(hang, "time", SimpleNamespace(monotonic=lambda: 0, sleep=write_the_next))
    assert hang._ask(tmp_path, SimpleNamespace(signal_members=lambda *_: None), pid=1) == "".join(pieces)
