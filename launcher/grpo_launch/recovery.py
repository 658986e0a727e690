"""What a new attempt takes over from a checkpoint, and from an attempt that ran out of memory."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path

from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.findings import Change
from grpo_launch.memory.phases import Phase
from grpo_launch.memory.placement import GpuRole
from grpo_launch.planner.circumstances import Circumstances, Footprint
from grpo_launch.planner.plan import Plan
from grpo_launch.probe.checkpoint_files import last_complete
from grpo_launch.probe.checkpoints import RESUME_KEY
from grpo_launch.recipe.job import Job
from grpo_launch.run.folders import log_path
from grpo_launch.run.record import Ending, Record


def checkpoint_since(output_dir: str | None, start: datetime) -> Checkpoint | None:
    """The last one of this launch. An older one in the same folder may be another experiment's."""
    return last_complete(Path(output_dir), saved_after=start.timestamp()) if output_dir else None


def resuming(job: Job, checkpoint: Checkpoint) -> Change:
    """Fills in what the user left open. The ranks resume even where the script has no key for it."""
    sets: dict[str, object] = {RESUME_KEY: str(checkpoint.path)} if RESUME_KEY in job.keys else {}
    if checkpoint.strategies and not (job.launch.strategy or job.inherited.sharding or job.inherited.launcher_is_fixed):
        sets["launch.strategy"] = checkpoint.strategies[0].value
    if checkpoint.ranks and job.stated_ranks is None and job.num_machines == 1:
        sets["launch.num_processes"] = checkpoint.ranks
    return Change("as the checkpoint was saved", sets)


def after_running_out(
    plan: Plan, footprint: Footprint, record: Record, folder: Path, before: Circumstances, checkpoint: Checkpoint | None
) -> Circumstances:
    """The next attempt starts from the job that failed, so that it keeps its corrections and its ranks."""
    sets = {correction.key: correction.after for correction in plan.corrections if correction.after is not None}
    removes = tuple(correction.key for correction in plan.corrections if correction.after is None)
    kept = Change("as in the attempt before", {**sets, "launch.num_processes": plan.job.ranks}, removes)
    locked = {"launch.num_processes"}
    if checkpoint or plan.facts.checkpoint:
        locked |= {"launch.strategy", "launch.offload"}  # offload brings another optimizer, with other saved state
    phase, needed_bytes = _what_ran_out(record, folder)
    return replace(
        before,
        changes=(*before.changes, kept, *([resuming(plan.job, checkpoint)] if checkpoint else [])),
        locked_keys=frozenset(locked),
        failed=footprint,
        failed_phase=phase,
        needed_bytes_at_least=needed_bytes,
    )


def _what_ran_out(record: Record, folder: Path) -> tuple[Phase | None, int]:
    """The phase, and the least that a training GPU needed. The error's own words come before our samples."""
    from grpo_launch.explain import gpu_overflow

    overflow = gpu_overflow(log_path(folder, "trainer")) if record.ending is Ending.FAILED else None
    reported = {rank.phase for rank in record.ranks}
    phase = next((phase for phase in Phase if reported == {phase.value}), None)
    sampled = [gpu.measured_peak_bytes or 0 for gpu in record.gpus if gpu.role != GpuRole.ENGINE]
    if overflow is None:
        return phase, max(sampled, default=0)
    return overflow.phase or phase, max([overflow.needed_bytes or 0, *sampled])


def differs(plan: Plan, failed: Plan) -> bool:
    def recipe(plan: Plan) -> dict[str, object]:
        return {key: value for key, value in plan.job.recipe.items() if key != RESUME_KEY}

    return recipe(plan) != recipe(failed)
