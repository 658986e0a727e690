"""Takes a script through two optimizer steps at full size, with no GPU and no weights, and reports what it met."""

import faulthandler
import importlib
import os
from contextlib import suppress
from pathlib import Path

from grpo_launch.protocol.rehearsal import TIMED_OUT_NAME, Request
from grpo_launch.worker.rehearsal import ranks, vllm_stand_in
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.reporter import Reporter

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # a dispatch mode holds for one thread
    "HF_ENABLE_PARALLEL_LOADING": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_JIT": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "USE_HUB_KERNELS": "0",
    "WANDB_MODE": "disabled",
}


def install(folder: Path, request: Request) -> None:
    """Call it in the script's own process, before the script's first line, and in none that the script starts."""
    reporter = Reporter(folder)
    reporter.say("the trainer saves and reports nothing, but what your own code writes or sends does happen")
    # Its timer is a thread in C, so it also ends a regular expression that holds the GIL.
    stacks = os.open(reporter.folder / TIMED_OUT_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.dump_traceback_later(request.timeout_seconds, file=stacks, exit=True)
    os.environ.update(ENVIRONMENT | ranks.environment(request))
    writer = Writer(reporter)
    vllm_stand_in.install(reporter, writer)
    reporter.patch("torch", lambda _: _install_with_torch(request, reporter, writer))
    # Left to the script, torch may be imported by a library that has to be patched, and is then only half loaded.
    with suppress(ImportError):  # the script will meet it too
        importlib.import_module("torch")


def _install_with_torch(request: Request, reporter: Reporter, writer: Writer) -> None:
    importlib.import_module("torch._dynamo")  # it lists torch's functions, and fails on replaced ones
    from grpo_launch.worker.rehearsal import as_on_cuda, generation, no_gpu, weights
    from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors

    tensors = HollowTensors()
    tensors.start(hollows_everything=False)
    for module, patch in [*as_on_cuda.PATCHES.items(), *ranks.PATCHES.items()]:
        reporter.patch(module, patch)
    no_gpu.install(reporter, request)
    weights.install(reporter, tensors)
    generation.install(reporter, writer)

    def attach_to_trainers(module: object) -> None:
        from grpo_launch.worker.rehearsal import trainers

        trainers.install(module, request, reporter, tensors, writer)

    reporter.patch("transformers.trainer", attach_to_trainers)
