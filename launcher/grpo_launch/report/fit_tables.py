"""What `fit` found for each kind of GPU, as a title and the lines of a table."""

from dataclasses import replace

from grpo_launch.config.job import Job
from grpo_launch.estimate.time.run_time import RunTime
from grpo_launch.planner.fit import Fit
from grpo_launch.report.wording import strategy_name
from grpo_launch.units import duration, plural, rough

_STEPS_WHERE_UNKNOWN = 1000


def fewest_gpus_table(fit: Fit) -> tuple[str, list[str]]:
    rows = []
    for name, needed in fit.fewest_gpus.items():
        if needed is None:
            rows.append(f"  {name:<12}{'-':>4}  no number fits")
            continue
        strategy = strategy_name(needed.strategy) if needed.count > 1 else ""
        rows.append(f"  {name:<12}{needed.count:>4}  {strategy:<8}{needed.completions_per_step:>6,} completions a step")
    return "Fewest GPUs for this recipe, with safe corrections but no new offload:", rows


def comparison_table(fit: Fit) -> tuple[str, list[str]]:
    plan, price = fit.plan, fit.plan.job.launch.gpu_hour_price
    steps = plan.time.steps or _STEPS_WHERE_UNKNOWN
    title = f"Estimated for {plural(steps, 'step')} of {plan.job.batch.completions_per_step:,} completions"
    title += f", if every GPU cost {price:g} an hour:" if price else ":"
    rows = [_row("", "GPUs", "", "batch", "time", "GPU-hours", "cost" if price else "")]
    if not any(finding.blocks for finding in plan.findings):
        rows += _timed_row("as planned", plan.job, plan.time, steps)
    for name, alternative in fit.alternatives.items():
        rows += _timed_row(name, alternative.job, alternative.time, steps) if alternative else []
    return title, rows


def _timed_row(name: str, job: Job, time: RunTime, steps: int) -> list[str]:
    if time.seconds_per_step is None:
        return []
    seconds = time.seconds_per_step.expected * steps
    time = replace(time, steps=steps)
    strategy = strategy_name(job.sharding.strategy) if job.ranks > 1 else ""
    batch = f"{job.batch.micro_sequences} x {job.batch.accumulation_steps}"
    totals = (rough(total.expected) if total else "" for total in (time.gpu_hours, time.cost))
    return [_row(name, str(time.gpu_count), strategy, batch, duration(seconds), *totals)]


def _row(*cells: str) -> str:
    return "  {:<12}{:>4}  {:<8}{:>9}{:>11}{:>11}{:>10}".format(*cells).rstrip()
