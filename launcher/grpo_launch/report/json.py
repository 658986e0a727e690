"""The JSON of the contract. Fields may be added; none is removed or changes its meaning within a format version."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.time.run_time import Range, RunTime
from grpo_launch.findings import Finding
from grpo_launch.planner.comparison import Alternative
from grpo_launch.planner.fit import Fit
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.report.rehearsal import rehearsal_json
from grpo_launch.report.trial import trial_json
from grpo_launch.report.wording import help_of
from grpo_launch.run.commands.command import Invocation
from grpo_launch.secrets import redact, without_secrets

FORMAT_VERSION = 1

Json = dict[str, Any]


def plan_json(plan: Plan, invocation: Invocation | None = None) -> Json:
    commands = invocation.commands if invocation else ()
    return {
        **_frame(plan.verdict, plan.findings),
        **_basis(plan),
        "corrections": [
            {
                "key": each.key,
                "from": without_secrets(each.before, each.key),
                "to": without_secrets(each.after, each.key),
                "reason": each.reason,
            }
            for each in plan.corrections
        ],
        "skipped": [{"check": each.check, "reason": redact(each.reason)} for each in plan.skipped],
        "recipe": without_secrets(plan.job.recipe),
        "gpus": _gpus(plan.budget) if plan.budget else [],
        "engine": _engine(plan.budget) if plan.budget else None,
        "time": _time(plan.time),
        "commands": [
            {"role": each.role, "argv": [redact(argument) for argument in each.argv], "env": dict(each.env)}
            for each in commands
        ],
        "rehearsal": plan.facts.rehearsal and rehearsal_json(plan.facts.rehearsal),
        "trial": plan.trial and trial_json(plan.trial),
        "host": dict(plan.budget.host) if plan.budget else {},
        "stack": {name: str(version) for name, version in plan.job.stack.versions.items()},
    }


def failure_json(verdict: Verdict, finding: Finding) -> Json:
    """A plan's shape, for input that could not be planned at all."""
    return _frame(verdict, [finding])


def findings_json(findings: Iterable[Finding]) -> Json:
    return {"format_version": FORMAT_VERSION, "findings": [_finding(finding) for finding in findings]}


def fit_json(fit: Fit) -> Json:
    fewest = fit.fewest_gpus.items()
    return {
        **findings_json(fit.plan.findings),
        "verdict": fit.plan.verdict.value,
        **_basis(fit.plan),
        "max_completion_length": fit.longest_completion_tokens,
        "per_device_train_batch_size": fit.largest_micro_batch,
        "fewest_gpus": {name: each and {"count": each.count, "strategy": each.strategy.value} for name, each in fewest},
        "fewest_gpus_completions_per_step": {name: each and each.completions_per_step for name, each in fewest},
        "time": _time(fit.plan.time),
        "same_batch": {name: each and _alternative(each) for name, each in fit.alternatives.items()},
    }


def dumps(document: Json) -> str:
    return json.dumps(document, indent=2, default=str)


def _frame(verdict: Verdict, findings: Iterable[Finding]) -> Json:
    return {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.value,
        "basis": None,
        "assumptions": [],
        "findings": [_finding(finding) for finding in findings],
        "corrections": [],
        "skipped": [],
        "recipe": {},
        "gpus": [],
        "engine": None,
        "time": None,
        "commands": [],
    }


def _basis(plan: Plan) -> Json:
    assumptions = [{"message": redact(each.message), "help": each.help} for each in plan.assumptions]
    return {"basis": plan.basis.value, "assumptions": assumptions}


def _finding(finding: Finding) -> Json:
    place = finding.place
    return {
        "code": finding.code,
        "severity": finding.severity.value,
        "message": redact(finding.message),
        "help": redact(help_of(finding)),
        "keys": list(finding.keys),
        "notes": [redact(note) for note in finding.notes],
        "place": place and {"source": place.source, "line": place.line},
        "corrected": bool(finding.fixed_by),
    }


def _time(time: RunTime) -> Json:
    return {
        "steps": time.steps,
        "seconds_per_step": _range(time.seconds_per_step),
        "phases": dict(time.phases),
        "hours": _range(time.hours),
        "gpu_hours": _range(time.gpu_hours),
        "cost": _range(time.cost),
        "mean_completion_tokens": time.mean_completion_tokens,
        "completion_is_assumed": time.completion_is_assumed,
        "counts_rewards": time.counts_rewards,
        "is_measured": time.is_measured,
        "unknown_because": time.unknown_because,
    }


def _alternative(alternative: Alternative) -> Json:
    job = alternative.job
    return {
        "count": alternative.time.gpu_count,
        "strategy": job.sharding.strategy.value,
        "completions_per_step": job.batch.completions_per_step,
        "time": _time(alternative.time),
        "recipe": without_secrets(job.recipe),
    }


def _range(figures: Range | None) -> Json | None:
    return asdict(figures) if figures else None


def _gpus(budget: Budget) -> list[Json]:
    entries = []
    for alike in budget.gpus:
        shared = {
            "name": alike.gpu.name,
            "role": alike.role.value,
            "total_bytes": alike.gpu.total_bytes,
            "free_bytes": alike.gpu.free_bytes,
            "peak_bytes": alike.peak_bytes,
            "peak_phase": alike.peak_phase.value,
            "margin_bytes": alike.margin_bytes,
            "phases": {phase.value: dict(usage) for phase, usage in alike.phases.items()},
        }
        entries += [{"index": gpu.index, **shared} for gpu in alike.gpus]
    return sorted(entries, key=lambda entry: entry["index"])


def _engine(budget: Budget) -> Json | None:
    engine = budget.engine
    if engine is None:
        return None
    return {
        "weights_bytes": engine.weights_bytes,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
        "kv_cache_bytes": engine.kv_cache_bytes,
        "kv_tokens": engine.kv_tokens,
        "gpu_memory_utilization": engine.share,
        "max_model_len": engine.max_model_len,
        "sequences": budget.engine_sequences,
        "concurrent_sequences": budget.concurrent_sequences,
    }
