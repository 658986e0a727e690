"""Inject seeded faults into runs of the real launcher, and check what is left.

After each fault no process may survive 15 s, every checkpoint that was saved must be whole, and the exit status must
be the contract's. The processes are real, and only those started here are signalled; the training in them is a mock
(tests/mock_run). Run it from the repository's root, as `python -m scripts.chaos`.
"""

import argparse
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grpo_launch.system.checkpoint_files import last_complete, read_checkpoint
from tests.mock_run import SERVER_MODE, MockRun, wait_for

SURVIVAL_SECONDS = 15
HABITS = ("ignores-signals", "leaves-a-daemon")


@dataclass
class Trial:
    run: MockRun
    dice: random.Random
    recipe: dict[str, Any]
    ranks: int
    limit_seconds: float
    struck_at: float = 0.0

    def start(self, *arguments: str, may_strike_early: bool = False, **popen: Any) -> None:
        self.run.start(*arguments, recipe=self.recipe, **popen)
        if may_strike_early and self.dice.random() < 0.3:
            wait_for(lambda: any(self.run.attempt().glob("*.log")) or self.run.launcher.poll() is not None)
        else:
            with self.run.unwatched() if "hang_timeout" in self.recipe["launch"] else nullcontext():
                self.run.told("saved-3")
        time.sleep(self.dice.uniform(0, 0.4))
        assert self.run.launcher.poll() is None, f"the run ended before the fault\n{self.run.output[-2000:]}"
        self.struck_at = time.monotonic()

    def ends(self, status: int, ending: str | None, *, slowly: bool = False) -> None:
        """`slowly`: the fault takes its time to end the run, so survivors are counted from the launcher's exit."""
        self.run.check(status)
        if slowly:
            self.struck_at = time.monotonic()
        left_seconds = self.struck_at + self.limit_seconds - time.monotonic()
        assert left_seconds > 0, f"the launcher took more than {self.limit_seconds} s to end"
        try:
            wait_for(lambda: not self.run.processes(), left_seconds)
        except AssertionError:
            raise AssertionError(f"survivors: {self.run.processes()}") from None

        saved = [int(path.name.removeprefix("saved-")) for path in self.run.stage.glob("saved-*")]
        for step in saved:
            defect = read_checkpoint(self.run.folder / f"out/checkpoint-{step}").defect
            assert defect is None, f"checkpoint-{step} is lost: {defect}"
        assert not saved or last_complete(self.run.folder / "out").step >= max(saved), "a resume would go back too far"
        record = self.run.record()
        assert (record.ending, record.exit_status) == ((ending, status) if ending else ("running", None)), record

    def any_rank(self) -> int:
        return self.dice.randrange(self.ranks)


def signal_the_launcher(number: signal.Signals, trial: Trial) -> None:
    trial.start(may_strike_early=True)
    trial.dice.choice([os.kill, os.killpg])(trial.run.launcher.pid, number)
    if number is signal.SIGKILL:
        trial.ends(-number, None)
    else:
        trial.ends(128 + number, "signalled")


def kill_a_rank(trial: Trial) -> None:
    trial.start()
    trial.run.signal(f"rank-{trial.any_rank()}", signal.SIGKILL)
    trial.ends(128 + signal.SIGKILL, "failed")
    assert trial.run.record().findings[0].code == "host-memory", trial.run.output[-2000:]


def stop_a_rank(trial: Trial) -> None:
    trial.recipe["launch"] |= {"hang_timeout": 5, "on_hang": "stop"}
    trial.start()
    trial.run.signal(f"rank-{(rank := trial.any_rank())}", signal.SIGSTOP)
    trial.ends(1, "hung", slowly=True)
    assert f"rank {rank} is stopped" in trial.run.record().findings[0].message, trial.run.output[-2000:]


def kill_the_server(trial: Trial) -> None:
    trial.recipe |= SERVER_MODE
    trial.start()
    trial.run.signal("server", signal.SIGKILL)
    trial.ends(1, "server-died")


