"""The geometry of a run's curves, in percent of each chart's width and height."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpo_launch.learning.history import REWARD_PREFIX, Training

_TITLES = {
    "alike_share": "Groups scored alike",
    "completion_tokens": "Tokens in a completion",
    "cut_off_share": "Completions cut off",
    "grad_norm": "Gradient norm",
    "entropy": "Entropy",
    "kl": "KL from the reference model",
}
_COLOURS = ("#3b82c4", "#e08a00", "#1a9e77", "#cc79a7", "#8c6bd1", "#d55e00")
_MOST_INTERVALS = 6  # between the ticks of an axis

Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Tick:
    label: str
    percent: float  # from the left, or from the bottom


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: str  # of an SVG polyline, from the top left
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    steps: list[Tick]
    levels: list[Tick]
    is_wide: bool


def charts(training: Training) -> list[Chart]:
    curves = {name: points for name, points in training.curves.items() if points}
    if not curves:
        return []
    first = min(points[0][0] for points in curves.values()) - 1
    steps = (first, max(training.step, first + 1))
    functions = {name.removeprefix(REWARD_PREFIX): curves[name] for name in curves if name.startswith(REWARD_PREFIX)}
    drawn = [_chart("Reward", {"": curves["reward"]}, steps, is_wide=True)] if "reward" in curves else []
    if len(functions) > 1:
        drawn.append(_chart("By reward function", functions, steps, is_wide=True))
    return drawn + [
        _chart(title, {"": curves[name]}, steps, is_share=name.endswith("_share"))
        for name, title in _TITLES.items()
        if name in curves
    ]


def _chart(
    title: str, curves: Mapping[str, Points], steps: tuple[int, int], *, is_wide: bool = False, is_share: bool = False
) -> Chart:
    values = [value for points in curves.values() for _, value in points]
    low, high = min(0, *values), max(0, *values)
    bounds = (0, 1) if is_share or low == high else (low, high)
    levels = [0, 0.5, 1] if is_share else _round_numbers(*bounds)

    def label(value: float) -> str:
        return f"{value:.0%}" if is_share else f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"

    lines = []
    for index, (name, points) in enumerate(curves.items()):
        # A lone point is drawn as a line of no length, which has round ends.
        corners = [f"{_percent(step, steps)},{100 - _percent(value, bounds):g}" for step, value in (points[0], *points)]
        lines.append(Line(name, _COLOURS[index % len(_COLOURS)], " ".join(corners), label(points[-1][1])))
    whole_steps = [step for step in _round_numbers(*steps) if step % 1 == 0]
    return Chart(
        title,
        lines,
        [Tick(f"{step:,.0f}", _percent(step, steps)) for step in whole_steps],
        [Tick(label(level), _percent(level, bounds)) for level in levels],
        is_wide,
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """Evenly spaced, between `low` and `high`."""
    least = (high - low) / _MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _percent(value: float, bounds: tuple[float, float]) -> float:
    return round(100 * (value - bounds[0]) / (bounds[1] - bounds[0]), 2)
