"""The only loop: plan, run, and plan again after running out of memory."""

import io
import sys
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from grpo_launch import retry
from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.config.job import Job
from grpo_launch.errors import ExitStatus
from grpo_launch.facts.machine import Gpu
from grpo_launch.findings import Finding, Severity
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.protocol.environment import LAST
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Invocation, Ports
from grpo_launch.run.console import Console
from grpo_launch.run.folders import create_folder, next_folder
from grpo_launch.run.locks import Locks, locked_by_others
from grpo_launch.run.output_folder import with_folder_locked, with_output_rules
from grpo_launch.run.record import Record
from grpo_launch.system.checkpoint_files import last_complete
from grpo_launch.system.output_folder import is_of_this_requeued_job, known_output_dir, requeued_job

if TYPE_CHECKING:
    from grpo_launch.run.multinode.node_group import NodeGroup

Replan = Callable[[PlanOptions], Plan]
Show = Callable[[Plan, Invocation | None], None]


def preview(plan: Plan) -> Invocation:
    """What a launch would start. Nothing is written or claimed."""
    return invocation_for(plan, next_folder(plan.job), Ports())


def plan_to_run(replan: Replan, *, resume: bool) -> Plan:
    """The plan that a launch would start with now."""
    return _first_plan(replan, resume)[0]


def launch(job: Job, replan: Replan, show: Show, *, resume: bool, output: TextIO, ignored: Collection[str] = ()) -> int:
    """Returns the exit status. The run's standard output goes to `output`, and everything else to standard error."""
    console = Console(output, sys.stderr, _rendered)
    if job.num_machines == 1:
        return _attempts(replan, show, resume, console, None)
    from grpo_launch.run.multinode.rendezvous import meet

    # Before anything is probed, so that the other machines hear of whatever stops this one.
    with meet(job, ignored, console.say) or nullcontext() as nodes:
        return _attempts(replan, show, resume, console, nodes)


def _attempts(replan: Replan, show: Show, resume: bool, console: Console, nodes: "NodeGroup | None") -> int:
    plan, options, resume_from = _first_plan(replan, resume)
    started_at = time.time()
    failures: list[Record] = []
    while True:
        with Locks() as locks:
            while plan.verdict is not Verdict.REFUSED and (taken := locks.take_gpus(_gpus(plan))):
                plan, options = _around_other_launches(replan, options, just_taken={taken.index})
            plan = with_folder_locked(plan, locks)
            plan = _agreed(plan, replan, options, nodes) if nodes else plan
            if plan.verdict is Verdict.REFUSED:
                show(plan, None)
                return ExitStatus.REFUSED

            # Only now, so that a refusal does not wait for them.
            from grpo_launch.report.json import dumps, plan_json
            from grpo_launch.run.attempt import Attempt

            invocation = invocation_for(plan, create_folder(plan.job), _ports(plan, locks))
            invocation = with_output_rules(invocation, plan, started_at)
            show(plan, invocation)
            if resume_from:
                console.say(f"resuming from {'the last complete checkpoint' if resume_from == LAST else resume_from}")
            elif resume or failures:
                console.say("there is no complete checkpoint to resume from, so training starts from the beginning")
            text = dumps(plan_json(plan, invocation)) + "\n"
            record = Attempt(plan, invocation, text, resume_from, locks, nodes).run(console, _explain)

        assert record.exit_status is not None
        failures.append(record)
        if not _may_retry(plan, failures, console):
            return record.exit_status
        checkpoint = retry.checkpoint_since(record.output_dir, failures[0].started_at)
        resume_from = str(checkpoint.path.absolute()) if checkpoint else resume_from
        failed = plan
        options = retry.after_running_out(failed, record, invocation.folder, options, checkpoint)
        plan, options = _around_other_launches(replan, options)
        remedy = retry.remedy(plan, failed, record, invocation.folder)
        if remedy is None:
            console.say("no safe change would take less memory, so there is no new attempt")
            for finding in filter(lambda finding: finding.blocks, plan.findings):
                console.report(finding)
            return record.exit_status
        console.say(f"out of memory: retry {len(failures)} of {failed.job.launch.retries}, with {remedy}")


def _agreed(own: Plan, replan: Replan, options: PlanOptions, nodes: "NodeGroup") -> Plan:
    from grpo_launch.run.multinode.agreement import agree

    return agree(own, lambda machine: replan(replace(options, machine=machine)), nodes)


def _first_plan(replan: Replan, resume: bool) -> tuple[Plan, PlanOptions, str | None]:
    plan, options = _around_other_launches(replan, PlanOptions())
    if (output_dir := known_output_dir(plan.job)) is None:
        return plan, options, LAST if resume else None
    if not (resume or requeued_job()):
        return plan, options, None
    checkpoint = last_complete(output_dir, several_machines=plan.job.num_machines > 1)
    if checkpoint is None or not (resume or is_of_this_requeued_job(checkpoint)):
        return plan, options, None
    changes = (retry.resuming(plan.written, checkpoint),)
    options = replace(options, changes=changes, checkpoint=checkpoint)
    return replan(options), options, str(checkpoint.path.absolute())


def _around_other_launches(
    replan: Replan, options: PlanOptions, just_taken: Collection[int] = ()
) -> tuple[Plan, PlanOptions]:
    """Locks that were seen earlier are forgotten: their launch may have ended, or made way."""
    plan = replan(options)
    locked = locked_by_others(plan.facts.machine.gpus if plan.facts.machine.is_here else ()).union(just_taken)
    if locked == options.locked_gpus:
        return plan, options
    options = replace(options, locked_gpus=locked)
    return replan(options), options


def _gpus(plan: Plan) -> tuple[Gpu, ...]:
    return (*plan.placement.trainer_gpus, *plan.placement.engine_gpus)


def _ports(plan: Plan, locks: Locks) -> Ports:
    if plan.job.num_machines > 1:  # the other machines must know them
        return Ports()
    return Ports(rendezvous=locks.take_port(), server=locks.take_port(), weight_sync=locks.take_port())


def _rendered(finding: Finding) -> str:
    from grpo_launch.report.terminal import print_findings

    text = io.StringIO()
    print_findings([finding], text)
    return text.getvalue()


def _explain(log: Path) -> list[Finding]:
    from grpo_launch.explain import explain_log

    return list(explain_log(str(log)))


def _may_retry(plan: Plan, failures: list[Record], console: Console) -> bool:
    last = failures[-1]
    errors = [finding.code for finding in last.findings if finding.severity == Severity.ERROR]
    if errors[:1] != [OUT_OF_MEMORY.code] or len(failures) > (plan.job.launch.retries or 0):
        return False
    if plan.job.num_machines > 1:
        console.say("launch.retries holds on one machine only, since each would plan from its own measurements")
    return plan.job.num_machines == 1
