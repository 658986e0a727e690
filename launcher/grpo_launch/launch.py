"""The stages of a launch, in the order in which they happen: read, plan, lock, agree, run, plan again."""

import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from grpo_launch import retry
from grpo_launch.attempt import Attempt
from grpo_launch.catalog import require_known_codes
from grpo_launch.config.request import Request
from grpo_launch.errors import ExitStatus
from grpo_launch.findings import Change
from grpo_launch.gather import Target, gather_job, gather_machine, with_models, with_text
from grpo_launch.outputs import Outputs
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Fix, Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.protocol.environment import LAST
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Ports
from grpo_launch.run.console import Console
from grpo_launch.run.folders import create_folder, next_folder
from grpo_launch.run.locks import Locks, locked_by_others
from grpo_launch.run.multinode.agreement import Agreement
from grpo_launch.run.multinode.node_group import NodeGroup
from grpo_launch.run.multinode.rendezvous import meet
from grpo_launch.run.outcome import Report
from grpo_launch.run.output_folder import with_folder_locked, with_output_rules
from grpo_launch.run.record import Ending
from grpo_launch.stop_points import StopPoint
from grpo_launch.system.trials import read_trials


class Launch:
    """`plan` only plans. `dry_run` also shows the commands, and `run` starts them. Both return the exit status."""

    def __init__(
        self,
        request: Request,
        target: Target,
        fix: Fix = "safe",
        ignore: Collection[str] = (),
        progress: Callable[[int], None] | None = None,  # told how many prompts have been measured
    ) -> None:
        self.job = gather_job(request, target)
        require_known_codes(ignore, self.job)
        self._target, self._fix, self._ignore, self._progress = target, fix, ignore, progress
        self._options = PlanOptions()  # what the stages have learned so far
        self._resume_from: str | None = None
        self._stop_point: StopPoint | None = None
        self._started_at = time.time()
        self._reports: list[Report] = []  # one for each attempt

    def dry_run(self, outputs: Outputs, *, resume: bool) -> int:
        return _show_verdict(self._first_plan(resume), outputs)

    def run(self, outputs: Outputs, *, resume: bool, stop_point: StopPoint | None = None) -> int:
        """Without a `stop_point`, a real run. With one, nothing is kept, and the plan is shown afterwards."""
        console = Console(sys.stderr if stop_point or outputs.as_json else sys.stdout, sys.stderr)
        self._stop_point, uses_devices = stop_point, stop_point is None or stop_point.uses_devices
        with ExitStack() as stack:
            # Before anything is probed, so that the other machines hear of whatever stops this one.
            nodes = meet(self.job, self._ignore, console.say) if uses_devices and self.job.num_machines > 1 else None
            if nodes:
                stack.enter_context(nodes)
            plan = self._first_plan(resume)
            while True:
                with Locks() as locks:
                    if uses_devices:
                        plan = self._agree(self._lock(plan, locks), nodes)
                    if not self._starts(plan):
                        return _show_verdict(plan, outputs)
                    if stop_point:
                        folder = Path(stack.enter_context(TemporaryDirectory(prefix="grpo-launch-")))
                        attempt = Attempt(plan, stop_point.invocation(plan, folder, _ports(plan, locks)), locks, nodes)
                    else:
                        attempt = self._real_attempt(plan, locks, nodes, outputs)
                        self._say_where_it_starts(console, resume)
                    report = attempt.run(console)
                self._reports.append(report)
                if stop_point:
                    stop_point.after_attempt(plan, report, console)
                if not (uses_devices and (next_plan := self._plan_again(plan, console))):
                    break
                plan = next_plan
            if stop_point and report.record.ending is not Ending.SIGNALLED:
                return _show_verdict(stop_point.plan_after(plan, report), outputs, launched=plan)
        outputs.add_measurements(report.record)
        return report.exit_status

    def plan(self) -> Plan:
        """Looks at the machine afresh each time."""
        options, job = self._options, self.job.changed(*self._options.changes)
        fix = "safe" if options.is_retry and self._fix == "all" else self._fix  # a retry keeps the experiment
        facts = with_models(gather_machine(job, self._target), job)
        facts = replace(facts, checkpoint=options.checkpoint or facts.checkpoint)
        if not (self._stop_point and self._stop_point.uses_devices):  # a trial measures afresh
            facts = replace(facts, trials=read_trials(self.job, facts.machine))
        if not self._target.is_dry_run:
            # Reading the data can take minutes, and no answer from it would lift this refusal.
            early = make_plan(self.job, facts, fix=fix, ignore=self._ignore, options=options)
            if early.is_refused_for_certain:
                return early
        return make_plan(self.job, with_text(facts, job, self._progress), fix=fix, ignore=self._ignore, options=options)

    def _first_plan(self, resume: bool) -> Plan:
        plan = self._plan_around_other_launches()
        checkpoint = retry.checkpoint_to_start_from(plan.job, resume=resume)
        if checkpoint == LAST:
            self._resume_from = LAST
        elif checkpoint:
            self._resume_from = str(checkpoint.path.absolute())
            changes = (retry.resuming(plan.written, checkpoint),)
            self._options = replace(self._options, changes=changes, checkpoint=checkpoint)
            return self.plan()
        return plan

    def _plan_around_other_launches(self, just_taken: Collection[int] = ()) -> Plan:
        """Locks that were seen earlier are forgotten: their launch may have ended, or made way."""
        plan = self.plan()
        locked = locked_by_others(plan.facts.machine.gpus if plan.facts.machine.is_here else ()).union(just_taken)
        if locked == self._options.locked_gpus:
            return plan
        self._options = replace(self._options, locked_gpus=locked)
        return self.plan()

    def _starts(self, plan: Plan) -> bool:
        """A refusal on one of several machines has already ended the launch on the others."""
        point = self._stop_point
        if point and not (point.uses_devices and self.job.num_machines > 1):
            return point.starts(plan)
        return plan.verdict is not Verdict.REFUSED

    def _lock(self, plan: Plan, locks: Locks) -> Plan:
        while self._starts(plan) and (
            taken := locks.take_gpus((*plan.placement.trainer_gpus, *plan.placement.engine_gpus))
        ):
            plan = self._plan_around_other_launches(just_taken={taken.index})
        return plan if self._stop_point else with_folder_locked(plan, locks)

    def _agree(self, plan: Plan, nodes: NodeGroup | None) -> Plan:
        if nodes is None:
            return plan
        agreement = Agreement(plan, nodes)
        self._options = replace(self._options, machine=agreement.tightest_machine)
        return agreement.confirm(self.plan() if agreement.tightest_machine else plan)

    def _real_attempt(self, plan: Plan, locks: Locks, nodes: NodeGroup | None, outputs: Outputs) -> Attempt:
        invocation = invocation_for(plan, create_folder(plan.job), _ports(plan, locks))
        invocation = with_output_rules(invocation, plan, self._started_at)
        outputs.show(plan, invocation)
        return Attempt(plan, invocation, locks, nodes, self._resume_from)

    def _say_where_it_starts(self, console: Console, resume: bool) -> None:
        if start := self._resume_from:
            console.say(f"resuming from {'the last complete checkpoint' if start == LAST else start}")
        elif resume or self._reports:
            console.say("there is no complete checkpoint to resume from, so training starts from the beginning")

    def _plan_again(self, failed: Plan, console: Console) -> Plan | None:
        """After running out of memory. None if there is no new attempt."""
        report, point = self._reports[-1], self._stop_point
        retries = max(failed.job.launch.retries or 0, point.retries if point else 0)
        if not report.ran_out_of_memory or len(self._reports) > retries:
            return None
        if failed.job.num_machines > 1:
            console.say("launch.retries holds on one machine only, since each would plan from its own measurements")
            return None
        output_dir = None if point else report.record.output_dir
        checkpoint = retry.checkpoint_since(output_dir, self._reports[0].record.started_at)
        self._resume_from = str(checkpoint.path.absolute()) if checkpoint else self._resume_from
        self._options = retry.after_running_out(failed, report, self._options, checkpoint)
        plan = self._plan_around_other_launches()
        if (difference := retry.difference(plan, failed, report)) is None:
            console.say("no safe change would take less memory, so there is no new attempt")
            for finding in filter(lambda finding: finding.blocks, plan.findings):
                console.report(finding)
            return None
        console.say(f"out of memory: retry {len(self._reports)} of {retries}, with {difference}")
        return plan


def _show_verdict(plan: Plan, outputs: Outputs, launched: Plan | None = None) -> int:
    """With the commands that a launch would start. Nothing is created or locked for them."""
    is_refused = plan.verdict is Verdict.REFUSED
    started = _as_started(plan, launched) if launched and plan.job.script.has_built_its_trainer else plan
    outputs.show(plan, None if is_refused else invocation_for(started, next_folder(started.job), Ports()), started)
    return ExitStatus.REFUSED if is_refused else ExitStatus.OK


def _as_started(checked: Plan, launched: Plan) -> Plan:
    """The trainer check knows the script's config, but neither the script's own keys nor the command that starts it."""
    script = launched.job.script
    corrections = checked.corrections if script.takes_config or script.takes_flags else ()
    changes = (Change.to({each.key: each.after}, each.reason) for each in corrections)
    return replace(launched, job=launched.job.changed(*changes), findings=checked.findings)


def _ports(plan: Plan, locks: Locks) -> Ports:
    if plan.job.num_machines > 1:  # the other machines must know them
        return Ports()
    return Ports(rendezvous=locks.take_port(), server=locks.take_port(), weight_sync=locks.take_port())
