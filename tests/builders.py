"""Jobs, machines and stacks for tests, without files."""

import re
from pathlib import Path

from packaging.version import Version

from grpo_launch.config.job import Job
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Finding
from grpo_launch.units import GIB
from grpo_launch.upstream.releases import Stack

_PINS = dict(re.findall(r"(?m)^(\S+)==(\S+)", (Path(__file__).parent / "requirements/stack.txt").read_text()))
NEWEST = {
    **{name: _PINS[name] for name in ("trl", "vllm", "transformers", "accelerate", "deepspeed")},
    "torch": "2.14.0",  # what that vLLM asks for
}

HEALTHY_RECIPE = {
    "model_name_or_path": "model",
    "dtype": "bfloat16",
    "dataset_name": "data",
    "reward_funcs": ["think_format_reward"],
    "output_dir": "out",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 256,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_max_model_length": 1024,
}


def make_stack(**versions):
    versions = {**NEWEST, **versions}
    return Stack({name: Version(version) for name, version in versions.items()}, frozenset(versions))


def make_recipe(**keys):
    """The healthy recipe with these keys changed; None removes one."""
    return {key: value for key, value in {**HEALTHY_RECIPE, **keys}.items() if value is not None}


def make_job(stack=None, **keys):
    return Job(make_recipe(**keys), stack or make_stack())


def make_machine(count=1, gib=79.1, **fields):
    size = int(gib * GIB)
    return Machine(tuple(Gpu(index, "H100", size, size, compute_capability=(9, 0)) for index in range(count)), **fields)


def findings_of(outcomes):
    return [outcome for outcome in outcomes if isinstance(outcome, Finding)]


def codes_of(outcomes):
    return [finding.code for finding in findings_of(outcomes)]