def close_the_output(trial: Trial) -> None:
    trial.start(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    trial.run.launcher.stdout.close()
    trial.run.finish()
    trial.ends(0, "finished", slowly=True)
    last_step = trial.run.record().ranks[0].step - 1
    assert f"rank 0 step {last_step}" in (trial.run.attempt() / "trainer.log").read_text(), "the log has lost its end"


def fill_the_output_folder(trial: Trial) -> None:
    with _small_file_system(trial.run.folder / "small") as folder:
        if folder:
            (trial.run.folder / "out").symlink_to(folder)
        trial.start("--ignore", "disk-too-small")
        if folder:  # the next few checkpoints take what is left
            room_bytes = shutil.disk_usage(folder).free - trial.dice.randrange(50_000)
            with suppress(OSError):
                (folder / "ballast").write_bytes(bytes(room_bytes))
        else:  # where no user may mount, the writer meets a limit on the size of its files instead
            resource.prlimit(trial.run.told("rank-0")["pid"], resource.RLIMIT_FSIZE, (1024, 1024))
        trial.ends(1, "failed", slowly=True)


@contextmanager
def _small_file_system(mount_point: Path) -> Iterator[Path | None]:
    """A tmpfs in a private mount namespace, which goes when its holder does."""
    mount_point.mkdir()
    holding = 'unshare -rm sh -c \'mount -t tmpfs -o size=8m tmpfs "$0" && echo $$ && cat\' "$0"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", holding, mount_point], text=True, **pipes) as holder:
        pid = holder.stdout.readline().strip()
        yield Path(f"/proc/{pid}/root{mount_point}") if pid else None


FAULTS: dict[str, Callable[[Trial], None]] = {
    "ctrl-c": partial(signal_the_launcher, signal.SIGINT),
    "term": partial(signal_the_launcher, signal.SIGTERM),
    "hup": partial(signal_the_launcher, signal.SIGHUP),
    "kill": partial(signal_the_launcher, signal.SIGKILL),
    "killed-rank": kill_a_rank,
    "stopped-rank": stop_a_rank,
    "dead-server": kill_the_server,
    "closed-output": close_the_output,
    "full-folder": fill_the_output_folder,
}


def inject(seed: int, *, mock_launcher: bool = True, limit_seconds: float = SURVIVAL_SECONDS) -> tuple[bool, str]:
    """Whether all was well, and a line about it. The faults take turns; the seed decides everything else."""
    dice = random.Random(seed)
    fault = list(FAULTS)[seed % len(FAULTS)]
    ranks, habits = dice.choice([2, 3]), [habit for habit in HABITS if dice.random() < 0.5]
    recipe = {"num_generations": 4, "launch": {"num_processes": ranks}, **(SERVER_MODE if dice.random() < 0.3 else {})}
    label = (
        f"seed {seed:3}  {fault:13}  {', '.join([f'{ranks} ranks', *(['server'] * ('use_vllm' in recipe)), *habits])}"
    )
    with (
        tempfile.TemporaryDirectory(prefix="chaos-") as folder,
        MockRun(Path(folder), gpus=4, habits=habits, mock_launcher=mock_launcher) as run,
    ):
        try:
            FAULTS[fault](Trial(run, dice, recipe, ranks, limit_seconds))
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            return False, f"FAILED  {label}\n{failure}"
    return True, f"ok      {label}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first fault; the others count on from it")
    parser.add_argument("--jobs", type=int, default=4, help="runs at once; most of their time is waiting")
    parser.add_argument("--torchrun", action="store_true", help="start the ranks with the installed accelerate")
    arguments = parser.parse_args()

    seeds, failures = range(arguments.seed, arguments.seed + arguments.faults), 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for is_well, line in pool.map(partial(inject, mock_launcher=not arguments.torchrun), seeds):
            failures += not is_well
            print(line, flush=True)
    print(f"{arguments.faults} faults, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
