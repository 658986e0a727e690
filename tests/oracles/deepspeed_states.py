"""The plan's model states against the tensors alive in a real two-rank DeepSpeed run of TRL's GRPO script."""

import json
import sys
from pathlib import Path

import yaml

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.models import model_from_config
from tests.cpu_stack import tiny
from tests.cpu_stack.workspace import RECIPE, Workspace
from tests.oracles.trainer_trace import EMPTY_CHECKPOINT, installed_stack
from tests.ports import free_port

RANKS = 2
# 4 million parameters: enough for the batch's own tensors not to count.
CONFIG = {**tiny.CONFIG, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 128}
KEYS = {"bf16": True, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
# torch's Adam stands in for DeepSpeed's, which has the same states and takes a minute to compile.
OFFLOAD = {"deepspeed": {"zero_force_ds_cpu_optimizer": False}}
CASES = {
    "ZeRO-1": {"launch": {"strategy": "zero1"}},
    "ZeRO-2": {"launch": {"strategy": "zero2"}},
    "ZeRO-3": {"launch": {"strategy": "zero3"}},
    "ZeRO-3, reference model": {"launch": {"strategy": "zero3"}, "beta": 0.04},
    "ZeRO-2, LoRA": {"launch": {"strategy": "zero2"}, "use_peft": True, "lora_r": 128},
    "ZeRO-2, optimizer offload": {"launch": {"strategy": "zero2", "offload": "optimizer", **OFFLOAD}},
    "ZeRO-3, optimizer offload": {"launch": {"strategy": "zero3", "offload": "optimizer", **OFFLOAD}},
}
MOMENTS = {"with gradients": Phase.OPTIMIZER_STEP, "between steps": Phase.SAVE}
TRANSIENT = ("optimizer_buffers", "gathered_weights")


def rows(folder):
    """(name, planned bytes, counted bytes on the fuller rank). On a CPU, device and host memory are counted as one."""
    workspace = Workspace(folder)
    (workspace.model / "config.json").write_text(json.dumps(CONFIG))
    (workspace.model / "model.safetensors").write_bytes(EMPTY_CHECKPOINT)
    places = [folder / f"case-{index}" for index in range(len(CASES))]
    jobs = [_prepare(place, keys) for place, keys in zip(places, CASES.values(), strict=True)]
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", RANKS, "--master_port", free_port())
    workspace.run(*torchrun, Path(__file__).with_name("deepspeed_ranks.py"), *places).check()
    return [
        (f"{name}, {moment}", _planned(job, phase), _counted(place, moment))
        for name, job, place in zip(CASES, jobs, places, strict=True)
        for moment, phase in MOMENTS.items()
    ]


def _prepare(folder, keys):
    folder.mkdir()
    recipe = {**RECIPE, **KEYS, **keys}
    launch = recipe.pop("launch")
    job = Job({**recipe, "launch": {**launch, "num_processes": RANKS}}, installed_stack())
    (folder / "deepspeed.json").write_text(json.dumps(job.sharding.deepspeed))
    (folder / "recipe.yaml").write_text(yaml.safe_dump({**recipe, "deepspeed": str(folder / "deepspeed.json")}))
    return job


def _planned(job, phase):
    memory = trainer_memory(job, model_from_config("model", CONFIG), (), tiny.PROMPT_TOKENS, 2)
    on_device = sum(size for component, size in memory.phases[phase].items() if component not in TRANSIENT)
    return on_device + memory.host.get("offloaded_states", 0)


def _counted(folder, moment):
    return max(json.loads((folder / f"rank-{rank}.json").read_text())[moment] for rank in range(RANKS))
