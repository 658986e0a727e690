"""The trainer's memory with a rehearsal's count in place of the formulas.

The count is of one job. For another, such as a smaller micro-batch, the formulas say only how it changes.
"""

from dataclasses import replace

from grpo_launch.estimate.memory.phases import Phase, Usage
from grpo_launch.estimate.memory.trainer import TrainerMemory
from grpo_launch.facts.rehearsal import Counted, CountedMemory

_BEFORE_THE_FIRST_STEP = (Phase.LOAD, Phase.ENGINE_START)


def resting_usage(trainer: TrainerMemory) -> Usage:
    """What is alive between two steps."""
    return {name: size for name, size in trainer.phases[Phase.SAVE].items() if name != "gathered_weights"}


def with_count(trainer: TrainerMemory, count: CountedMemory) -> TrainerMemory:
    resting = resting_usage(trainer)

    def counted(phase: Phase, usage: Usage) -> Usage:
        if phase in _BEFORE_THE_FIRST_STEP:
            return usage
        states = {"counted_states": _carried_over(count.resting, sum(resting.values()))}
        above = {name: size - resting.get(name, 0) for name, size in usage.items() if size > resting.get(name, 0)}
        if not (peak := count.peaks.get(phase.value)):
            return {**states, **above}
        transients = Counted(
            max(0, peak.counted_bytes - count.resting.counted_bytes), peak.formula_bytes - count.resting.formula_bytes
        )
        return {**states, "counted_transients": _carried_over(transients, sum(above.values()))}

    return replace(trainer, phases={phase: counted(phase, usage) for phase, usage in trainer.phases.items()})


def _carried_over(rehearsed: Counted, formula_bytes: int) -> int:
    """An excess scales with the formulas. A saving does not: the change may save the very same bytes again."""
    if rehearsed.counted_bytes <= rehearsed.formula_bytes:
        return min(formula_bytes, rehearsed.counted_bytes + max(0, formula_bytes - rehearsed.formula_bytes))
    if rehearsed.formula_bytes <= 0:
        return rehearsed.counted_bytes + formula_bytes
    return rehearsed.counted_bytes * formula_bytes // rehearsed.formula_bytes
