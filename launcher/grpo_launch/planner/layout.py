"""The fastest job that fits, around the few keys that the user gave to `init`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from grpo_launch.checks.memory import TIGHT_MEMORY
from grpo_launch.checks.rewards import NO_REWARD
from grpo_launch.config.dotted import leaves
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.facts import Facts
from grpo_launch.findings import Severity
from grpo_launch.planner.dimensions import checkpointing
from grpo_launch.planner.evaluation import Evaluation, Evaluator
from grpo_launch.planner.fixing import SHORTAGES, Fixer
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Plan
from grpo_launch.planner.planning import make_plan
from grpo_launch.planner.search import Search
from grpo_launch.planner.starting_points import StartingPoint, starting_points, states_dtype, with_defaults

_SHARDING_KEYS = frozenset({"launch.strategy", "launch.offload"})
_SETTLED_CODES = frozenset({NO_REWARD.code})  # no layout depends on it
_MOST_CHECKED = 8  # of the layouts that fit, in looking for one without a warning


def fastest_layout(written: Job, facts: Facts) -> Plan:
    """Refused, with what would work, if there is none."""
    fixed_keys = frozenset(key for key, _ in leaves(written.recipe))
    if written.launcher_config.sharding:
        fixed_keys |= _SHARDING_KEYS
    options = PlanOptions(locked_keys=fixed_keys, settled_codes=_SETTLED_CODES)
    tried: list[Evaluation] = []
    for lora, may_offload, vllm in _attempts(written, facts):
        fitted: list[Evaluation] = []
        for start in starting_points(written, facts, lora=lora, vllm=vllm):
            if start.is_fallback and any(_keeps_small_updates(each) and not _warnings(each) for each in fitted):
                continue
            fixer = Fixer(Evaluator(facts, frozenset(), _locked(fixed_keys, start, may_offload), _SETTLED_CODES))
            tried.append(first := fixer.with_direct_corrections(start.job))
            if not _obstacles(first) and (best := _fastest_from(fixer, first)):
                fitted += [best] if states_dtype(written) or _keeps_small_updates(best) else []
        if fitted:
            return make_plan(_with_share_written(min(fitted, key=_rank)), facts, options=options)
    return _refusal(min(reversed(tried), key=_obstacles), options)  # the last to be tried is the lightest


def _refusal(nearest: Evaluation, options: PlanOptions) -> Plan:
    """It speaks of memory only if nothing else is wrong, and then of the least that the trainer could take."""
    job, facts = nearest.job, nearest.context.facts
    if _obstacles(nearest):
        settled_codes = options.settled_codes | {rule.code for rule in (*SHORTAGES, TIGHT_MEMORY)}
        return make_plan(job, facts, fix="none", options=replace(options, settled_codes=settled_codes))
    fixer = Fixer(Evaluator(facts, locked_keys=options.locked_keys))
    savings = (each for each in checkpointing(job) + micro_batch_splits(job)[-1:] if fixer.evaluator.allows(each, job))
    return make_plan(fixer.with_direct_corrections(job.changed(*savings)).job, facts, fix="none", options=options)


def _attempts(written: Job, facts: Facts) -> Iterator[tuple[bool, bool, bool]]:
    """With LoRA, offload and vLLM or not, the most wanted first. Offload into RAM that is not known comes last."""
    loras = [False, True] if written.written("use_peft") is None else [written.settings.use_peft]
    vllms = [True, False] if written.written("use_vllm") is None else [written.settings.use_vllm]
    if written.launch.server is not None or any(key.startswith("vllm_") for key in written.recipe):
        vllms = vllms[:1]  # without vLLM, those keys would do nothing
    elif written.settings.use_cpu:
        vllms = vllms[-1:]
    methods = [(lora, may_offload) for lora in loras for may_offload in (False, True)]
    if facts.machine.host.memory_bytes is None:
        methods.sort(key=lambda method: method[1])
    return ((lora, may_offload, vllm) for lora, may_offload in methods for vllm in vllms)


def _locked(fixed_keys: frozenset[str], start: StartingPoint, may_offload: bool) -> frozenset[str]:
    if start.keeps_strategy:
        fixed_keys |= {"launch.strategy"}
    return fixed_keys if may_offload else fixed_keys | {"launch.offload"}


def _fastest_from(fixer: Fixer, first: Evaluation) -> Evaluation | None:
    if first.job.settings.use_cpu:  # there is no estimate of its time to search by
        return None if first.errors else first
    candidates = Search(fixer.evaluator, first.context, is_from_scratch=True).candidates()
    checked = (
        fixer.with_direct_corrections(first.job.changed(*changes)) for changes in islice(candidates, _MOST_CHECKED)
    )
    working = (each for each in checked if not each.errors)
    if (fastest := next(working, None)) is None:
        return None
    given = _warnings(first) - {each.code for each in first.findings if each.rule.estimated}
    return next((each for each in chain([fastest], working) if _warnings(each) <= given), fastest)


def _rank(evaluation: Evaluation) -> tuple[bool, int, float]:
    job = evaluation.job
    seconds = 0 if job.settings.use_cpu else evaluation.step_seconds
    return not _keeps_small_updates(evaluation), len(_warnings(evaluation)), seconds / job.batch.completions_per_step


def _keeps_small_updates(evaluation: Evaluation) -> bool:
    assert evaluation.context.budget is not None
    trainer = evaluation.context.budget.trainer
    return evaluation.job.settings.use_peft or trainer.has_master_weights or trainer.load_dtype == "float32"


def _obstacles(evaluation: Evaluation) -> int:
    """Errors that no layout would remove."""
    return sum(each.severity is Severity.ERROR and each.rule not in SHORTAGES for each in evaluation.findings)


def _warnings(evaluation: Evaluation) -> set[str]:
    return {finding.code for finding in evaluation.findings if finding.severity is Severity.WARNING}


def _with_share_written(evaluation: Evaluation) -> Job:
    job, budget = evaluation.job, evaluation.context.budget
    if job.engine and budget and budget.engine:
        return with_defaults(job, {job.engine.share_key: budget.engine.share})
    return job
