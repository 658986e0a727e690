"""The plan against peaks that other people measured on real GPUs."""

from grpo_launch.config.job import Job
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Sharding, Strategy
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.units import GIB
from tests.builders import make_job, make_recipe, make_stack
from tests.model_configs import make_model

# TRL's notes for release 1.15.0: gemma-3-1b in bfloat16 with checkpointing and sdpa, one sequence of 8192 tokens.
# They do not give the prompt's share of it or the accumulation. Assumed: a 64-token prompt, and accumulation.
GEMMA_PEAKS_GIB = {"1.14.2": 24.15, "1.15.0": 10.3}

# fms-acceleration's scripts/benchmarks/refs/a100_80gb.csv: SFT in bfloat16 without mixed precision, by FSDP1 on two
# GPUs. SFT's activations are not GRPO's, so only the states are compared: what is allocated after training, and the
# peak where it is the optimizer's step.
LORA = {"use_peft": True, "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
SFT_GIB = [
    ("mistral-7b", 1, {}, Phase.OPTIMIZER_STEP, 67.46),
    ("mistral-7b", 2, {}, Phase.OPTIMIZER_STEP, 33.74),
    ("mistral-7b", 1, {}, Phase.GENERATE, 40.48),
    ("mistral-7b", 2, {}, Phase.GENERATE, 26.99),
    ("mistral-7b", 1, LORA, Phase.GENERATE, 13.66),
    ("mistral-7b", 2, LORA, Phase.GENERATE, 6.86),
    ("mixtral-8x7b", 2, LORA, Phase.GENERATE, 43.61),
]


def grpo_rows():
    """(name, planned, measured), in bytes."""
    rows = []
    for release, gib in GEMMA_PEAKS_GIB.items():
        job = make_job(
            make_stack(trl=release), use_vllm=False, per_device_train_batch_size=1, gradient_accumulation_steps=2
        )
        planned = trainer_memory(job, make_model("gemma-3-1b"), (), 64, 8192 - 64).peak_bytes
        rows.append((f"trl {release}, gemma-3-1b, 8192 tokens", planned, int(gib * GIB)))
    return rows


def state_rows():
    rows = []
    stack = make_stack(trl="0.14.0", transformers="4.48.1", torch="2.4.1", accelerate="1.0.1")
    for model, ranks, keys, phase, gib in SFT_GIB:
        launcher_config = LauncherConfig(
            sharding=Sharding(Strategy.FSDP1 if ranks > 1 else Strategy.DDP), num_processes=ranks
        )
        recipe = make_recipe(torch_dtype="bfloat16", gradient_accumulation_steps=1, **keys)
        job = Job(recipe, stack, Script("sft.py", is_module=False), launcher_config)
        usage = trainer_memory(job, make_model(model), (), 1, 1).phases[phase]
        planned = sum(size for component, size in usage.items() if component != "reference_model")
        moment = "at the step" if phase is Phase.OPTIMIZER_STEP else "between steps"
        rows.append((f"{model}{', LoRA' if keys else ''} on {ranks}, {moment}", planned, int(gib * GIB)))
    return rows
