import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from grpo_launch.protocol.heartbeat import Heartbeat
from grpo_launch.run.supervise import watchdog
from grpo_launch.run.supervise.watchdog import Watchdog
from tests.mock_run import wait_for

SPINS = """import os, time
if rank == 1 and step == 4:
    stage.tell("spins")
    while not os.path.exists("go-on"): print("waiting"); time.sleep(0.3)"""


def test_a_rank_that_only_spins_and_prints_is_named_and_the_run_goes_on(mock_run):
    run = mock_run()
    run.tell("in-each-step", SPINS)
    with run.start(recipe={"max_steps": 6, "launch": {"hang_timeout": 2}}).unwatched():
        run.told("spins")
        run.reach_step(5)
    wait_for(lambda: "rank 1 is stuck in phase backward, after 4" in run.output or run.launcher.poll() is not None)
    waiting, spinning = max(run.attempt().glob("stacks-*.txt")).read_text().split("rank 1 (process")
    (run.folder / "go-on").touch()
    run.check(0)
    assert "_wait_for_the_others" in waiting
    assert "training_step" in spinning


def test_burning_cpu_in_one_place_is_a_hang(mock_run):
    run = mock_run()
    run.tell("in-each-step", "import itertools; stage.tell('burns'); any(itertools.repeat(0))")  # holds the GIL, too
    with run.start(recipe={"launch": {"num_processes": 1, "hang_timeout": 2, "on_hang": "stop"}}).unwatched():
        run.told("burns")
    assert run.check(1).record().ending == "hung"
    assert "training_step" in (run.attempt() / "stacks-1.txt").read_text()


def test_a_rank_that_hangs_before_it_imports_trl_is_named_with_its_stack(mock_run):
    run = mock_run()
    (run.folder / "train.py").write_text("import stage, time\ndef fetch(): stage.tell('in'); time.sleep(3600)\nfetch()")
    launch = {"script": "train.py", "num_processes": 1, "hang_timeout": 2, "on_hang": "stop"}
    with run.start(recipe={"launch": launch}).unwatched():
        run.told("in")
    [finding] = run.check(1).record().findings
    assert "rank 0 is stuck" in finding.message
    assert "in fetch" in (run.attempt() / "stacks-1.txt").read_text()


SLOW_WORK = {
    "download": "with open('file', 'wb', 0) as file:\n while busy(): file.write(bytes(10**5)); time.sleep(0.05)",
    "bar": "while busy(): print(f'\\r{time.monotonic_ns()}/9 [00:01<00:02]', end=''); time.sleep(0.1)",
    "compile": "subprocess.run(['cc1plus', '-c', 'while [ $SECONDS -lt 7 ]; do :; done'], executable='bash')",
    "generation": "from transformers.generation.utils import GenerationMixin\nGenerationMixin().generate(busy)",
}


def test_a_download_a_moving_bar_a_compile_and_a_long_generation_are_no_hangs(mock_run):
    def train(name):
        run = mock_run(name, gpus=1)
        start = "import subprocess, time\nend = time.monotonic() + 7\nbusy = lambda: time.monotonic() < end"
        run.tell("in-each-step", f"{start}\nstage.tell('works')\n{SLOW_WORK[name]}")
        with run.start(recipe={"max_steps": 1, "launch": {"hang_timeout": 4, "on_hang": "stop"}}).unwatched():
            run.told("works")
        run.check(0)

    with ThreadPoolExecutor(len(SLOW_WORK)) as pool:
        list(pool.map(train, SLOW_WORK))


class Clock:
    """Stands in for the `time` module."""

    now = 0.0

    def monotonic(self):
        return self.now

    def hangs_in(self, seconds, dog, each_second=lambda: None):
        hangs = 0
        for _ in range(seconds):
            self.now += 1
            each_second()
            hangs += dog.finds_a_hang(NO_PROCESSES)
        return hangs


NO_PROCESSES = SimpleNamespace(processes=list)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watchdog, "time", Clock())
    return watchdog.time


def test_a_hang_is_told_once_and_a_suspension_is_none(tmp_path, clock):
    dog = Watchdog(tmp_path, 100, None, None)
    clock.now += 10_000
    assert clock.hangs_in(50, dog) == 0
    assert clock.hangs_in(500, dog) == 1


def test_the_time_in_which_the_launcher_itself_was_starved_is_no_silence(tmp_path, clock):
    dog = Watchdog(tmp_path, 4, None, None)
    clock.now += 5
    assert clock.hangs_in(2, dog) == 0


def test_another_machines_progress_counts(tmp_path, clock):
    waiting, working = (Watchdog(tmp_path / name, 100, None, tmp_path / "progress") for name in "ab")

    def work():
        working.observe(f"{clock.now:.0f}/999 [00:01")
        working.finds_a_hang(NO_PROCESSES)
        if (tmp_path / "progress").exists():
            os.utime(tmp_path / "progress", (clock.now, clock.now))

    assert clock.hangs_in(300, waiting, work) == 0
    assert clock.hangs_in(300, waiting) == 1


@pytest.mark.parametrize(
    ("tokens", "hangs", "may_be_generating"),
    [(lambda now: now, 0, False), (lambda _: 7, 1, False), (lambda _: None, 1, True)],
)
def test_a_long_generation_on_a_server_is_judged_by_its_token_count(
    tmp_path, clock, monkeypatch, tokens, hangs, may_be_generating
):
    monkeypatch.setattr(watchdog, "tokens_processed", lambda _: tokens(clock.now))
    dog = Watchdog(tmp_path, 100, "the server", None)
    dog.heartbeats[1] = Heartbeat(pid=1, phase="generate")
    assert (clock.hangs_in(300, dog), dog.may_be_generating) == (hangs, may_be_generating)
