"""The trainer's memory with a rehearsal's count in place of the formulas.

The count is of one job. For another, such as a smaller micro-batch, it is carried over on the side of too much.
"""

from dataclasses import replace

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.phases import Phase, Usage
from grpo_launch.estimate.memory.trainer import TrainerMemory
from grpo_launch.facts.rehearsal import CountedMemory

_BEFORE_THE_FIRST_STEP = (Phase.LOAD, Phase.ENGINE_START)


def resting_usage(trainer: TrainerMemory) -> Usage:
    """What is alive between two steps."""
    return {name: size for name, size in trainer.phases[Phase.SAVE].items() if name != "gathered_weights"}


def sequences_at_once(job: Job, phase: Phase) -> int:
    evaluated = job.batch.eval_sequences if job.settings.evaluates else 0
    return {Phase.SCORE: max(job.batch.micro_sequences, evaluated), Phase.BACKWARD: job.batch.micro_sequences}.get(
        phase, 1
    )


def with_count(trainer: TrainerMemory, job: Job, count: CountedMemory) -> TrainerMemory:
    resting, rehearsed = resting_usage(trainer), count.resting
    resting_bytes = sum(resting.values())
    if rehearsed.excess_bytes > 0:  # more parameters, which are sharded like the others
        states_bytes = resting_bytes * rehearsed.counted_bytes // rehearsed.formula_bytes
    else:
        states_bytes = _with_saving(resting_bytes, rehearsed.counted_bytes, rehearsed.formula_bytes)

    def transients(phase: Phase, usage: Usage) -> Usage:
        above = {name: size - resting.get(name, 0) for name, size in usage.items() if size > resting.get(name, 0)}
        if not (peak := count.peaks.get(phase.value)):
            return above
        formula_bytes, excess_bytes = sum(above.values()), peak.excess_bytes - rehearsed.excess_bytes
        if excess_bytes <= 0:
            counted_bytes = max(0, peak.counted_bytes - rehearsed.counted_bytes)
            return {"counted_transients": _with_saving(formula_bytes, counted_bytes, counted_bytes - excess_bytes)}
        gradient_bytes = min(excess_bytes, max(0, rehearsed.excess_bytes))  # at most; no smaller batch saves those
        batch_bytes = (excess_bytes - gradient_bytes) * sequences_at_once(job, phase) // peak.sequences
        return {"counted_transients": formula_bytes + gradient_bytes + batch_bytes}

    phases = {
        phase: usage
        if phase in _BEFORE_THE_FIRST_STEP
        else {"counted_states": states_bytes, **transients(phase, usage)}
        for phase, usage in trainer.phases.items()
    }
    return replace(trainer, phases=phases)


def _with_saving(formula_bytes: int, counted_bytes: int, rehearsed_formula_bytes: int) -> int:
    """What the count saves is not added to what a change saves, since they may be the same bytes."""
    return min(formula_bytes, counted_bytes + max(0, formula_bytes - rehearsed_formula_bytes))
