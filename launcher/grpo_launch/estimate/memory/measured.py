"""Which trial speaks for a job, and its peak in the place of the formulas'."""

import hashlib
import json
from collections.abc import Iterator, Mapping

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.phases import Phase, Usage
from grpo_launch.estimate.memory.placement import GpuRole, Placement
from grpo_launch.facts import Facts
from grpo_launch.facts.trial import GpuTrial, Overrun, Trial
from grpo_launch.units import GIB

# These change neither the memory nor the seconds of a step, by the start of the key.
_OF_NO_CONSEQUENCE = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "run_name", "hub_", "push_to_hub", "report_to"),
    *("logging_", "log_", "disable_tqdm", "save_", "eval_steps", "max_steps", "num_train_epochs", "seed", "data_seed"),
    *("learning_rate", "lr_scheduler", "warmup_", "vllm_server_", "vllm_group_port", "local_rank", "launch"),
)
_SAME_ROOM_BYTES = GIB // 2  # what is free on an idle GPU moves a little from one day to the next


def job_digest(job: Job, facts: Facts) -> str:
    """The same for jobs that take the same memory and time, however their settings were given."""
    names = (name for name in job.recipe if not name.startswith(_OF_NO_CONSEQUENCE))
    values = {name: job.value(name) if name in job.keys else job.recipe[name] for name in names}
    settings = {
        name: value for name, value in values.items() if name not in job.keys or value != job.keys[name].default
    }
    sharding = job.sharding
    parts = (
        sorted(settings.items()),
        (sharding.strategy, sharding.offload, sharding.deepspeed, sharding.fsdp),
        (job.ranks, job.num_machines, job.written("launch.server"), job.launcher_config.mixed_precision),
        [model and model.parameters for model in (facts.model, *facts.reward_models)],
        (facts.text.longest_prompt_tokens, job.script.has_built_its_trainer),
    )
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def trial_of(job: Job, facts: Facts, placement: Placement) -> Trial | None:
    digest = job_digest(job, facts) if facts.trials else None
    return next((trial for trial in _valid_trials(facts, placement) if trial.job_digest == digest), None)


def overrun_in_a_trial(job: Job, facts: Facts, placement: Placement) -> Overrun | None:
    """It holds for every correction of this job too, as it does for a retry."""
    digest = job_digest(job, facts) if facts.trials else None
    trials = (trial for trial in _valid_trials(facts, placement) if digest in (trial.job_digest, trial.written_digest))
    return next((trial.overrun for trial in trials if trial.overrun), None)


def had_as_little_room(trial: Trial, placement: Placement) -> bool:
    """So that whatever started in the trial will start now."""
    return all(gained > -_SAME_ROOM_BYTES for gained in _bytes_gained(trial, placement))


def measured_phases(phases: Mapping[Phase, Usage], free_bytes: int, gpu: GpuTrial, trial: Trial) -> dict[Phase, Usage]:
    """A trial sees only the total, so a surplus is one more component, and a saving is spread over all of them."""
    if not trial.ran_out:  # what another attempt at the job took in excess no longer matters
        phases = {phase: {k: v for k, v in usage.items() if k != "measured_excess"} for phase, usage in phases.items()}
    # A trial saves nothing.
    totals: dict[Phase, int] = {
        phase: sum(usage.values()) for phase, usage in phases.items() if phase is not Phase.SAVE
    }
    fullest = max(totals, key=totals.__getitem__)
    # Without a reading, it is still known to have fitted.
    peak_bytes = max(free_bytes, gpu.free_bytes) + 1 if gpu.ran_out else gpu.measured_bytes
    peak_bytes = peak_bytes or min(totals[fullest], gpu.free_bytes)
    if peak_bytes > totals[fullest]:
        excess_bytes = phases[fullest].get("measured_excess", 0) + peak_bytes - totals[fullest]
        return {**phases, fullest: {**phases[fullest], "measured_excess": excess_bytes}}
    if trial.ran_out or trial.limits:  # then it is only a lower bound
        return dict(phases)
    scaled = {
        phase: {name: size * peak_bytes // totals[fullest] for name, size in phases[phase].items()} for phase in totals
    }
    return {**phases, **scaled}


def _valid_trials(facts: Facts, placement: Placement) -> Iterator[Trial]:
    """One that ran out says nothing about GPUs that have since been freed."""
    for trial in facts.trials:
        if not trial.ran_out or all(gained < _SAME_ROOM_BYTES for gained in _bytes_gained(trial, placement)):
            yield trial


def _bytes_gained(trial: Trial, placement: Placement) -> Iterator[int]:
    for role, tried in trial.gpus.items():
        if gpus := placement.engine_gpus if role == GpuRole.ENGINE else placement.trainer_gpus:
            yield min(gpu.free_bytes for gpu in gpus) - tried.free_bytes
