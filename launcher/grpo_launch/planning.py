"""Read, probe, then plan: the path that the command line and the Python functions share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

from grpo_launch.checks.registry import all_rules
from grpo_launch.config.flags import COMMAND_LINE
from grpo_launch.config.job import Job
from grpo_launch.config.request import Request
from grpo_launch.errors import InputError
from grpo_launch.gather import Target, gather_job, gather_machine, with_models, with_text
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Fix, Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.spelling import did_you_mean


@dataclass(frozen=True)
class Planning:
    request: Request
    target: Target
    fix: Fix = "safe"
    ignore: Collection[str] = ()
    progress: Callable[[int], None] | None = None  # told how many prompts have been measured

    @cached_property
    def job(self) -> Job:
        job = gather_job(self.request, self.target)
        require_known_codes(self.ignore, job)
        return job

    def plan(self, options: PlanOptions = PlanOptions()) -> Plan:
        """Looks at the machine afresh each time."""
        job = self.job.changed(*options.changes)
        fix = "safe" if options.is_retry and self.fix == "all" else self.fix  # a retry keeps the experiment
        plan_for = partial(make_plan, self.job, fix=fix, ignore=self.ignore, options=options)
        facts = with_models(gather_machine(job, self.target), job)
        facts = replace(facts, checkpoint=options.checkpoint or facts.checkpoint)
        if not self.target.is_dry_run:
            # Reading the data can take minutes, and no answer from it would lift this refusal.
            early = plan_for(facts)
            if early.verdict is Verdict.REFUSED and any(f.blocks and not f.rule.estimated for f in early.findings):
                return early
        facts = with_text(facts, job, self.progress)
        return plan_for(facts)


def require_known_codes(codes: Collection[str], job: Job) -> None:
    if not codes:
        return
    known = {rule.code for rule in all_rules()} | {finding.code for finding in job.reading_findings}
    if not known.issuperset(codes):
        from grpo_launch.catalog import every_rule

        known |= {rule.code for rule in every_rule()}
    for code in codes:
        if code not in known:
            help = did_you_mean(code, sorted(known), "A finding's code stands in brackets, as in error[out-of-memory].")
            raise InputError(f"--ignore {code} names no finding", help=help, place=COMMAND_LINE)
