"""What a trial measured, beside what the formulas gave."""

from typing import Any

from grpo_launch.facts.trial import Trial
from grpo_launch.units import gib


def trial_json(trial: Trial) -> dict[str, Any]:
    return {
        "ran_out_of_memory": trial.ran_out,
        "prompt_tokens": trial.prompt_tokens,
        "completion_tokens": trial.steps and trial.steps.mean_completion_tokens,
        "peak_bytes": {role: _pair(gpu.planned_bytes, gpu.measured_bytes) for role, gpu in trial.gpus.items()},
        "phase_seconds": {name: _pair(*seconds) for name, seconds in _phase_seconds(trial).items()},
    }


def trial_table(trial: Trial) -> list[str]:
    rows = [("trial", "planned", "measured")]
    for role, gpu in trial.gpus.items():
        measured = "ran out" if gpu.ran_out else gib(gpu.measured_bytes) if gpu.measured_bytes else "-"
        rows.append((f"  peak, {role} GPU", gib(gpu.planned_bytes), measured))
    for name, (planned, took) in _phase_seconds(trial).items():
        rows.append((f"  {name.replace('_', ' ')}", _seconds(planned), _seconds(took)))
    if trial.steps:
        whole = _seconds(sum(trial.planned_phase_seconds.values()) or None), _seconds(max(trial.steps.seconds))
        rows.append(("  step at full length", *whole))
    return [f"{name:<24}{planned:>12}{measured:>12}" for name, planned, measured in rows]


def _phase_seconds(trial: Trial) -> dict[str, tuple[float | None, float | None]]:
    planned, measured = trial.planned_phase_seconds, trial.steps.phases if trial.steps else {}
    return {name: (planned.get(name), measured.get(name)) for name in {**planned, **measured} if measured}


def _pair(planned: float | None, measured: float | None) -> dict[str, float | None]:
    return {"planned": planned, "measured": measured}


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.2f} s"
