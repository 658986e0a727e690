"""Sentences that the terminal, the page and the JSON share."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.budget import Budget, GpuBudget
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.estimate.memory.training.loading import DTYPE_BYTES, loading_of
from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.model import Model
from grpo_launch.findings import COMMAND_MARK, WAITS_FOR_THE_TRAINER, Change, Dependency, Finding
from grpo_launch.planner.basis import Basis
from grpo_launch.planner.plan import Correction, Plan, Verdict
from grpo_launch.report.conversations import conversation_rows
from grpo_launch.report.time import time_rows
from grpo_launch.units import gib, index_ranges, plural

TRUST = "Memory is worked out from upstream's source. No plan has been checked on a GPU."

_ROLES = {GpuRole.COLOCATED: "trainer and vLLM", GpuRole.TRAINER: "trainer", GpuRole.ENGINE: "vLLM"}
_STRATEGIES = {
    Strategy.DDP: "DDP",
    Strategy.ZERO1: "ZeRO-1",
    Strategy.ZERO2: "ZeRO-2",
    Strategy.ZERO3: "ZeRO-3",
    Strategy.FSDP1: "FSDP",
    Strategy.FSDP2: "FSDP2",
}
_OFFLOADS = {"none": "", "optimizer": ", optimizer offloaded", "all": ", optimizer and weights offloaded"}
_MOST_CHARTS = 4  # GPUs that differ only in what is free would otherwise fill the screen
# What `--gpus` never states and a machine file need not. Each is skipped for that one reason.
_CHECKS_OF_THE_MACHINE = frozenset(
    {
        "/dev/shm",
        "GPU generation",
        "compiler for offload",
        "disk space",
        "driver and CUDA build",
        "host memory",
        "installed packages",
        "port-in-use",
    }
)
# Likewise, what is skipped while the script may override what it depends on.
_CHECKS_THAT_WAIT = {
    Dependency.SETTINGS: ("GPUs",),
    Dependency.MODEL: ("memory",),
    Dependency.TOKENIZER: ("tokenizer",),
    Dependency.DATA: ("dataset", "prompt lengths", "rewards"),
}


def help_of(finding: Finding) -> str:
    if finding.blocks and finding.rule.estimated and not finding.is_measured:
        prose, mark, command = finding.help.partition(COMMAND_MARK)
        return f"{prose} This rests on an estimate: `--ignore {finding.code}` overrules it.{mark}{command}"
    return finding.help


def with_remarks(findings: Iterable[Finding]) -> Iterator[tuple[Finding, list[tuple[str, str]]]]:
    """Each finding with its labelled lines: its notes, then what was done or what to do."""
    shown: list[Change] = []  # one change often fixes several findings
    for finding in findings:
        remarks = [("note", note) for note in finding.notes]
        if finding.fixed_by:
            changes = [describe_change(change) for change in finding.fixed_by if change not in shown]
            remarks += [("fixed", change) for change in changes or ["by the change above"]]
        elif finding.workaround:
            remarks.append(("workaround", finding.workaround.description))
        else:
            remarks.append(("help", help_of(finding)))
        shown += finding.fixed_by
        yield finding, remarks


def skipped_briefly(plan: Plan) -> list[str]:
    """One entry for each reason."""
    checks_by_reason: dict[str, list[str]] = {}
    assumptions = {f"the script's {dependency.value}" for dependency in plan.job.script.overrides}
    for each in (each for each in plan.skipped if each.check not in assumptions):  # `summary` has those
        checks_by_reason.setdefault(_common_reason(plan, each.check) or each.reason, []).append(each.check)
    return [f"{', '.join(dict.fromkeys(checks))} ({reason})" for reason, checks in checks_by_reason.items()]


def before_and_after(correction: Correction) -> tuple[str, str]:
    before, after = correction.before, correction.after
    return "unset" if before is None else as_written(before), "dropped" if after is None else as_written(after)


def as_written(value: Any) -> str:
    """As it would stand in a recipe."""
    is_plain_word = isinstance(value, str) and value.isidentifier() and value.lower() not in ("no", "yes", "on", "off")
    return value if is_plain_word else json.dumps(value, default=str, ensure_ascii=False)


def describe_change(change: Change) -> str:
    edits = [f"{key}: {as_written(value)}" for key, value in change.sets.items()]
    dropped = [] if edits and len(change.removes) == 1 else [f"{key} dropped" for key in change.removes]
    return f"{', '.join(edits + dropped)} ({change.reason})"


def describe_gpus(budget: GpuBudget) -> str:
    return f"GPU {index_ranges(gpu.index for gpu in budget.gpus)}: {budget.gpu.name}, {_ROLES[budget.role]}"


def describe_free(gpu: Gpu) -> str:
    return f"{gib(gpu.free_bytes)} free" + f" of {gib(gpu.total_bytes)}" * (gpu.free_bytes != gpu.total_bytes)


def fullest_gpus(plan: Plan) -> list[GpuBudget]:
    """Those that get a chart."""
    fullest = sorted(plan.budget.gpus if plan.budget else (), key=lambda budget: budget.spare_bytes)[:_MOST_CHARTS]
    return sorted(fullest, key=lambda budget: budget.gpu.index)


def strategy_name(strategy: Strategy) -> str:
    return _STRATEGIES[strategy]


def summary(plan: Plan) -> list[tuple[str, str]]:
    """What will run, as labelled lines."""
    job, model, budget = plan.job, plan.facts.model, plan.budget
    rows = [("trainer", _trainer(job))]
    if model and budget:
        rows.insert(0, ("model", _model(job, model, budget)))
        rows += [
            ("batch", _batch(job, budget)),
            *conversation_rows(job, plan.facts.text, budget.lengths),
            *_engine(job, budget),
        ]
        rows.append(("host", f"{gib(sum(budget.host.values()))} of RAM"))
        rows += time_rows(plan.time) if plan.verdict is not Verdict.REFUSED else []
    if overrides := job.script.overrides:
        signs = dict.fromkeys(sign for dependency, sign in overrides.items() if dependency is not Dependency.DATA)
        *others, last = (dependency.value for dependency in overrides)
        open_points = f"{', '.join(others)} and {last}" if others else last
        fixed = (f"it sets {key} to {as_written(value)}" for key, value in job.script.fixed_values.items())
        rows.append(("script", "; ".join([f"may choose its own {open_points}", *signs, *fixed])))
    packages = ["trl", *(["vllm"] if job.engine else []), "transformers"]
    return [*rows, ("stack", ", ".join(map(job.stack.label, packages)))]


def verdict_sentence(plan: Plan) -> str:
    if plan.verdict is Verdict.REFUSED:
        return f"{plural(sum(finding.blocks for finding in plan.findings), 'error')} would spoil the run."
    how = f"with {plural(len(plan.corrections), 'key')} changed" if plan.corrections else "as written"
    if plan.basis is Basis.ASSUMED:
        return f"it may run {how}, if what is assumed holds."
    return f"it runs {how}."


def trust_sentence(plan: Plan) -> str:
    return "This rests on a trial of the job on this hardware." if plan.basis is Basis.MEASURED else TRUST


def assumption_sentences(plan: Plan) -> list[str]:
    """None for a refusal, which never rests on a guess."""
    return [] if plan.verdict is Verdict.REFUSED else [f"{each.message}. {each.help}" for each in plan.assumptions]


def _common_reason(plan: Plan, check: str) -> str | None:
    if check in _CHECKS_OF_THE_MACHINE and not plan.facts.machine.is_here:
        return "not stated for that machine"
    script = plan.job.script
    if not script.has_built_its_trainer and any(
        check in _CHECKS_THAT_WAIT.get(dependency, ()) for dependency in script.overrides
    ):
        return WAITS_FOR_THE_TRAINER
    return None


def _model(job: Job, model: Model, budget: Budget) -> str:
    loading = loading_of(job, model)
    bits, dtype = loading.bnb_bits, budget.trainer.load_dtype
    if job.sharding.deepspeed and loading.stored_bytes < DTYPE_BYTES[dtype]:
        dtype += " (DeepSpeed runs them in 16 bits)"
    precision = f"{bits}-bit" if bits else dtype + f" from a {model.quantization} checkpoint" * bool(model.quantization)
    method = "full fine-tuning" if not job.settings.use_peft else "QLoRA" if bits == 4 else "LoRA"
    return f"{model.name}, {_count(model.parameters)} parameters in {precision}, {method}"


def _trainer(job: Job) -> str:
    where = (
        " on the CPU" if job.settings.use_cpu else f" on {job.num_machines} machines" if job.num_machines > 1 else ""
    )
    if job.ranks == 1 and job.sharding.strategy is Strategy.DDP:
        return f"1 rank{where}"
    return (
        f"{plural(job.ranks, 'rank')}{where}, {strategy_name(job.sharding.strategy)}{_OFFLOADS[job.sharding.offload]}"
    )


def _batch(job: Job, budget: Budget) -> str:
    batch, lengths = job.batch, budget.lengths
    assumed = " (assumed)" if lengths.prompt_is_assumed else ""
    return (
        f"{batch.completions_per_step:,} completions a step, {batch.micro_sequences} a pass; "
        f"up to {lengths.prompt_tokens:,}{assumed} + {lengths.completion_tokens:,} tokens"
    )


def _engine(job: Job, budget: Budget) -> list[tuple[str, str]]:
    if not (job.engine and budget.engine):
        return []
    arguments = job.engine.arguments
    traits = [job.engine.mode.value, f"share {budget.engine.share:g}"]
    traits += [f"tensor parallel {arguments.tensor_parallel_size}"] * (arguments.tensor_parallel_size > 1)
    traits += ["sleeps"] * arguments.enable_sleep_mode
    held = f"{budget.concurrent_sequences:,} of {plural(budget.engine_sequences, 'sequence')}"
    return [("vLLM", f"{', '.join(traits)}; caches {budget.engine.kv_tokens:,} tokens, {held}")]


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
