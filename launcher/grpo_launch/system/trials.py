"""The trials that are kept: a folder for each script, kind of hardware and set of releases, and a file for each job."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from grpo_launch.config.job import Job
from grpo_launch.disk import own_cache, write_to_cache
from grpo_launch.facts.machine import Machine
from grpo_launch.facts.trial import Trial

_FORMAT_VERSION = 1
_MOST_READ = 100
_KERNEL_PACKAGES = ("bitsandbytes", "flash-attn", "flashinfer-python", "kernels", "liger-kernel", "peft", "triton")


def read_trials(job: Job, machine: Machine) -> tuple[Trial, ...]:
    """The newest first. One that cannot be read is passed over: the plan then rests on its estimate."""
    trials = []
    with suppress(OSError, RuntimeError):  # no home folder
        files = sorted(_folder(job, machine).glob("*.json"), key=lambda file: -file.stat().st_mtime_ns)
        for file in files[:_MOST_READ]:
            with suppress(OSError, ValueError):
                trials.append(TypeAdapter(Trial).validate_json(file.read_bytes()))
    return tuple(trials)


def keep_trial(trial: Trial, job: Job, machine: Machine) -> None:
    """In the place of an earlier one of the same job. Raises OSError or RuntimeError if it cannot."""
    write_to_cache(_folder(job, machine) / f"{trial.job_digest}.json", TypeAdapter(Trial).dump_json(trial, indent=2))


def _folder(job: Job, machine: Machine) -> Path:
    command, script = job.launcher_config.command, Path(job.script.target)
    parts = (
        _FORMAT_VERSION,
        sorted({(gpu.name, gpu.total_bytes) for gpu in machine.gpus}),
        sorted(job.stack.versions.items()),
        [machine.packages.get(name) for name in _KERNEL_PACKAGES],
        job.settings.model_name_or_path,
        hashlib.sha256(script.read_bytes()).hexdigest() if script.is_file() else job.script.target or command.program,
        [(flag.name, flag.values) for flag in command.arguments if flag.name not in ("config", *job.recipe)],
    )
    return own_cache() / "trials" / hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]
