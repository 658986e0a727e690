"""One attempt's processes, from the server's start until the last of them is gone."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from grpo_launch.errors import SIGNAL_BASE, ExitStatus
from grpo_launch.findings import Finding, Premise, Severity
from grpo_launch.frozen import frozen
from grpo_launch.planner.plan import Plan
from grpo_launch.probe import server as probe
from grpo_launch.protocol.environment import INTERVAL_VARIABLE
from grpo_launch.protocol.stacks import ANSWER_NAME, ANSWER_VARIABLE
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.server import server_url
from grpo_launch.run import hang, server
from grpo_launch.run.claims import Claims
from grpo_launch.run.command import Command, Invocation
from grpo_launch.run.console import Console
from grpo_launch.run.folders import log_path
from grpo_launch.run.guardian import GRACE_SECONDS, STOP_SIGNALS
from grpo_launch.run.machines.company import Company
from grpo_launch.run.rank_status import RankStatus, last_words
from grpo_launch.run.record import Ending
from grpo_launch.run.recorder import Recorder
from grpo_launch.run.relay import Relay
from grpo_launch.run.stragglers import Stragglers
from grpo_launch.run.tree import Tree
from grpo_launch.run.watchdog import DEFAULT_HANG_SECONDS, Watchdog, heartbeat_seconds
from grpo_launch.secrets import is_secret_variable

_TICK_SECONDS = 0.5
_DEFAULT_SERVER_TIMEOUT_SECONDS = 240.0
_LEAST_SERVER_SILENCE_SECONDS = 5.0  # a timeout of 0 asks for no wait, but our server cannot be there yet
_AFTER_SIGKILL_SECONDS = 6.0  # only a process that is stuck in the kernel takes longer


@frozen
class Outcome:
    ending: Ending
    exit_status: int
    findings: tuple[Finding, ...] = ()
    failed_log: Path | None = None  # where the cause should be


class _EndedError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        invocation: Invocation,
        console: Console,
        recorder: Recorder,
        claims: Claims,
        company: Company | None,
    ) -> None:
        self.warnings: list[Finding] = []  # already reported
        self._job = job = plan.job
        self._ignored_codes, self._folder, self._claims = plan.ignored_codes, invocation.folder, claims
        self._console, self._recorder = console, recorder
        self._commands = {command.role: command for command in invocation.commands}
        self._trees: dict[str, Tree] = {}
        self._relays: dict[str, Relay] = {}
        self._stragglers, self._rank_status = Stragglers(), RankStatus(job.inherited.command.launcher)
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._chores = [self._recorder.measure, self._watch, self._listen_to_other_machines]
        self._company = company

        self._server_url = _server_url(job, self._commands.get("server"))
        peers = self._folder.with_name("progress") if job.num_machines > 1 else None
        self._watchdog = Watchdog(
            self._folder, job.launch.hang_timeout or DEFAULT_HANG_SECONDS, self._server_url, peers
        )

    @contextmanager
    def _handling_signals(self) -> Iterator[None]:
        """A signal that is ignored, as HUP is under nohup, stays ignored."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
        previous = {number: signal.signal(number, self._on_signal) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, trainer_env: Mapping[str, str]) -> Outcome:
        with self._handling_signals():
            try:
                if self._server_url:
                    self._provide_the_server(self._server_url)
                outcome = self._train(trainer_env)
            except _EndedError as ended:
                outcome = ended.outcome
            finally:
                self._stop_everything()
        if self._signal is not None and outcome.ending is not Ending.FINISHED:
            return Outcome(Ending.SIGNALLED, SIGNAL_BASE + self._signal)
        if outcome.ending is Ending.FAILED:
            outcome = replace(outcome, exit_status=self._rank_status.instead_of(outcome.exit_status))
            self._relays["trainer"].add(last_words("trainer", outcome.exit_status))
        elif outcome.ending is Ending.SERVER_DIED:
            self._relays["server"].add(last_words("server", self._trees["server"].status or 0))
        return outcome

    def _on_signal(self, number: int, _frame: object) -> None:
        # Wrappers such as `uv run` pass on a Ctrl-C that we got too, so only a later one is the user's impatience.
        if self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            number = signal.SIGKILL
        for tree in self._trees.values():
            tree.stop(number)

    def _provide_the_server(self, url: str) -> None:
        is_ours = "server" in self._commands
        if not is_ours and Premise.ENGINE in self._job.script.doubts:
            return  # the script may never call it
        is_shared = self._job.num_machines == 1 and not self._claims.take_server(url)
        if is_shared or (is_ours and probe.answers(url)):
            self._refuse_or_warn(server.SERVER_IN_USE.found(f"the vLLM server at {url} is another run's"))
        if is_ours:
            self._start_our_server(url)
        else:
            self._await_the_users_server(url)
            for finding in server.examine(self._job, url):
                self._refuse_or_warn(finding)

    def _refuse_or_warn(self, finding: Finding) -> None:
        if finding.blocks and finding.code not in self._ignored_codes:
            raise _EndedError(Outcome(Ending.REFUSED, ExitStatus.REFUSED, (finding,)))
        self._warn(replace(finding, severity=Severity.WARNING))

    def _start_our_server(self, url: str) -> None:
        self._console.say(f"starting the vLLM server at {url}")
        # Only time without progress counts, since the user could not start it ahead to download and compile.
        patience_seconds = max(self._server_timeout_seconds, _LEAST_SERVER_SILENCE_SECONDS)
        for_training, self._watchdog = self._watchdog, Watchdog(self._folder, patience_seconds)
        self._start(self._commands["server"], {})
        while not probe.answers(url):
            self._tick()
        self._watchdog = for_training
        self._console.say("the vLLM server is ready")

    @property
    def _server_timeout_seconds(self) -> float:
        written = self._job.value("vllm_server_timeout")
        return _DEFAULT_SERVER_TIMEOUT_SECONDS if written is None else float(written)

    def _await_the_users_server(self, url: str) -> None:
        timeout_seconds = self._server_timeout_seconds
        deadline = time.monotonic() + timeout_seconds
        if not probe.answers(url):
            self._console.say(f"waiting up to {timeout_seconds:,.0f} s for the vLLM server at {url}")
            while not probe.answers(url, timeout_seconds=3):
                if time.monotonic() > deadline:
                    silence = server.NO_SERVER.found(f"no vLLM server answered at {url} in {timeout_seconds:,.0f} s")
                    raise _EndedError(Outcome(Ending.NO_SERVER, ExitStatus.STOPPED, (silence,)))
                self._tick()

    def _train(self, env: Mapping[str, str]) -> Outcome:
        self._tick(0)
        interval = str(heartbeat_seconds(self._watchdog.hang_seconds))
        watched = {INTERVAL_VARIABLE: interval, ANSWER_VARIABLE: str(self._folder / ANSWER_NAME)}
        trainer = self._start(self._commands["trainer"], {**env, **watched})
        while trainer.status is None:
            self._tick()
            self._stragglers.end_overdue(trainer)
        if trainer.status == 0:
            return Outcome(Ending.FINISHED, ExitStatus.OK)
        if "server" in self._trees:  # a dying server drops its connections a moment before it exits
            for _ in range(3):
                self._tick()
        return Outcome(Ending.FAILED, trainer.status, failed_log=self._relays["trainer"].log)

    def _start(self, command: Command, env: Mapping[str, str]) -> Tree:
        # The command writes to pipes, so it would buffer, and its progress bars would not know the terminal's size.
        columns = self._console.errors.columns
        defaults = {"PYTHONUNBUFFERED": "1", **({"COLUMNS": str(columns), "LINES": "24"} if columns else {})}
        trains = command.role == "trainer"
        full_env = {**defaults, **os.environ, **command.real_env, **env}
        # Where both streams end up in one place they share a pipe, or their lines would arrive out of order.
        output, errors = self._console.output if trains else self._console.errors, self._console.errors
        holds, merged = self._claims.descriptors, output.ends_up_with(errors)
        tree = Tree(command.real_argv, full_env, reads_input=trains, merges_streams=merged, holds=holds)
        self._trees[command.role] = tree
        routes = [(pipe, stream) for pipe, stream in ((tree.stdout, output), (tree.stderr, errors)) if pipe]
        self._relays[command.role] = Relay(
            log_path(self._folder, command.role), routes, _secrets(self._job, full_env), self._observe
        )
        self._watchdog.note_progress()
        return tree

    def _observe(self, output: str) -> None:
        self._watchdog.observe(output)
        self._stragglers.observe(output)
        self._rank_status.observe(output)

    def _tick(self, seconds: float = _TICK_SECONDS) -> None:
        """Wait a moment, or less if a command ends. Raises if the attempt is over."""
        self._wait(seconds)
        if self._signal is not None:
            self._console.say(f"stopping on {signal.Signals(self._signal).name}")
            raise _EndedError(Outcome(Ending.SIGNALLED, SIGNAL_BASE + self._signal))
        statuses = {role: tree.status for role, tree in self._trees.items()}
        if statuses.get("server") is not None and statuses.get("trainer") != 0:
            log = self._relays["server"].log
            death = server.SERVER_DIED.found(
                f"the vLLM server ended with status {statuses['server']}", help=f"See {log}."
            )
            raise _EndedError(Outcome(Ending.SERVER_DIED, ExitStatus.STOPPED, (death,), log))
        for chore in list(self._chores):
            try:
                chore()
            except _EndedError:
                raise
            except Exception as error:  # a fault of ours must not end the user's run
                self._chores.remove(chore)
                self._console.say(f"warning: the run goes on without {chore.__qualname__}, which failed: {error!r}")

    def _wait(self, seconds: float) -> None:
        poller = select.poll()
        for tree in self._trees.values():
            if not tree.is_gone:
                poller.register(tree, select.POLLIN)
        poller.poll(seconds * 1000)
        for tree in self._trees.values():
            tree.poll()

    def _watch(self) -> None:
        trees, watchdog = list(self._trees.values()), self._watchdog
        if not trees or trees[-1].status is not None:
            return
        if any(relay.is_stalled for relay in self._relays.values()):
            watchdog.note_progress()  # a pager that is left open holds the run up, and that is no fault of the run's
        if not watchdog.finds_a_hang(trees[-1]):  # a server that is ready spins whether or not it has work
            return
        if "trainer" not in self._trees:
            log = self._relays["server"].log
            silence = server.NO_SERVER.found(
                f"the vLLM server has made no progress in its start for {watchdog.silent_seconds:,.0f} s",
                help=f"See where {log} stops. If it is only slow, raise vllm_server_timeout.",
                keys=["vllm_server_timeout"],
            )
            raise _EndedError(Outcome(Ending.NO_SERVER, ExitStatus.STOPPED, (silence,)))
        finding = hang.diagnose(self._folder, trees, watchdog.beats, watchdog.silent_seconds)
        if watchdog.may_be_generating and not hang.stopped_processes(trees):
            doubt = "the vLLM server does not tell whether it is still generating, so the run is left to go on"
            finding = replace(finding, notes=(*finding.notes, doubt))
        elif self._job.launch.on_hang == "stop":
            raise _EndedError(Outcome(Ending.HUNG, ExitStatus.STOPPED, (replace(finding, severity=Severity.ERROR),)))
        self._warn(finding)

    def _listen_to_other_machines(self) -> None:
        is_over = "trainer" in self._trees and self._trees["trainer"].status is not None
        if self._company and (error := self._company.failure()) and not is_over:
            raise _EndedError(Outcome(Ending.OTHER_MACHINE_ENDED, error.exit_status, (error.finding,)))

    def _warn(self, finding: Finding) -> None:
        self.warnings.append(finding)
        self._console.report(finding)

    def _grace_seconds(self) -> float:
        """After a crash, the time that the other ranks took to stop is not given a second time."""
        trainer, asked_at = self._trees.get("trainer"), self._stragglers.asked_at
        if trainer is None or not trainer.status or asked_at is None:
            return GRACE_SECONDS
        return max(_TICK_SECONDS, asked_at + GRACE_SECONDS - time.monotonic())

    def _wait_until_gone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all(tree.is_gone for tree in self._trees.values()) and time.monotonic() < deadline:
            self._wait(_TICK_SECONDS)

    def _stop_everything(self) -> None:
        for tree in self._trees.values():
            tree.stop(self._signal or signal.SIGTERM)
        self._wait_until_gone(self._grace_seconds())
        for tree in self._trees.values():
            tree.stop(signal.SIGKILL)
        self._wait_until_gone(_AFTER_SIGKILL_SECONDS)
        for role, tree in self._trees.items():
            relay = self._relays[role]
            if not tree.is_gone:
                left = ", ".join(str(process.pid) for process in tree.processes())
                self._console.say(f"SIGKILL has not ended these processes, which the kernel or a driver holds: {left}")
            relay.drain(gives_up=lambda: self._signal is not None)
            if relay.log_error:
                self._console.say(f"{relay.log} is incomplete: {relay.log_error.strerror}")


def _server_url(job: Job, ours: Command | None) -> str | None:
    if ours and ours.health_url:
        return probe.base_url(ours.health_url)
    return server_url(job) if job.engine and job.engine.mode is EngineMode.SERVER else None


def _secrets(job: Job, env: Mapping[str, str]) -> list[str]:
    """The values that a run knows, and so might print."""
    variables = [value for name, value in (*env.items(), *job.env.items()) if is_secret_variable(name, value)]
    return [*variables, *job.inherited.secret_env.values()]
