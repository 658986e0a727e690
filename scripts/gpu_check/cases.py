"""The cases, the most telling first, and the machine that they are for."""

import platform
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import grpo_launch

from . import bare, shapes
from .runner import Case, missing

PLANNER = ("pydantic", "yaml", "pynvml", "packaging", "psutil", "rich", "jinja2", "tokenizers", "huggingface_hub")
_TRAINER = (*PLANNER, "torch", "transformers", "accelerate", "datasets", "trl")
_RELEASES = ("torch", "transformers", "accelerate", "trl", "peft", "deepspeed", "vllm")
_COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}


def survey():
    """The GPUs, and the launcher's view of them if it can run here."""
    if missing(PLANNER):
        return bare.gpus_by_cuda(), None
    from grpo_launch.system.machine import this_machine

    machine = this_machine()
    taken_bytes = next((gpu.total_bytes - gpu.free_bytes for gpu in machine.gpus), None)
    return bare.Gpus(len(machine.gpus), taken_bytes, machine.driver.problem), machine


def describe(gpus, machine):
    """Nothing that tells whose machine it is."""
    releases = {"python": platform.python_version(), **{name: _release(name) for name in _RELEASES}}
    fields = ("name", "total_bytes", "free_bytes", "compute_capability")
    return {
        "gpu_count": gpus.count,
        "gpus": machine and [{name: getattr(gpu, name) for name in fields} for gpu in machine.gpus],
        "driver": machine and machine.driver.version,
        "releases": releases,
    }


def all_cases(gpus, machine, *, tiny=False, ignore=()):
    def train(folder, **keys):
        from .planned import training

        plan_for = partial(grpo_launch.plan, ignore=ignore)
        return training([shapes.TINY] if tiny else shapes.FOR_TRAINING, keys, plan_for, folder)

    def serve(folder):
        from .planned import serving

        return serving([shapes.TINY] if tiny else shapes.FOR_SERVING, machine.gpus, folder)

    zero3 = {"strategy": "zero3", "num_processes": min(2, gpus.count)}
    return [
        Case("overheads", ("torch",), 10, partial(bare.overheads, gpus)),
        Case("full-bf16", _TRAINER, 40, train),
        Case("colocate", (*_TRAINER, "vllm"), 80, partial(train, **_COLOCATED, vllm_enable_sleep_mode=False)),
        Case("nccl", ("torch",), 15, partial(bare.nccl, gpus)),
        Case("vllm", (*PLANNER, "vllm"), 60, serve),
        Case("lora-bf16", (*_TRAINER, "peft"), 45, partial(train, use_peft=True)),
        Case("zero3", (*_TRAINER, "deepspeed"), 70, partial(train, launch=zero3)),
        Case("colocate-sleep", (*_TRAINER, "vllm"), 60, partial(train, **_COLOCATED, vllm_enable_sleep_mode=True)),
        Case("full-autocast", _TRAINER, 45, partial(train, dtype="float32")),
        Case("full-fp32", _TRAINER, 45, partial(train, dtype="float32", bf16=False)),
    ]


def _release(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return None
