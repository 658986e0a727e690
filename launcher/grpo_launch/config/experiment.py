"""What a job trains, as plain values that a later job can be compared with."""

import hashlib
import json
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.findings import Dependency
from grpo_launch.secrets import redact
from grpo_launch.upstream.keys import keys_for

COMPLETIONS_PER_STEP = "completions per step"
COMPLETIONS_PER_GENERATION = "completions per generation"
DIGEST_MARK = "digest:"
_DIGEST_DIGITS = 4  # enough to notice a change, and too few to give a secret away

# Where and how a run is carried out or reported, by the start of the key. The batch is compared by its totals.
_NOT_THE_EXPERIMENT = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "run_name", "logging_dir", "hub_", "push_to_hub"),
    *("per_device_", "gradient_accumulation_steps", "steps_per_generation", "generation_batch_size"),
    *("gradient_checkpointing", "activation_checkpointing", "deepspeed", "fsdp", "local_rank"),
    *("vllm_server_", "vllm_group_port", "vllm_gpu_memory_utilization", "vllm_max_model_len", "vllm_mode"),
    *("vllm_tensor_parallel_size", "vllm_enable_sleep_mode", "vllm_device"),
)


def experiment_of(job: Job) -> dict[str, Any]:
    """No safe correction changes it. It is saved with checkpoints, so text that may hold a secret becomes a digest."""
    upstream_keys = keys_for(job.stack)
    names = (name for name in job.keys if not name.startswith(_NOT_THE_EXPERIMENT))
    values = {name: _to_keep(name, job.value(name), is_upstreams=name in upstream_keys) for name in names}
    if Dependency.SETTINGS not in job.script.overrides:
        values[COMPLETIONS_PER_STEP] = job.batch.completions_per_step
        values[COMPLETIONS_PER_GENERATION] = job.batch.completions_per_generation
    return values


def _to_keep(name: str, value: Any, *, is_upstreams: bool) -> Any:
    text = json.dumps({name: value}, default=str)
    if value is None or isinstance(value, int | float) or (is_upstreams and redact(text) == text):
        return json.loads(text)[name]
    return DIGEST_MARK + hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_DIGITS]
