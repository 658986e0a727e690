import json
import sys
from types import SimpleNamespace

from grpo_launch.protocol.heartbeat import HEARTBEAT_BYTES, Heartbeat, read_heartbeats
from grpo_launch.run.record import RankRecord
from grpo_launch.worker import heartbeat


def test_a_stack_too_deep_for_the_heartbeat_keeps_both_ends():
    frames = [f'  File "/{"long/" * 20}module.py", line {depth} in f' for depth in range(900)]
    encoded = Heartbeat(1, stack="\n".join(frames)).encoded()
    kept = json.loads(encoded)["stack"].splitlines()
    assert (len(encoded), kept[:10], kept[-10:]) == (HEARTBEAT_BYTES, frames[:10], frames[-10:])


def test_a_sample_from_a_generator_that_was_left_meanwhile_is_no_stack():
    def generator():
        yield sys._getframe(), heartbeat._stack(sys._getframe())

    suspended = generator()
    frame, while_it_ran = next(suspended)
    assert "in test_a_sample" in while_it_ran
    assert heartbeat._stack(frame) is None


def test_each_phase_is_timed_without_the_phases_within_it(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heartbeat, "time", clock)

    class Trainer:
        def step(self):
            clock.now += 1
            self.generate()
            clock.now += 2

        def generate(self):
            clock.now += 10

    reporter = heartbeat._Reporter(tmp_path, 0)
    reporter.attach("Trainer", {"step": "backward", "generate": "generate"}, SimpleNamespace(Trainer=Trainer))
    clock.now += 5
    Trainer().step()
    Trainer().step()
    [reported] = read_heartbeats(tmp_path).values()
    assert RankRecord.model_validate(vars(reported)).phase_seconds == {"load": 5, "backward": 6, "generate": 20}


def test_a_rank_recorded_without_durations_still_opens():
    assert RankRecord.model_validate({"rank": 0, "phase": "finish", "step": 3}).phase_seconds == {}
