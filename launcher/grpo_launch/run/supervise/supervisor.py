"""Staying with one attempt: its server's start, its training, and whatever ends it early."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.server import server_url
from grpo_launch.errors import SIGNAL_BASE, ExitStatus
from grpo_launch.findings import Dependency, Finding, Severity
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import INTERVAL_VARIABLE, with_bootstrap
from grpo_launch.protocol.heartbeat import read_heartbeats
from grpo_launch.protocol.stacks import ANSWER_NAME, ANSWER_VARIABLE
from grpo_launch.protocol.stop import EXIT_STATUS_VARIABLE, SAVE_SIGNALS, SERVER_VARIABLE
from grpo_launch.run.commands.command import Command, Invocation
from grpo_launch.run.console import Console
from grpo_launch.run.learning import LearningWatch
from grpo_launch.run.locks import Locks
from grpo_launch.run.multinode.node_group import NodeGroup
from grpo_launch.run.outcome import Outcome
from grpo_launch.run.record import Ending
from grpo_launch.run.recorder import Recorder
from grpo_launch.run.supervise import hang, server
from grpo_launch.run.supervise.processes import Processes
from grpo_launch.run.supervise.rank_status import RankStatus, exit_line
from grpo_launch.run.supervise.stopping import DEFAULT_STOP_SECONDS, STOP_TIMEOUT, SaveAndStop, signalled
from grpo_launch.run.supervise.time_limit import TimeLimit
from grpo_launch.run.supervise.watchdog import DEFAULT_HANG_SECONDS, Watchdog, heartbeat_seconds
from grpo_launch.system import server as probe

_TICK_SECONDS = 0.5
_DEFAULT_SERVER_TIMEOUT_SECONDS = 240.0
_LEAST_SERVER_SILENCE_SECONDS = 5.0  # a timeout of 0 asks for no wait, but our server cannot be there yet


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
        learning: LearningWatch,
        locks: Locks,
        nodes: NodeGroup | None,
    ) -> None:
        self.warnings: list[Finding] = []  # already reported
        self._job = job = plan.job
        self._ignored_codes, self._folder, self._locks = plan.ignored_codes, invocation.folder, locks
        self._console, self._recorder, self._learning = console, recorder, learning
        self._commands = {command.role: command for command in invocation.commands}
        self._processes = Processes(job, self._folder, console, locks, self._observe)
        self._rank_status = RankStatus(job.launcher)
        self._stopping = SaveAndStop(self._folder, job.launch.stop_timeout or DEFAULT_STOP_SECONDS, console.say)
        self._time_limit = TimeLimit(self._stopping.timeout_seconds)
        self._periodic_tasks = [
            self._report_on_learning,
            self._stop_if_nothing_is_learned,
            recorder.measure,
            self._watch,
            self._listen_to_other_machines,
            self._save_before_the_time_limit,
        ]
        self._nodes = nodes

        self._server_url = None if invocation.is_one_process else _server_url(job, self._commands.get("server"))
        peers = self._folder.with_name("progress") if job.num_machines > 1 and not invocation.stop_point else None
        self._watchdog = Watchdog(
            self._folder, job.launch.hang_timeout or DEFAULT_HANG_SECONDS, self._server_url, peers
        )

    def run(self, trainer_env: Mapping[str, str]) -> Outcome:
        processes = self._processes
        try:
            with processes.kept():
                if self._server_url:
                    self._provide_the_server(self._server_url)
                outcome = self._train(trainer_env)
        except _EndedError as ended:
            outcome = ended.outcome
        self._run_task(self._report_on_learning)  # of the last steps
        if divergence := self._learning.divergence():
            return Outcome(Ending.DIVERGED, ExitStatus.STOPPED, (divergence,))
        if stopped := self._stopping.outcome_if_stopped():
            return stopped
        if processes.signal is not None and outcome.ending is not Ending.FINISHED:
            # What kept it from saving is still worth reporting.
            return replace(
                outcome if processes.may_save else signalled(processes.signal),
                ending=Ending.SIGNALLED,
                exit_status=SIGNAL_BASE + processes.signal,
            )
        if outcome.ending is Ending.FAILED:
            outcome = replace(outcome, exit_status=self._rank_status.instead_of(outcome.exit_status))
            processes.relays["trainer"].add(exit_line("trainer", outcome.exit_status))
        elif outcome.ending is Ending.SERVER_DIED:
            processes.relays["server"].add(exit_line("server", processes.status_of("server") or 0))
        return outcome

    def _provide_the_server(self, url: str) -> None:
        is_ours = "server" in self._commands
        if not is_ours and Dependency.ENGINE in self._job.script.overrides:
            return  # the script may never call it
        is_shared = self._job.num_machines == 1 and not self._locks.take_server(url)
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
        timeout_seconds = max(self._server_timeout_seconds, _LEAST_SERVER_SILENCE_SECONDS)
        for_training, self._watchdog = self._watchdog, Watchdog(self._folder, timeout_seconds)
        command = self._commands["server"]
        search_path = with_bootstrap(command.real_env.get("PYTHONPATH", os.environ.get("PYTHONPATH")))
        self._processes.start(command, {SERVER_VARIABLE: "1", "PYTHONPATH": search_path})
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
            while not probe.answers(url):
                if time.monotonic() > deadline:
                    silence = server.NO_SERVER.found(f"no vLLM server answered at {url} in {timeout_seconds:,.0f} s")
                    raise _EndedError(Outcome(Ending.NO_SERVER, ExitStatus.STOPPED, (silence,)))
                self._tick()

    def _train(self, env: Mapping[str, str]) -> Outcome:
        self._tick(0)
        interval = str(heartbeat_seconds(self._watchdog.hang_seconds))
        watched = {INTERVAL_VARIABLE: interval, ANSWER_VARIABLE: str(self._folder / ANSWER_NAME)}
        # torchrun would restart a rank that does not exit 0, and a shell script would go on after one that does.
        is_opaque = self._job.launcher is Launcher.OPAQUE
        stoppable = {EXIT_STATUS_VARIABLE: str(SIGNAL_BASE + signal.SIGTERM if is_opaque else 0)}
        self._processes.start(self._commands["trainer"], {**env, **watched, **stoppable})
        self._watchdog.note_progress()
        while (status := self._processes.status_of("trainer")) is None or self._ranks_outlive(status):
            self._tick()
        if status == 0:
            return Outcome(Ending.FINISHED, ExitStatus.OK)
        if "server" in self._commands:  # a dying server drops its connections a moment before it exits
            for _ in range(3):
                self._tick()
        return Outcome(Ending.FAILED, status, failed_log=self._processes.relays["trainer"].log)

    def _ranks_outlive(self, status: int) -> bool:
        """A signal to every process ends a shell around the ranks, and they still save."""
        if (number := status - SIGNAL_BASE) not in SAVE_SIGNALS:
            return False
        alive = {process.pid for process in self._processes.trees["trainer"].processes()}
        return not alive.isdisjoint(read_heartbeats(self._folder)) and self._stopping.on_signal(number)

    def _observe(self, output: str) -> None:
        self._watchdog.observe(output)
        self._rank_status.observe(output)

    def _tick(self, seconds: float = _TICK_SECONDS) -> None:
        """Wait a moment, or less if a command ends. Raises if the attempt is over."""
        processes = self._processes
        processes.wait(seconds)
        self._handle_stop_requests()
        if (status := processes.status_of("server")) is not None and processes.status_of("trainer") != 0:
            log = processes.relays["server"].log
            death = server.SERVER_DIED.found(f"the vLLM server ended with status {status}", help=f"See {log}.")
            raise _EndedError(Outcome(Ending.SERVER_DIED, ExitStatus.STOPPED, (death,), log))
        for task in list(self._periodic_tasks):
            self._run_task(task)

    def _run_task(self, task: Callable[[], None]) -> None:
        try:
            if task in self._periodic_tasks:
                task()
        except _EndedError:
            raise
        except Exception as error:  # a fault of ours must not end the user's run
            self._periodic_tasks.remove(task)
            self._console.say(f"warning: the run goes on without {task.__qualname__}, which failed: {error!r}")

    def _handle_stop_requests(self) -> None:
        processes, stopping = self._processes, self._stopping
        if (number := processes.signal) is not None:
            if processes.may_save and processes.status_of("trainer") == 0:
                return
            if not (processes.may_save and stopping.on_signal(number)):
                self._console.say(
                    "stopping at once" if stopping.outcome else f"stopping on {signal.Signals(number).name}"
                )
                raise _EndedError(signalled(number))
        for relay in processes.relays.values():
            relay.waits_for_the_reader = stopping.outcome is None  # a pager that is left open must not cost the save
        if stopping.outcome and stopping.is_overdue:
            if stopping.files.stopped() is None:
                self._warn(
                    STOP_TIMEOUT.found(
                        f"the run has not stopped in {stopping.timeout_seconds:,.0f} s, so this step is lost",
                        keys=["launch.stop_timeout"],
                    )
                )
            raise _EndedError(stopping.outcome)

    def _save_before_the_time_limit(self) -> None:
        if not self._stopping.outcome and self._stopping.files.saves_checkpoints() and self._time_limit.is_near():
            self._stopping.request("before the Slurm job's time limit", Outcome(Ending.TIME_LIMIT, ExitStatus.STOPPED))

    def _report_on_learning(self) -> None:
        places = self._job.places
        for finding in self._learning.new_findings():
            self._warn(replace(finding, place=next((places[key] for key in finding.keys if key in places), None)))

    def _stop_if_nothing_is_learned(self) -> None:
        reason = self._learning.reason_to_stop
        if reason and self._job.launch.on_no_learning == "stop" and reason.code not in self._ignored_codes:
            self._stopping.request("as launch.on_no_learning asks", Outcome(Ending.NO_LEARNING, ExitStatus.STOPPED))

    def _watch(self) -> None:
        trees, watchdog = list(self._processes.trees.values()), self._watchdog
        if not trees or trees[-1].status is not None:
            return
        if any(relay.is_stalled for relay in self._processes.relays.values()):
            watchdog.note_progress()  # a pager that is left open holds the run up, and that is no fault of the run's
        if not watchdog.finds_a_hang(trees[-1]):  # a server that is ready spins whether or not it has work
            return
        if "trainer" not in self._processes.trees:
            log = self._processes.relays["server"].log
            silence = server.NO_SERVER.found(
                f"the vLLM server has made no progress in its start for {watchdog.silent_seconds:,.0f} s",
                help=f"See where {log} stops. If it is only slow, raise vllm_server_timeout.",
                keys=["vllm_server_timeout"],
            )
            raise _EndedError(Outcome(Ending.NO_SERVER, ExitStatus.STOPPED, (silence,)))
        finding = hang.diagnose(self._folder, trees, watchdog.heartbeats, watchdog.silent_seconds)
        if watchdog.may_be_generating and not hang.stopped_processes(trees):
            note = "the vLLM server does not tell whether it is still generating, so the run is left to go on"
            finding = replace(finding, notes=(*finding.notes, note))
        elif self._job.launch.on_hang == "stop":
            raise _EndedError(Outcome(Ending.HUNG, ExitStatus.STOPPED, (replace(finding, severity=Severity.ERROR),)))
        self._warn(finding)

    def _listen_to_other_machines(self) -> None:
        is_over = self._processes.status_of("trainer") is not None
        if self._nodes and (error := self._nodes.failure()) and not is_over:
            raise _EndedError(Outcome(Ending.OTHER_MACHINE_ENDED, error.exit_status, (error.finding,)))

    def _warn(self, finding: Finding) -> None:
        self.warnings.append(finding)
        self._recorder.add(finding)
        self._console.report(finding)


def _server_url(job: Job, ours: Command | None) -> str | None:
    if ours:
        return ours.url
    return server_url(job) if job.engine_mode is EngineMode.SERVER else None
