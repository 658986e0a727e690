"""An attempt's commands: starting them, passing signals on to them, and seeing the last of their processes gone."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from grpo_launch.config.job import Job
from grpo_launch.protocol.stop import SAVE_SIGNALS, SERVER_STOP_SIGNAL, StopFiles
from grpo_launch.run.commands.command import Command
from grpo_launch.run.console import Console
from grpo_launch.run.folders import log_path
from grpo_launch.run.locks import Locks
from grpo_launch.run.supervise.reaper import GRACE_SECONDS, STOP_SIGNALS
from grpo_launch.run.supervise.relay import Relay
from grpo_launch.run.supervise.stragglers import Stragglers
from grpo_launch.run.supervise.tree import Tree, wait_for_news, wait_until_gone
from grpo_launch.secrets import secrets_in

_LEAST_GRACE_SECONDS = 0.5
_AFTER_SIGKILL_SECONDS = 6.0  # only a process that is stuck in the kernel takes longer


class Processes:
    def __init__(self, job: Job, folder: Path, console: Console, locks: Locks, observe: Callable[[str], None]) -> None:
        """`observe` is given all of their output, in whole lines, from other threads."""
        self.trees: dict[str, Tree] = {}  # by role, in the order they started
        self.relays: dict[str, Relay] = {}
        self.signal: int | None = None  # the first one that asked the launcher to stop
        self.may_save = False  # whether that signal leaves the run time to save
        self._signalled_at = 0.0
        self._stop_files = StopFiles(folder)
        self._job, self._folder, self._console, self._locks, self._observer = job, folder, console, locks, observe
        self._stragglers = Stragglers()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Signals are passed on within the block, and no process outlasts it."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        handled = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]  # as HUP under nohup
        previous = {number: signal.signal(number, self._on_signal) for number in handled}
        try:
            yield
        finally:
            self._stop()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def start(self, command: Command, env: Mapping[str, str]) -> None:
        # The command writes to pipes, so it would buffer, and its progress bars would not know the terminal's size.
        columns = self._console.errors.columns
        defaults = {"PYTHONUNBUFFERED": "1", **({"COLUMNS": str(columns), "LINES": "24"} if columns else {})}
        trains = command.role == "trainer"
        full_env = {**defaults, **os.environ, **command.real_env, **env}
        # Where both streams end up in one place they share a pipe, or their lines would arrive out of order.
        output, errors = self._console.output if trains else self._console.errors, self._console.errors
        tree = Tree(
            command.real_argv,
            full_env,
            reads_input=trains,
            merges_streams=output.ends_up_with(errors),
            holds=self._locks.descriptors,
            training_file=self._stop_files.training,
            term_signal=None if trains else SERVER_STOP_SIGNAL,
        )
        self.trees[command.role] = tree
        routes = [(pipe, stream) for pipe, stream in ((tree.stdout, output), (tree.stderr, errors)) if pipe]
        secrets = secrets_in(full_env, private=self._job.launcher_config.secret_env)
        self.relays[command.role] = Relay(log_path(self._folder, command.role), routes, secrets, self._observe)

    def status_of(self, role: str) -> int | None:
        """None until that command has started and ended."""
        return self.trees[role].status if role in self.trees else None

    def wait(self, seconds: float) -> None:
        """Less, if a command ends."""
        wait_for_news(self.trees.values(), seconds)
        if trainer := self.trees.get("trainer"):
            self._stragglers.end_overdue(trainer, self._stop_files)

    def _observe(self, output: str) -> None:
        self._stragglers.observe(output)
        self._observer(output)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
            self.may_save = self._stop_files.training.exists()
        # Wrappers such as `uv run` pass on a signal that we got too, so only a later one is the user's second.
        is_second = time.monotonic() - self._signalled_at > 1
        self.may_save &= number in SAVE_SIGNALS and not is_second
        if not self.may_save:
            for tree in self.trees.values():
                tree.stop(signal.SIGKILL if is_second and number == signal.SIGINT else number)

    def _grace_seconds(self) -> float:
        """After a crash, the time that the other ranks took to stop is not given a second time."""
        asked_at = self._stragglers.asked_at
        if not self.status_of("trainer") or asked_at is None:
            return GRACE_SECONDS
        return max(_LEAST_GRACE_SECONDS, asked_at + GRACE_SECONDS - time.monotonic())

    def _stop(self) -> None:
        rounds = ((self.signal or signal.SIGTERM, self._grace_seconds()), (signal.SIGKILL, _AFTER_SIGKILL_SECONDS))
        for number, seconds in rounds:
            for tree in self.trees.values():
                tree.stop(number)
            wait_until_gone(self.trees.values(), seconds)
        for tree in self.trees.values():
            if not tree.is_gone:
                left = ", ".join(str(process.pid) for process in tree.processes())
                self._console.say(f"SIGKILL has not ended these processes, which the kernel or a driver holds: {left}")
        for relay in self.relays.values():
            relay.drain(gives_up=lambda: self.signal is not None)
            if relay.log_error:
                self._console.say(f"{relay.log} is incomplete: {relay.log_error.strerror}")
