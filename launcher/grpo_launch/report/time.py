"""A run's time and cost, in words."""

from grpo_launch.estimate.time.run_time import Range, RunTime
from grpo_launch.units import duration, plural, rough

_SMALLEST_NAMED_FRACTION = 0.03  # of a step


def time_rows(time: RunTime) -> list[tuple[str, str]]:
    """As labelled lines."""
    seconds = time.seconds_per_step
    if seconds is None:
        steps = "" if time.steps is None else f"{plural(time.steps, 'step')}; "
        return [("time", f"{steps}not estimated, as {time.unknown_because}")]
    phases = (
        f"{name.replace('_', ' ')} {each / seconds.expected:.0%}"
        for name, each in sorted(time.phases.items(), key=lambda phase: -phase[1])
        if each > _SMALLEST_NAMED_FRACTION * seconds.expected
    )
    step = ", ".join([_with_bounds(seconds), *phases])
    return [("step", f"{step}; {_conditions(time)}"), ("run", _whole_run(time))]


def _conditions(time: RunTime) -> str:
    conditions = ["measured"] * time.is_measured
    if time.mean_completion_tokens is not None:
        assumed = " (assumed)" * time.completion_is_assumed
        conditions.append(f"mean completion {time.mean_completion_tokens:,} tokens{assumed}")
    return ", ".join(conditions + ["rewards not counted"] * (not time.counts_rewards))


def _whole_run(time: RunTime) -> str:
    if time.steps is None or time.seconds_per_step is None:
        return "its steps are not known without the data or max_steps"
    parts = [f"{plural(time.steps, 'step')} in {_with_bounds(time.seconds_per_step.times(time.steps))}"]
    if time.gpu_hours:
        parts.append(f"{rough(time.gpu_hours.expected)} GPU-hours")
    if time.cost:
        parts.append(f"cost {rough(time.cost.expected)}")
    return ", ".join(parts)


def _with_bounds(seconds: Range) -> str:
    low, high = duration(seconds.low), duration(seconds.high)
    return duration(seconds.expected) + f" ({low} to {high})" * (low != high)
