"""The only loop: plan, run, and plan again after running out of memory."""

import io
import sys
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from grpo_launch import recovery
from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.errors import ExitStatus
from grpo_launch.facts.machine import Gpu
from grpo_launch.findings import Finding, Severity
from grpo_launch.planner.circumstances import Circumstances
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.probe.checkpoint_files import last_complete
from grpo_launch.probe.output_folder import is_of_this_requeued_job, known_output_dir, requeued_job
from grpo_launch.protocol.environment import LAST
from grpo_launch.recipe.job import Job
from grpo_launch.run.claims import Claims, claimed_by_others
from grpo_launch.run.command import Invocation, Ports
from grpo_launch.run.console import Console
from grpo_launch.run.folders import create_folder, next_folder
from grpo_launch.run.invocation import invocation_for
from grpo_launch.run.output_folder import with_folder_locked, with_output_rules
from grpo_launch.run.record import Record

if TYPE_CHECKING:
    from grpo_launch.run.machines.company import Company

Replan = Callable[[Circumstances], Plan]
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
    from grpo_launch.run.machines.meeting import meet

    # Before anything is probed, so that the other machines hear of whatever stops this one.
    with meet(job, ignored, console.say) or nullcontext() as company:
        return _attempts(replan, show, resume, console, company)


def _attempts(replan: Replan, show: Show, resume: bool, console: Console, company: "Company | None") -> int:
    plan, circumstances, resume_from = _first_plan(replan, resume)
    started_at = time.time()
    failures: list[Record] = []
    while True:
        with Claims() as claims:
            while plan.verdict is not Verdict.REFUSED and (taken := claims.take_gpus(_gpus(plan))):
                plan, circumstances = _around_other_launches(replan, circumstances, just_taken={taken.index})
            plan = with_folder_locked(plan, claims)
            plan = _agreed(plan, replan, circumstances, company) if company else plan
            if plan.verdict is Verdict.REFUSED:
                show(plan, None)
                return ExitStatus.REFUSED

            # Only now, so that a refusal does not wait for them.
            from grpo_launch.report.json import dumps, plan_json
            from grpo_launch.run.attempt import Attempt

            invocation = invocation_for(plan, create_folder(plan.job), _ports(plan, claims))
            invocation = with_output_rules(invocation, plan, started_at)
            show(plan, invocation)
            if resume_from:
                console.say(f"resuming from {'the last complete checkpoint' if resume_from == LAST else resume_from}")
            elif resume or failures:
                console.say("there is no complete checkpoint to resume from, so training starts from the beginning")
            text = dumps(plan_json(plan, invocation)) + "\n"
            record = Attempt(plan, invocation, text, resume_from, claims, company).run(console, _explain)

        assert record.exit_status is not None
        failures.append(record)
        if not _may_retry(plan, failures, console):
            return record.exit_status
        checkpoint = recovery.checkpoint_since(record.output_dir, failures[0].started_at)
        resume_from = str(checkpoint.path.absolute()) if checkpoint else resume_from
        failed = plan
        circumstances = recovery.after_running_out(failed, record, invocation.folder, circumstances, checkpoint)
        plan, circumstances = _around_other_launches(replan, circumstances)
        remedy = recovery.remedy(plan, failed, record, invocation.folder)
        if remedy is None:
            console.say("no safe change would take less memory, so there is no new attempt")
            for finding in filter(lambda finding: finding.blocks, plan.findings):
                console.report(finding)
            return record.exit_status
        console.say(f"out of memory: retry {len(failures)} of {failed.job.launch.retries}, with {remedy}")


def _agreed(own: Plan, replan: Replan, circumstances: Circumstances, company: "Company") -> Plan:
    from grpo_launch.run.machines.agreement import agree

    return agree(own, lambda machine: replan(replace(circumstances, machine=machine)), company)


def _first_plan(replan: Replan, resume: bool) -> tuple[Plan, Circumstances, str | None]:
    plan, circumstances = _around_other_launches(replan, Circumstances())
    if (output_dir := known_output_dir(plan.job)) is None:
        return plan, circumstances, LAST if resume else None
    if not (resume or requeued_job()):
        return plan, circumstances, None
    checkpoint = last_complete(output_dir, several_machines=plan.job.num_machines > 1)
    if checkpoint is None or not (resume or is_of_this_requeued_job(checkpoint)):
        return plan, circumstances, None
    changes = (recovery.resuming(plan.written, checkpoint),)
    circumstances = replace(circumstances, changes=changes, checkpoint=checkpoint)
    return replan(circumstances), circumstances, str(checkpoint.path.absolute())


def _around_other_launches(
    replan: Replan, circumstances: Circumstances, just_taken: Collection[int] = ()
) -> tuple[Plan, Circumstances]:
    """Claims that were seen earlier are forgotten: their launch may have ended, or made way."""
    plan = replan(circumstances)
    claimed = claimed_by_others(plan.facts.machine.gpus if plan.facts.machine.is_here else ()).union(just_taken)
    if claimed == circumstances.claimed_gpus:
        return plan, circumstances
    circumstances = replace(circumstances, claimed_gpus=claimed)
    return replan(circumstances), circumstances


def _gpus(plan: Plan) -> tuple[Gpu, ...]:
    return (*plan.placement.trainer_gpus, *plan.placement.engine_gpus)


def _ports(plan: Plan, claims: Claims) -> Ports:
    if plan.job.num_machines > 1:  # the other machines must know them
        return Ports()
    return Ports(rendezvous=claims.take_port(), server=claims.take_port(), weight_sync=claims.take_port())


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
