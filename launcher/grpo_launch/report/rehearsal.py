"""A rehearsal's table of rewards and its limits, for the terminal, the page and the JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rich.text import Text

from grpo_launch.facts.rehearsal import Rehearsal
from grpo_launch.protocol.rehearsal import Score
from grpo_launch.report.screen import Screen
from grpo_launch.secrets import redact
from grpo_launch.units import plural

_GAP = 2


def what_was_rehearsed(rehearsal: Rehearsal) -> str:
    done = plural(rehearsal.steps, "step") + " and an evaluation" * rehearsal.has_evaluated
    if rehearsal.is_complete:
        return f"{done} at full size, without weights"
    return f"{done}, and then it ended early" if rehearsal.steps else "it ended before the end of its first step"


def reward_table(rehearsal: Rehearsal) -> list[list[str]]:
    """A heading, a line for each kind of completion, and one for the time. Empty if no reward was called."""
    cells = {(score.completion_kind, score.reward): score for score in rehearsal.scores}
    rewards = list(dict.fromkeys(reward for _, reward in cells))
    kinds = dict.fromkeys(kind for kind, _ in cells)
    lines = [[kind, *(_cell(cells.get((kind, reward))) for reward in rewards)] for kind in kinds]
    seconds = [
        fmean(each.seconds_per_completion for each in rehearsal.scores if each.reward == name) for name in rewards
    ]
    return (
        [["completion", *rewards], *lines, ["ms each", *(f"{each * 1000:,.2f}" for each in seconds)]] if cells else []
    )


def table_lines(screen: Screen, rehearsal: Rehearsal) -> list[Text]:
    """Rewards that do not fit the width go into a further table."""
    if not (table := reward_table(rehearsal)):
        return []
    labels, *columns = ([screen.clean(cell) for cell in column] for column in zip(*table, strict=True))
    groups: list[list[list[str]]] = [[]]
    for column in columns:
        if groups[-1] and sum(map(_width, (labels, *groups[-1], column))) > screen.width:
            groups.append([])
        groups[-1].append(column)
    lines = []
    for group in groups:
        for index, label in enumerate(labels):
            cells = ((each[index].rjust(_width(each)), "red" if "fails" in each[index] else "") for each in group)
            lines.append(Text.assemble((label.ljust(_width(labels)), "dim"), *cells))
        lines.append(Text())
    return lines


def limits_briefly(rehearsal: Rehearsal) -> list[str]:
    """One entry for each reason."""
    by_reason: dict[str, list[str]] = {}
    for each in rehearsal.not_rehearsed:
        by_reason.setdefault(each.reason, []).append(each.check)
    return [f"{', '.join(parts)} ({reason})" for reason, parts in by_reason.items()]


def rehearsal_json(rehearsal: Rehearsal) -> dict[str, Any]:
    count = rehearsal.memory
    return {
        "complete": rehearsal.is_complete,
        "steps": rehearsal.steps,
        "evaluated": rehearsal.has_evaluated,
        "rewards": [asdict(score) | {"values": list(score.values)} for score in rehearsal.scores],
        "not_rehearsed": [{"what": each.check, "reason": redact(each.reason)} for each in rehearsal.not_rehearsed],
        "memory": count
        and {
            "replaces_formulas": count.replaces_formulas_for is not None,
            "phases": {phase: asdict(peak) for phase, peak in count.peaks.items()},
        },
        "cpu_seconds": round(rehearsal.cpu_seconds, 1),
        "peak_resident_bytes": rehearsal.peak_resident_bytes,
    }


def _width(column: Sequence[str]) -> int:
    return max(map(len, column)) + _GAP


def _cell(score: Score | None) -> str:
    """The lowest and the highest value over the rows."""
    if score is None:
        return "-"
    numbers = [value for value in score.values if value is not None]
    parts = ["..".join(dict.fromkeys(f"{each:.4g}" for each in (min(numbers), max(numbers))))] if numbers else []
    parts += ["None"] * (None in score.values) + ["fails"] * bool(score.failures)
    return ", ".join(parts) or "-"
