"""Read, probe, then plan: the path that the command line and the Python functions share."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial

from grpo_launch.checks.registry import all_kinds
from grpo_launch.errors import InputError
from grpo_launch.frozen import frozen
from grpo_launch.planner.circumstances import Circumstances
from grpo_launch.planner.plan import Fix, Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.probe.gather import Target, gather_job, gather_machine, with_models, with_text
from grpo_launch.recipe.flags import COMMAND_LINE
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.request import Request
from grpo_launch.spelling import did_you_mean


@frozen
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

    def plan(self, circumstances: Circumstances = Circumstances()) -> Plan:
        """Looks at the machine afresh each time."""
        job = self.job.changed(*circumstances.changes)
        fix = "safe" if circumstances.is_retry and self.fix == "all" else self.fix  # a retry keeps the experiment
        plan_for = partial(make_plan, self.job, fix=fix, ignore=self.ignore, circumstances=circumstances)
        facts = with_models(gather_machine(job, self.target), job)
        facts = replace(facts, checkpoint=circumstances.checkpoint or facts.checkpoint)
        if not self.target.is_dry_run:
            # Reading the data can take minutes, and no answer from it would lift this refusal.
            early = plan_for(facts)
            if early.verdict is Verdict.REFUSED and any(f.blocks and not f.kind.estimated for f in early.findings):
                return early
        facts = with_text(facts, job, self.progress)
        return plan_for(facts)


def require_known_codes(codes: Collection[str], job: Job) -> None:
    if not codes:
        return
    known = {kind.code for kind in all_kinds()} | {finding.code for finding in job.reading_findings}
    if not known.issuperset(codes):
        from grpo_launch.catalog import every_kind

        known |= {kind.code for kind in every_kind()}
    for code in codes:
        if code not in known:
            help = did_you_mean(code, sorted(known), "A finding's code stands in brackets, as in error[out-of-memory].")
            raise InputError(f"--ignore {code} names no finding", help=help, place=COMMAND_LINE)
