"""From a job and the facts to a plan."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.lengths import implied_prompt_tokens
from grpo_launch.estimate.memory.measured import overrun_in_a_trial
from grpo_launch.facts import Facts
from grpo_launch.findings import Change, Finding, Severity, Skipped, gravest_first
from grpo_launch.log import log
from grpo_launch.planner.correcting import correcting_steps, with_advice
from grpo_launch.planner.devices import default_ranks, place
from grpo_launch.planner.evaluation import Evaluator, Identity, identity
from grpo_launch.planner.fixing import Fixer, Step
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Correction, Fix, Plan


def make_plan(
    written: Job,
    facts: Facts,
    *,
    fix: Fix = "safe",
    ignore: Collection[str] = (),
    options: PlanOptions = PlanOptions(),
) -> Plan:
    implied_tokens = max(facts.text.implied_prompt_tokens, implied_prompt_tokens(written, facts.model))
    facts = replace(
        facts,
        text=replace(facts.text, implied_prompt_tokens=implied_tokens),
        machine=options.machine or facts.machine,
        locked_gpus=facts.locked_gpus | options.locked_gpus,
        overrun=options.overrun or facts.overrun,
    )
    job = written.changed(*options.changes)
    evaluator = Evaluator(
        facts,
        frozenset(ignore),
        options.locked_keys,
        options.settled_codes,
        ranks_were_chosen=job.stated_ranks is None,
    )
    job = job.with_values({"launch.num_processes": job.stated_ranks or default_ranks(job, facts)})

    if facts.trials and not facts.overrun:
        facts = replace(facts, overrun=overrun_in_a_trial(job, facts, place(job, facts)))
        evaluator = replace(evaluator, facts=facts)

    fixer, first = Fixer(evaluator), evaluator.evaluate(job)
    log.debug("planning for %d ranks; errors: %s", job.ranks, sorted(code for code, _ in first.errors) or "none")
    fatal = _without_a_trainer(job, first.findings)
    steps = [] if fix == "none" or fatal else list(correcting_steps(fixer, first, takes_suggestions=fix == "all"))
    last = steps[-1].after if steps else first
    remaining = fatal or with_advice(fixer, last)
    findings = gravest_first([*_fixed(steps, remaining), *remaining])
    return Plan(
        written=written,
        job=_with_strategy_named(last.job),
        facts=facts,
        placement=last.context.placement,
        budget=last.context.budget,
        findings=tuple(_placed(finding, written) for finding in findings),
        corrections=_corrections(job, last.job, (change for step in steps for change in step.changes)),
        skipped=tuple(dict.fromkeys([*facts.skipped, *_assumptions(written), *last.skipped])),
        fix=fix,
        ignored_codes=evaluator.ignored_codes,
    )


def _without_a_trainer(job: Job, findings: Iterable[Finding]) -> list[Finding]:
    """All else that could be said of such a release would hold for the first one that has the trainer."""
    has_trainer = job.stack.has_trainer(job.stack.trainer)
    return [each for each in findings if each.rule is UNSUPPORTED_VERSIONS and each.blocks and not has_trainer]


def _fixed(steps: Sequence[Step], remaining: Iterable[Finding]) -> list[Finding]:
    """Errors that are gone, as they first appeared, and lesser findings whose own correction was taken."""
    first_seen: dict[Identity, Finding] = {}
    fixed: dict[Identity, Finding] = {}
    for step in steps:
        for finding in step.before.findings:
            first_seen.setdefault(identity(finding), finding)
            is_worth_listing = (
                Severity.ERROR in (finding.severity, finding.rule.severity) or finding.correction in step.changes
            )
            if is_worth_listing and not step.after.has(finding):
                original = first_seen[identity(finding)]
                shown = original if original.severity is finding.severity else finding
                fixed[identity(finding)] = replace(shown, fixed_by=step.changes)
    still_there = {identity(finding) for finding in remaining}
    return [finding for key, finding in fixed.items() if key not in still_there]


def _corrections(before: Job, after: Job, changes: Iterable[Change]) -> tuple[Correction, ...]:
    reasons = {key: change.reason for change in changes for key in (*change.removes, *change.sets)}
    corrections = (Correction(key, before.written(key), after.written(key), reason) for key, reason in reasons.items())
    # By repr, since 8 == 8.0 and False == 0 would hide a corrected type.
    return tuple(
        each
        for each in corrections
        if repr(each.before) != repr(each.after) or each.key in before.recipe.keys() - after.recipe.keys()
    )


def _with_strategy_named(job: Job) -> Job:
    """So that the recipe, given again, is the same job wherever its strategy came from."""
    strategy = job.sharding.strategy
    if job.launch.strategy or job.launcher_config.sharding or strategy is Strategy.FSDP1:
        return job
    return job.with_values({"launch.strategy": strategy.value})


def _placed(finding: Finding, job: Job) -> Finding:
    places = (
        job.places.get(key) or job.places.get(key.partition(".")[0] if "launch." not in key else key)
        for key in finding.keys
    )
    return replace(finding, place=finding.place or next(filter(None, places), None))


def _assumptions(job: Job) -> list[Skipped]:
    return [Skipped(f"the script's {dependency.value}", sign) for dependency, sign in job.script.overrides.items()]
