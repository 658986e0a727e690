"""Which kind of gradient checkpointing a job runs with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.upstream import faults, trl
from grpo_launch.upstream.constraints import mapping_of


@dataclass(frozen=True)
class Checkpointing:
    key: str  # that holds its arguments
    arguments: Mapping[str, Any]
    is_reentrant: bool

    @property
    def flipped(self) -> dict[str, Any]:
        """What to set for the other kind. Both compute the same gradients."""
        return {self.key: {**self.arguments, "use_reentrant": not self.is_reentrant}}


def recomputes_layers(job: Job) -> bool:
    """Whoever turns checkpointing on: the config, the script in its model, or FSDP."""
    fsdp_checkpoints = job.sharding.fsdp.get("fsdp_activation_checkpointing") is True
    return job.settings.gradient_checkpointing or job.script.checkpoints_its_model or fsdp_checkpoints


def checkpointing_of(job: Job) -> Checkpointing | None:
    if not job.settings.gradient_checkpointing:
        return None
    key = "activation_checkpointing_kwargs"
    key = key if job.value(key) else "gradient_checkpointing_kwargs"
    arguments = mapping_of(job.value, key)
    by_default = not any(
        job.stack.has(versions) and not faults.is_a_bad_guess(job.stack, versions.package)
        for versions in trl.CHECKPOINTING_IS_NOT_REENTRANT
    )
    return Checkpointing(key, arguments, bool(arguments.get("use_reentrant", by_default)))
