"""The launcher's part in guarding the output folder. The ranks do the rest, in `worker.output_folder`."""

from dataclasses import replace
from pathlib import Path

from grpo_launch.checks.output_folder import OUTPUT_DIR_BUSY, OUTPUT_DIR_USED, folder_is_busy
from grpo_launch.config.experiment import experiment_of
from grpo_launch.config.launchers import Launcher
from grpo_launch.findings import Dependency
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.protocol.output_lock import LockedError, take_lock
from grpo_launch.protocol.output_rules import OUTPUT_RULES_NAME, OutputRules
from grpo_launch.run.commands.command import Invocation
from grpo_launch.run.folders import attempts_root
from grpo_launch.run.locks import Locks
from grpo_launch.system.output_folder import known_output_dir, may_overwrite, requeued_job

_LOCK_WAIT_SECONDS = 1.0  # a plan holds the lock for a moment, to see whether it is free
_LEASE_SECONDS = 120.0  # NFS keeps a dead node's lock for 90


def with_folder_locked(plan: Plan, locks: Locks) -> Plan:
    """The plan, refused if another launch has taken the folder since it was made."""
    if plan.verdict is Verdict.REFUSED or (folder := _folder_to_lock(plan)) is None:
        return plan
    try:
        if lock := take_lock(attempts_root(plan.job), _lock_wait_seconds()):
            locks.hold(lock)
    except LockedError as holder:
        return replace(plan, findings=(folder_is_busy(folder, str(holder)), *plan.findings))
    return plan


def with_output_rules(invocation: Invocation, plan: Plan, started_at: float) -> Invocation:
    locked = _folder_to_lock(plan)
    rules = OutputRules(
        started_at=started_at,
        may_overwrite=may_overwrite(plan.written) or OUTPUT_DIR_USED.code in plan.ignored_codes,
        may_share=OUTPUT_DIR_BUSY.code in plan.ignored_codes,
        locked_folder=str(locked.resolve()) if locked else None,
        lock_is_beside=plan.job.script.minds_its_output_folder,
        lock_wait_seconds=_lock_wait_seconds(),
        experiment=experiment_of(plan.job),
    )
    return replace(invocation, files={**invocation.files, OUTPUT_RULES_NAME: rules.as_json()})


def _folder_to_lock(plan: Plan) -> Path | None:
    """Rank 0 takes the lock where the script may choose the folder, or where one job may have several launchers."""
    job = plan.job
    is_alone = job.num_machines == 1 and job.launcher is not Launcher.OPAQUE
    is_certain = Dependency.SETTINGS not in job.script.overrides
    return known_output_dir(job) if is_alone and is_certain and OUTPUT_DIR_BUSY.code not in plan.ignored_codes else None


def _lock_wait_seconds() -> float:
    return _LEASE_SECONDS if requeued_job() else _LOCK_WAIT_SECONDS
