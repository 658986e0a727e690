"""One attempt at a plan: its files, its processes and its record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_launch.disk import shown_path, write_atomically
from grpo_launch.errors import ExitStatus
from grpo_launch.findings import Finding
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.protocol.environment import RESUME_VARIABLE
from grpo_launch.report.json import dumps, plan_json
from grpo_launch.report.status import record_summary
from grpo_launch.run.commands.command import Invocation
from grpo_launch.run.console import Console
from grpo_launch.run.folders import cannot_write
from grpo_launch.run.learning import LearningWatch
from grpo_launch.run.locks import Locks
from grpo_launch.run.meter import Meter
from grpo_launch.run.multinode.node_group import NodeGroup
from grpo_launch.run.outcome import Outcome, Report
from grpo_launch.run.record import ENDING_SENTENCES, PLAN_NAME, Ending, Record
from grpo_launch.run.recorder import Recorder, peaks_beside_the_plan
from grpo_launch.run.supervise.stopping import checkpoint_to_resume
from grpo_launch.run.supervise.supervisor import Supervisor
from grpo_launch.run.trainer_check import CheckReport, read_check_report
from grpo_launch.system import nvml


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    invocation: Invocation
    locks: Locks
    nodes: NodeGroup | None
    resume_from: str | None = None  # a value of RESUME_VARIABLE

    def run(self, console: Console) -> Report:
        placement = self.plan.placement
        with nvml.held_open():
            meter = Meter(gpu.index for gpu in (*placement.trainer_gpus, *placement.engine_gpus))
            learning = LearningWatch(self.invocation.folder)
            recorder = self._write_files(meter, learning)
            supervisor = Supervisor(self.plan, self.invocation, console, recorder, learning, self.locks, self.nodes)
            env = {RESUME_VARIABLE: self.resume_from} if self.resume_from else {}
            outcome = supervisor.run(env)
        check = read_check_report(self.invocation.folder)
        outcome = self._apply_trainer_check(outcome, check, console)

        # Reading a long log takes time and may be interrupted, so the outcome is on record before.
        self._record(recorder, outcome, supervisor.warnings)
        if outcome.failed_log:
            from grpo_launch.explain import explain_log, without_judging_the_steps  # slow, and only a failure needs it

            try:
                explained = without_judging_the_steps(explain_log(str(outcome.failed_log)), recorder.record)
                outcome = replace(outcome, findings=(*explained, *outcome.findings))
            except Exception as error:  # a full disk may have left no log; the run's own status must stand
                console.say(f"{outcome.failed_log} could not be explained: {error}")
        if failure := self._record(recorder, outcome, supervisor.warnings):
            console.say(f"the run's record could not be written: {failure.strerror}")
        if self.nodes:
            reason = outcome.findings[0].message if outcome.findings else ENDING_SENTENCES[outcome.ending]
            # A rank's own 2 or 3 would read as a refusal.
            self.nodes.leave(ExitStatus.STOPPED if outcome.ending is Ending.FAILED else outcome.exit_status, reason)
        if not self.invocation.stop_point:
            self._sum_up(console, outcome, recorder.record)
        return Report(self.invocation.folder, outcome.exit_status, recorder.record, outcome.findings, check)

    def _write_files(self, meter: Meter, learning: LearningWatch) -> Recorder:
        plan_text = dumps(plan_json(self.plan, self.invocation)) + "\n"
        try:
            for name, text in {**self.invocation.files, PLAN_NAME: plan_text}.items():
                write_atomically(self.invocation.folder / name, text)
            return Recorder(self.plan, self.invocation.folder, meter, learning, self.resume_from)
        except OSError as error:
            raise cannot_write(self.plan.job, error) from error

    def _apply_trainer_check(self, outcome: Outcome, check: CheckReport | None, console: Console) -> Outcome:
        if check and check.verdict == Verdict.REFUSED and outcome.ending is not Ending.SIGNALLED:
            if not (check.plan or check.errors):
                console.say("rank 0 refused the run at the trainer check, and its machine's output says why")
            # Another rank may have ended first, and torchrun buries the cause under a report of its own.
            return Outcome(Ending.REFUSED, ExitStatus.REFUSED, findings=check.errors)
        if check is None and outcome.ending is Ending.FINISHED and not self.plan.job.script.is_trls_own:
            console.say(f"no {self.plan.job.script.trainer.class_name} was seen, so there was no trainer check")
        return outcome

    @staticmethod
    def _record(recorder: Recorder, outcome: Outcome, warnings: Sequence[Finding]) -> OSError | None:
        try:
            recorder.finish(outcome.ending, outcome.exit_status, (*outcome.findings, *warnings))
        except OSError as error:
            return error
        return None

    def _sum_up(self, console: Console, outcome: Outcome, record: Record) -> None:
        for finding in outcome.findings:
            console.report(finding)
        for label, text in record_summary(record) if record.training else ():
            console.say(f"{label}: {text}")
        # They were said as they arose, which may have been thousands of lines ago.
        ended_with = {finding.code for finding in outcome.findings}
        for warning in (each for each in record.findings if each.code not in ended_with):
            console.say(f"warned ({warning.code}): {warning.message}")
        for line in peaks_beside_the_plan(record):
            console.say(line)
        folder = self.invocation.folder
        ending = ENDING_SENTENCES[outcome.ending]
        line = f"{ending} (exit status {outcome.exit_status:d}); log and record: {shown_path(folder)}"
        if outcome.ending is not Ending.FINISHED and (checkpoint := checkpoint_to_resume(folder, record)):
            line += f"; --resume goes on from {shown_path(checkpoint)}"
        elif outcome.ending is Ending.SIGNALLED:
            line += "; no checkpoint was saved"
        console.say(line)
