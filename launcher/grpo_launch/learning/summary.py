"""A training in a few lines, each with its label."""

from collections.abc import Iterator, Mapping

from grpo_launch.learning.history import Training
from grpo_launch.units import duration, plural

_LEAST_SHARE = 0.005  # of the time, for a phase to be named
# The ranks' phases, where their own names would not do. `train` is what the loop spends outside the others.
_PHASE_NAMES = {"load": "start", "finish": "end", "train": "other", "backward": "forward and backward"}


def summary(training: Training, phase_seconds: Mapping[str, float], counted: str = "step") -> Iterator[tuple[str, str]]:
    steps = f"{training.step:,} of {training.max_steps:,}" if training.max_steps else plural(training.step, counted)
    if seconds := training.seconds_per_step:
        steps += f", {f'{seconds:.2g} s' if seconds < 10 else duration(seconds)} each"
    yield "steps", steps
    if training.first_reward is not None and training.last_reward is not None:
        yield "reward", f"from {training.first_reward:.4g} to {training.last_reward:.4g}"
    if training.scored_steps:
        yield "signal", f"in {training.signal_steps:,} of {plural(training.scored_steps, counted)} that generated"
    if training.cut_off_share is not None:
        yield "cut off", f"{percent(training.cut_off_share)} of completions"
    if shares := time_shares(phase_seconds):
        parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        yield "time", f"{duration(sum(phase_seconds.values()))}: {parts}"


def time_shares(phase_seconds: Mapping[str, float]) -> dict[str, float]:
    """The largest first."""
    total = sum(phase_seconds.values())
    named = [(seconds, phase) for phase, seconds in phase_seconds.items() if seconds > _LEAST_SHARE * total]
    return {
        _PHASE_NAMES.get(phase, phase.replace("_", " ")): seconds / total
        for seconds, phase in sorted(named, reverse=True)
    }


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
