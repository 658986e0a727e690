"""What a new attempt takes over from a checkpoint, and from an attempt that ran out of memory."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from grpo_launch.checks.output_folder import OUTPUT_DIR_USED
from grpo_launch.config.dotted import leaves
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.facts import Facts
from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint
from grpo_launch.findings import Change
from grpo_launch.planner.options import PlanOptions, footprint_of
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.protocol.environment import LAST
from grpo_launch.run.folders import log_path
from grpo_launch.run.outcome import Report
from grpo_launch.run.record import Ending
from grpo_launch.system.checkpoint_files import last_complete
from grpo_launch.system.output_folder import is_of_this_requeued_job, known_output_dir, requeued_job
from grpo_launch.upstream.trl import SERVER_DEFAULT_SHARE

_SHARE_KEPT = 0.9  # by a server that ran out of memory. Its error tells only of one allocation, so this is a step


def checkpoint_to_start_from(job: Job, *, resume: bool) -> Checkpoint | Literal["last"] | None:
    """Under --resume, or in a job that Slurm has requeued. LAST where only the script knows its output folder."""
    if (output_dir := known_output_dir(job)) is None:
        return LAST if resume else None
    if not (resume or requeued_job()):
        return None
    checkpoint = last_complete(output_dir, several_machines=job.num_machines > 1)
    return checkpoint if checkpoint and (resume or is_of_this_requeued_job(checkpoint)) else None


def checkpoint_since(output_dir: str | None, start: datetime) -> Checkpoint | None:
    """The last one of this launch. An older one in the same folder may be another experiment's."""
    return last_complete(Path(output_dir), saved_after=start.timestamp()) if output_dir else None


def resuming(job: Job, checkpoint: Checkpoint) -> Change:
    """Fills in what the user left open. The ranks resume even where the script has no key for it."""
    sets: dict[str, object] = {RESUME_KEY: str(checkpoint.path)} if RESUME_KEY in job.keys else {}
    if checkpoint.strategies and not (
        job.launch.strategy or job.launcher_config.sharding or job.launcher_config.launcher_is_fixed
    ):
        sets["launch.strategy"] = checkpoint.strategies[0].value
    if checkpoint.ranks and job.stated_ranks is None and job.num_machines == 1:
        sets["launch.num_processes"] = checkpoint.ranks
    return Change("as the checkpoint was saved", sets)


def plan_again(plan: Plan, facts: Facts) -> Plan:
    """From the job as it was written, just as any later plan will be made."""
    options = PlanOptions(changes=(resuming(plan.written, facts.checkpoint),) if facts.checkpoint else ())
    return make_plan(plan.written, facts, fix=plan.fix, ignore=plan.ignored_codes, options=options)


def after_running_out(plan: Plan, report: Report, before: PlanOptions, checkpoint: Checkpoint | None) -> PlanOptions:
    """The next attempt starts from the job that failed, so that it keeps its corrections and its ranks."""
    values = {correction.key: correction.after for correction in plan.corrections}
    kept = Change.to({**values, "launch.num_processes": plan.job.ranks}, "as in the attempt before")
    locked = {"launch.num_processes"}
    if checkpoint or plan.facts.checkpoint:
        locked |= {"launch.strategy", "launch.offload"}  # offload brings another optimizer, with other saved state
    changes = (*before.changes, kept, *([resuming(plan.job, checkpoint)] if checkpoint else []))
    after = replace(
        before,
        changes=changes,
        locked_keys=frozenset(locked),
        settled_codes=frozenset({OUTPUT_DIR_USED.code}),  # what the folder has gained is this launch's own
        checkpoint=checkpoint or before.checkpoint,
        is_retry=True,
    )
    if report.record.ending is Ending.SERVER_DIED:
        return replace(after, changes=(*changes, *_smaller_server(plan)))
    footprint = (report.check and report.check.footprint) or footprint_of(plan)
    phase, needed_bytes = _what_ran_out(report)
    return replace(after, failed=footprint, failed_phase=phase, needed_bytes_at_least=needed_bytes)


def _smaller_server(plan: Plan) -> Iterator[Change]:
    """A server has its GPUs to itself, so what overflowed lies outside its share, and the trainer is not to blame."""
    if plan.job.engine and plan.fix != "none":
        share = plan.job.engine.arguments.gpu_memory_utilization or SERVER_DEFAULT_SHARE
        yield Change("the server ran out of memory", {plan.job.engine.share_key: round(share * _SHARE_KEPT, 2)})


def _what_ran_out(report: Report) -> tuple[Phase | None, int]:
    """The phase, and the least that a training GPU needed. The error's own figures come before our samples."""
    from grpo_launch.explain import gpu_overflow  # slow to import, and only a failed run needs it

    record, overflow = report.record, gpu_overflow(log_path(report.folder, "trainer"))
    reported = {rank.phase for rank in record.ranks}
    phase = next((phase for phase in Phase if reported == {phase.value}), None)
    sampled = [gpu.measured_peak_bytes or 0 for gpu in record.gpus if gpu.role != GpuRole.ENGINE]
    if overflow is None:
        return phase, max(sampled, default=0)
    return overflow.phase or phase, max([overflow.needed_bytes or 0, *sampled])


def difference(plan: Plan, failed: Plan, report: Report) -> str | None:
    """What the new plan does otherwise. None if it would only fail again."""
    if plan.verdict is Verdict.REFUSED:
        return None
    new, old = dict(leaves(plan.job.recipe)), dict(leaves(failed.job.recipe))
    changed = [key for key in {**new, **old} if key != RESUME_KEY and new.get(key) != old.get(key)]
    if changed:
        return ", ".join(f"{key}: {new.get(key, 'unset')}" for key in changed)
    is_left_to_the_trainer_check = plan.job.script.overrides and report.record.ending is Ending.FAILED and report.check
    return "a new plan at the trainer check" if is_left_to_the_trainer_check else None
