"""`--rehearse`: the script runs in one process, on hollow tensors, for two steps."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from grpo_launch import retry
from grpo_launch.errors import InputError
from grpo_launch.facts import Facts
from grpo_launch.findings import Dependency
from grpo_launch.gather import installed_stack
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import REHEARSE
from grpo_launch.protocol.rehearsal import REQUEST_NAME, Request
from grpo_launch.rehearsal.result import read_result
from grpo_launch.run.commands import invocation_in_one_process, running_recipe
from grpo_launch.run.commands.command import Invocation, Ports
from grpo_launch.run.commands.launcher import rank_variables
from grpo_launch.run.outcome import Report
from grpo_launch.run.trainer_check import needs_trainer_check
from grpo_launch.stop_points import StopPoint

DEFAULT_TIMEOUT_SECONDS = 300


class Rehearse(StopPoint):
    tests_estimates = True

    def __init__(self, completions: Sequence[str] = ()) -> None:
        self._completions = tuple(completions)

    def invocation(self, plan: Plan, folder: Path, ports: Ports) -> Invocation:
        _require_the_planned_release(plan)
        invocation, job = invocation_in_one_process(plan, folder, ports, REHEARSE), plan.job
        request = Request(
            ranks=job.ranks,
            is_sharded=not job.sharding.is_plain_ddp,
            env=rank_variables(job, running_recipe(job, invocation.folder), invocation.folder),
            attends_with_cudnn=plan.placement.sdpa_kernels.has_cudnn,
            attends_with_flash=plan.placement.sdpa_kernels.has_flash,
            completions=self._completions,
            checks_trainer=needs_trainer_check(plan),
            timeout_seconds=_timeout_seconds(plan),
        )
        return replace(invocation, files={**invocation.files, REQUEST_NAME: json.dumps(asdict(request))})

    def plan_after(self, plan: Plan, report: Report) -> Plan:
        observed = report.observed
        rehearsed = observed.plan(plan.fix, plan.ignored_codes) if observed else plan
        rehearsal, reward_seconds = read_result(report, rehearsed, _timeout_seconds(plan))

        def with_rehearsal(facts: Facts) -> Facts:
            timings = replace(facts.timings, reward_seconds_per_completion=reward_seconds)
            text = replace(facts.text, rehearsed_prompt_tokens=rehearsal.prompt_tokens)
            return replace(facts, rehearsal=rehearsal, timings=timings, text=text)

        if observed and not plan.job.script.is_trls_own:
            script = observed.script
            if rehearsal.count_in_use:  # which saw what is frozen
                script = replace(
                    script, overrides={k: v for k, v in script.overrides.items() if k is not Dependency.LORA}
                )
            return replace(observed, script=script, facts=with_rehearsal(observed.facts)).plan_after(plan)
        # A recipe's every key can still be corrected, and keeps its file and line.
        facts = replace(plan.facts, text=observed.facts.text) if observed else plan.facts
        return retry.plan_again(plan, with_rehearsal(facts))


def _require_the_planned_release(plan: Plan) -> None:
    """The keys that are corrected for one release would fail on another."""
    installed = installed_stack()
    if "trl" not in installed.stated:
        raise InputError("--rehearse runs TRL, which is not installed", help="pip install trl; no GPU is needed.")
    if (planned := plan.job.stack.label("trl")) != installed.label("trl"):
        raise InputError(
            f"--rehearse runs the installed {installed.label('trl')}, but the plan is for {planned}",
            help=f"Install that release, or plan for this one with --stack trl={installed.versions['trl']}.",
        )


def _timeout_seconds(plan: Plan) -> float:
    return plan.job.launch.rehearsal_timeout or DEFAULT_TIMEOUT_SECONDS
