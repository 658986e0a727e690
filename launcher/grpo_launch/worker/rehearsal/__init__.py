"""Takes a script through two optimizer steps at full size, with no GPU and no weights, and reports what it met."""

import importlib
import os

from grpo_launch.protocol.rehearsal import Request
from grpo_launch.worker.rehearsal import ranks, vllm_stand_in
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.journal import Journal

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # a dispatch mode holds for one thread
    "HF_ENABLE_PARALLEL_LOADING": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTORCH_JIT": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "USE_HUB_KERNELS": "0",
    "WANDB_MODE": "disabled",
}


def install(request: Request) -> None:
    """Call it in the script's own process, before the script's first line, and in none that the script starts."""
    journal = Journal(request.folder)
    os.environ.update(ENVIRONMENT | ranks.environment(request))
    writer = Writer(journal)
    vllm_stand_in.install(journal, writer)
    journal.patch("torch", lambda _: _install_with_torch(request, journal, writer))


def _install_with_torch(request: Request, journal: Journal, writer: Writer) -> None:
    importlib.import_module("torch._dynamo")  # it lists torch's functions, and fails on replaced ones
    from grpo_launch.worker.rehearsal import as_on_cuda, generation, no_gpu, weights
    from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors

    tensors = HollowTensors()
    tensors.start(hollows_everything=False)
    for module, patch in [*as_on_cuda.PATCHES.items(), *ranks.PATCHES.items()]:
        journal.patch(module, patch)
    no_gpu.install(journal, request.ranks)
    weights.install(journal, tensors)
    generation.install(journal, writer)

    def attach_to_trainers(module: object) -> None:
        from grpo_launch.worker.rehearsal import trainers

        trainers.install(module, request, journal, tensors, writer)

    journal.patch("transformers.trainer", attach_to_trainers)
