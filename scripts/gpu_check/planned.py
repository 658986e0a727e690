"""The cases that the planner sizes to the GPU. Paths in recipes are relative to the scratch folder."""

import json
import shutil
import sys
from pathlib import Path

import yaml

from grpo_launch import Verdict
from grpo_launch.config.engine import Engine, EngineArguments, EngineMode
from grpo_launch.estimate.memory import constants
from grpo_launch.estimate.memory.engine import engine_memory
from grpo_launch.gather import installed_stack
from grpo_launch.models import model_from_config
from grpo_launch.protocol.output_lock import ROOT_NAME
from grpo_launch.run.meter import Meter
from grpo_launch.run.record import RECORD_NAME, read_record

from .runner import Command, Figure, SkipError
from .shapes import write_description, write_weights

_OUTPUT = Path("out")
_ENGINE_SHARE = 0.85


def recipe_for(shape, keys):
    """Two steps, since the optimizer's states exist only from the second."""
    if keys.get("use_vllm"):
        lengths = {
            "vllm_max_model_length": shape.prompt_tokens + 2 * shape.completion_tokens,
            "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},
        }
    else:
        lengths = {"generation_kwargs": {"min_new_tokens": shape.completion_tokens}}
    return {
        "model_name_or_path": shape.name,
        "dataset_name": f"{shape.name}/data",
        "reward_funcs": ["gpu_check.probes.rank.by_position"],
        "output_dir": str(_OUTPUT),
        "dtype": "bfloat16",
        "bf16": True,
        "gradient_checkpointing": True,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "num_generations": 2,
        "max_completion_length": shape.completion_tokens,
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "launch": {"strategy": "ddp", "num_processes": 1},
        **lengths,
        **keys,
    }


def largest_that_fits(shapes, keys, plan_for):
    """A correction may change the batch, but not what the case is there to measure."""
    for shape in shapes:
        write_description(shape, Path(shape.name))
        plan = plan_for(recipe_for(shape, keys))
        changed = [each.key for each in plan.corrections if each.key in keys or each.key.startswith("launch")]
        if plan.verdict is Verdict.REFUSED:
            obstacle = ", ".join(dict.fromkeys(finding.code for finding in plan.findings if finding.blocks))
        elif changed:
            obstacle = f"it would change {', '.join(changed)}"
        elif not (plan.budget and plan.budget.keeps_margin):
            obstacle = "too little memory to spare"
        else:
            return shape, plan
    raise SkipError(f"the planner refuses even {shape.name}: {obstacle}")


def training(shapes, keys, plan_for, folder):
    """TRL's own script, started by the launcher."""
    shutil.rmtree(_OUTPUT, ignore_errors=True)  # the case before saved its model there
    shape, plan = largest_that_fits(shapes, keys, plan_for)
    write_weights(shape, Path(shape.name))
    recipe = folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(plan.recipe))
    budget = plan.budget.gpus[0]
    meter = Meter(gpu.index for gpu in budget.gpus)

    def figures(readings):
        if budget.engine:  # torch's counters then hold vLLM's pool too, even while it sleeps
            yield from _engine_figures(budget.engine, readings)
        else:
            yield from _torch_figures(plan.budget.trainer.peak_bytes, _ranks())
        yield Figure("GPU peak", budget.peak_bytes, _highest(meter.peak_bytes(gpu.index) for gpu in budget.gpus))
        yield Figure("completion", shape.completion_tokens, readings.get("shortest_completion_tokens"), "tokens")

    ignored = [word for code in sorted(plan.ignored_codes) for word in ("--ignore", code)]
    phases = {phase.value: dict(usage) for phase, usage in budget.phases.items()}
    return Command(
        (sys.executable, "-m", "grpo_launch", str(recipe), "--fix", "none", *ignored),
        figures,
        setting={"model": shape.name, "recipe": plan.recipe, "planned_phases": phases},
        sample=meter.sample,
    )


def serving(shapes, gpus, folder):
    """vLLM with a GPU to itself, as in server mode."""
    gpu = max(gpus, key=lambda gpu: gpu.free_bytes)
    shape, arguments, engine = largest_engine(shapes, gpu, installed_stack())
    write_description(shape, Path(shape.name))
    meter = Meter([gpu.index])
    peak_bytes = constants.CUDA_CONTEXT_BYTES + sum(engine.generating.values())
    return Command(
        (sys.executable, "-m", "gpu_check.probes.engine", json.dumps({"model": shape.name, **arguments})),
        lambda readings: [
            *_engine_figures(engine, readings),
            Figure("GPU peak", peak_bytes, _highest([meter.peak_bytes(gpu.index)])),
        ],
        env={"CUDA_VISIBLE_DEVICES": gpu.cuda_id},
        setting={"model": shape.name, "arguments": arguments, "planned_usage": dict(engine.generating)},
        sample=meter.sample,
    )


def largest_engine(shapes, gpu, stack):
    others_bytes = constants.CUDA_CONTEXT_BYTES + gpu.total_bytes - gpu.free_bytes
    for shape in shapes:
        arguments = {
            "gpu_memory_utilization": max(0.01, round(_ENGINE_SHARE * gpu.free_bytes / gpu.total_bytes, 2)),
            "max_model_len": 4 * shape.prompt_tokens,
            "max_num_seqs": 64,
            "max_num_batched_tokens": 8 * shape.prompt_tokens,
            "dtype": "float16" if gpu.compute_capability and gpu.compute_capability < (8, 0) else "bfloat16",
        }
        server = Engine(EngineMode.SERVER, EngineArguments(**arguments), "gpu_memory_utilization", None, None)
        engine = engine_memory(server, model_from_config(shape.name, shape.config), gpu, stack, others_bytes)
        if engine.concurrent_requests(engine.max_model_len) >= 8:  # so that it still starts if the plan is off
            return shape, arguments, engine
    raise SkipError(f"the planner finds no room even for {shape.name}")


def _engine_figures(engine, readings):
    yield Figure("vLLM weights", engine.weights_bytes, readings.get("engine_weights_bytes"))
    yield Figure("vLLM KV pool", engine.kv_tokens, readings.get("kv_tokens"), "tokens")


def _torch_figures(tensor_bytes, ranks):
    yield Figure("tensor peak", tensor_bytes, _highest(rank.torch_peak_allocated_bytes for rank in ranks))
    reserved_bytes = int(tensor_bytes * (1 + constants.ALLOCATOR_SLACK_FRACTION))
    yield Figure("reserved peak", reserved_bytes, _highest(rank.torch_peak_reserved_bytes for rank in ranks))


def _ranks():
    return [rank for path in (_OUTPUT / ROOT_NAME).glob(f"*/{RECORD_NAME}") for rank in read_record(path).ranks]


def _highest(sizes):
    """Nothing at all was not measured: a run on a GPU takes some of it."""
    return max(filter(None, sizes), default=None)
