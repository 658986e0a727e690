"""Safe changes to a job. Each is evaluated again before it is accepted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.checks.kv_cache import KV_CACHE_TOO_SMALL, shorter_length
from grpo_launch.checks.memory import ENGINE_SHARE_NOT_FREE, OUT_OF_MEMORY
from grpo_launch.config.job import Job
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.log import log
from grpo_launch.planner.dimensions import engine_moves
from grpo_launch.planner.evaluation import Evaluation, Evaluator, describe_edits, identity
from grpo_launch.planner.search import Changes, Search

SHORTAGES = (OUT_OF_MEMORY, ENGINE_SHARE_NOT_FREE, KV_CACHE_TOO_SMALL, HOST_MEMORY)
MOST_STEPS = 200  # far above any recipe's keys; it only stops two corrections that undo each other

Candidates = Callable[[Search], Iterator[Changes]]


@dataclass(frozen=True)
class Step:
    before: Evaluation
    changes: Changes
    after: Evaluation


@dataclass(frozen=True)
class Fixer:
    evaluator: Evaluator

    def direct(self, evaluation: Evaluation) -> Step | None:
        """A finding's own correction. Spelling goes first, as a key carried over can change every figure."""
        correctable = [(finding, finding.correction) for finding in evaluation.findings if finding.correction]
        correctable.sort(key=lambda pair: (not pair[1].removes, pair[0].rule.estimated))
        for finding, correction in correctable:
            step = self.attempt(evaluation, (correction,))
            if step and not step.after.has(finding):
                return step
        return None

    def with_direct_corrections(self, job: Job) -> Evaluation:
        evaluation = self.evaluator.evaluate(job)
        for _ in range(MOST_STEPS):
            if (step := self.direct(evaluation)) is None:
                break
            evaluation = step.after
        return evaluation

    def has(self, rule: Rule, evaluation: Evaluation) -> bool:
        """Whether it has a finding of this rule that is not overruled."""
        return any(each.rule is rule and self.evaluator.stands_by(each, evaluation.job) for each in evaluation.findings)

    def make_fit(self, evaluation: Evaluation) -> Step | None:
        """The fix that trains fastest, if memory is short."""
        return self.fastest(evaluation) if self._is_short(evaluation) else None

    def fastest(self, evaluation: Evaluation) -> Step | None:
        return self._first_accepted(evaluation, Search.candidates)

    def free_the_margin(self, evaluation: Evaluation) -> Step | None:
        """For a job that runs as it is, so that neither offload nor a move of its server is worth it."""
        step = self.fastest(evaluation)
        changed = {key for change in step.changes for key in change.sets} if step else set()
        return step if changed.isdisjoint(("launch.offload", "vllm_mode")) else None

    def unproven_fit(self, evaluation: Evaluation) -> Step | None:
        """The fix that would be chosen if every kind of correction were known to be safe for this job."""
        return Fixer(replace(self.evaluator, only_safe=False)).make_fit(evaluation)

    def could_fit(self, job: Job) -> Evaluation | None:
        """The job, corrected to keep its margin without new offload. Not the best way to, but quick to find."""
        evaluation = self.with_direct_corrections(job)
        context = evaluation.context
        if context.budget and context.budget.works and not context.placement.missing_gpus:
            return None if shortages(evaluation) else evaluation
        step = self._first_accepted(evaluation, Search.lowest_memory_candidates)
        return step.after if step else None

    def attempt(self, evaluation: Evaluation, changes: Changes, *, is_suggested: bool = False) -> Step | None:
        """Every change to a job comes through here."""
        if not all(self.evaluator.allows(change, evaluation.job) for change in changes):
            log.debug("rejected %s (it cannot be changed here)", describe_edits(changes))
            return None
        job = evaluation.job.changed(*changes)
        if job.recipe == evaluation.job.recipe:
            return None
        if not is_suggested and (reason := self.evaluator.why_unsafe(evaluation.job, job)):
            log.debug("rejected %s (%s)", describe_edits(changes), reason)
            return None
        return Step(evaluation, changes, self.evaluator.evaluate(job))

    def _first_accepted(self, evaluation: Evaluation, candidates: Candidates) -> Step | None:
        if evaluation.context.placement.missing_gpus:
            return None
        for changes in self._candidates(evaluation, candidates):
            step = self._attempt_with_consequences(evaluation, changes)
            if step and not self._is_short(step.after) and step.after.errors <= evaluation.errors:
                return step
            if step:
                codes = ", ".join(sorted(code for code, _ in step.after.errors)) or OUT_OF_MEMORY.code
                log.debug("rejected %s (it leaves %s)", describe_edits(step.changes), codes)
        return None

    def _attempt_with_consequences(self, evaluation: Evaluation, changes: Changes) -> Step | None:
        """A change may raise an error that has a correction of its own, as checkpointing does with LoRA under DDP."""
        if (step := self.attempt(evaluation, changes)) is None:
            return None
        raised = step.after.errors - evaluation.errors
        findings = (each for each in step.after.findings if identity(each) in raised and each.rule not in SHORTAGES)
        fixes = tuple(each.correction for each in findings if each.correction)
        return self.attempt(evaluation, changes + fixes) if fixes else step

    def _is_short(self, evaluation: Evaluation) -> bool:
        """An overflow that rests on assumed prompts is too unsure to refuse a run, but not to correct it.

        A script's own prompts are the exception: the trainer check will measure them.
        """
        has_own_prompts = Dependency.DATA in evaluation.job.script.overrides
        return bool(shortages(evaluation)) or (not has_own_prompts and self.has(OUT_OF_MEMORY, evaluation))

    def _candidates(self, evaluation: Evaluation, candidates: Candidates) -> Iterator[Changes]:
        yield from self._candidates_in_place(evaluation, candidates)
        for move in engine_moves(evaluation.context):
            step = self._attempt_with_consequences(evaluation, (move,))
            if step and not step.after.context.placement.missing_gpus:
                yield from ((*step.changes, *changes) for changes in self._candidates_in_place(step.after, candidates))

    def _candidates_in_place(self, evaluation: Evaluation, candidates: Candidates) -> Iterator[Changes]:
        """A shorter engine costs nothing, so the search counts on one. It is taken only where it is needed."""
        context = evaluation.context
        shorter = shorter_length(context)
        if not (shorter and self.evaluator.allows(shorter, context.job)):
            yield from candidates(Search(self.evaluator, context))
            return
        for changes in candidates(
            Search(self.evaluator, self.evaluator.evaluate(context.job.changed(shorter)).context)
        ):
            yield changes
            yield (shorter, *changes)


def shortages(evaluation: Evaluation) -> list[Finding]:
    return [
        finding for finding in evaluation.findings if finding.rule in SHORTAGES and finding.severity is Severity.ERROR
    ]
