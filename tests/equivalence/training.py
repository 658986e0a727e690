"""Runs comparisons on two real ranks, and measures how far their updates lie apart."""

import json
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import numpy

from grpo_launch.upstream.compatibility import resolve_stack
from tests.equivalence.comparisons import Comparison
from tests.ports import free_port

RANKS = Path(__file__).with_name("ranks.py")
ROUNDING = 1e-3  # of the update's norm, in float32
CLEARLY_DIFFERENT = 10 * ROUNDING


@dataclass(frozen=True)
class Result:
    comparison: Comparison
    difference: float = float("nan")
    error: str = ""

    @property
    def is_right(self):
        return self.difference > CLEARLY_DIFFERENT if self.comparison.is_control else self.difference < ROUNDING

    def __str__(self):
        name = self.comparison.name + " (control)" * self.comparison.is_control
        return f"{'ok' if self.is_right else 'WRONG':5} {self.difference:8.1e}  {name}\n{self.error}".rstrip()


def stack_in(overlay=None):
    packages = ("trl", "transformers", "accelerate", "deepspeed")
    path = [str(overlay), *sys.path] if overlay else sys.path
    return resolve_stack({name: next(iter(distributions(name=name, path=path))).version for name in packages})


def results_of(workspace, comparisons):
    runs = {}

    def folder_of(job, patches=()):
        """A run that several comparisons share is trained once."""
        run = _run_of(job, patches)
        key = json.dumps(run, sort_keys=True)
        run["config"]["output_dir"] = f"run-{len(runs)}"
        return workspace.folder / runs.setdefault(key, run)["config"]["output_dir"]

    folders = [(folder_of(each.written), folder_of(each.corrected, each.patches)) for each in comparisons]
    # A process can start only one engine.
    with_engine = [[run] for run in runs.values() if run["config"].get("use_vllm")]
    without = [run for run in runs.values() if not run["config"].get("use_vllm")]
    for together in filter(None, [without, *with_engine]):
        workspace.write("runs.json", json.dumps(together))
        torchrun = ("torchrun", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free_port())
        workspace.run(*torchrun, RANKS, "runs.json").check()
    return [_result(each, workspace.model, *pair) for each, pair in zip(comparisons, folders, strict=True)]


def _run_of(job, patches):
    config = {name: value for name, value in job.recipe.items() if name != "launch"}
    env = {name.upper(): str(value) for name, value in job.sharding.fsdp.items()}
    if job.sharding.deepspeed:
        config["deepspeed"] = job.sharding.deepspeed
    if job.sharding.fsdp:
        env["ACCELERATE_USE_FSDP"] = "true"
    if job.sharding.is_plain_ddp:
        env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is told of a GPU for each rank
    classes = job.stack.trainer.class_name, job.stack.trainer.config_name
    return {"classes": classes, "config": config, "env": env, "patches": patches}


def _result(comparison, start, written, corrected):
    for error in (folder.with_suffix(".error") for folder in (written, corrected)):
        if error.exists():
            return Result(comparison, error=error.read_text())
    expected, actual = _weights(written), _weights(corrected)
    return Result(comparison, numpy.linalg.norm(actual - expected) / numpy.linalg.norm(expected - _weights(start)))


def _weights(folder):
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    return numpy.concatenate([tensors[name].double().flatten().numpy() for name in sorted(tensors)])
