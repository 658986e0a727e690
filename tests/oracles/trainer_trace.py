"""The plan's tensor peak against a hollow-tensor trace of TRL's own script, at full model size."""

import json
import os
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import yaml

from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Strategy
from grpo_launch.data import probe_text
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.facts.text import Text
from grpo_launch.protocol.rehearsal import Request
from grpo_launch.upstream.hardware import SdpaKernels
from grpo_launch.upstream.keys import keys_for
from grpo_launch.upstream.trainers import GRPO, Trainer
from grpo_launch.worker.rehearsal import ranks
from tests.builders import make_stack
from tests.cpu_stack import tiny, tiny_vision
from tests.cpu_stack.workspace import Workspace
from tests.model_configs import make_config, make_model

REPOSITORY = Path(__file__).parents[2]
EMPTY_CHECKPOINT = (lambda header: len(header).to_bytes(8, "little") + header)(b'{"__metadata__":{"format":"pt"}}')
ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # a dispatch mode holds for one thread
    "USE_HUB_KERNELS": "0",
    "CPU_STACK_HIDE": "vllm,kernels",  # an older huggingface_hub cannot import the second
}
AMPERE_KERNELS = SdpaKernels(has_flash=True, has_cudnn=False)
TURING_KERNELS = SdpaKernels(has_flash=False, has_cudnn=False)
RECIPE = {
    "dtype": "bfloat16",
    "bf16": True,
    "reward_funcs": ["think_format_reward"],
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 2,
    "max_completion_length": 1024,
    "max_steps": 2,
    "shuffle_dataset": False,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Setting:
    model: str
    summary: str
    keys: dict = field(default_factory=dict)  # laid over RECIPE
    prompt_tokens: int = 256
    reward_model: str | None = None
    generates: bool = False  # transformers' `generate` really runs; otherwise the completions are given
    users_script: bool = False  # in place of TRL's own
    images: tuple = ()  # the sizes of each row's, on top of `prompt_tokens`
    trainer: Trainer = GRPO
    kernels: SdpaKernels = AMPERE_KERNELS
    rehearsed_script: str | None = None  # in the repository; a trace runs its own

    @property
    def name(self):
        return f"{self.model}, {self.summary}"


@dataclass(frozen=True)
class Trace:
    """Bytes by phase."""

    name: str
    planned: dict
    traced: dict
    failure: str = ""  # the traceback, if the setting did not run

    @property
    def row(self):
        assert self.traced, f"{self.name} did not run\n{self.failure}"
        return self.name, max(self.planned.values()), max(self.traced.values())


def rows(folder, settings, overlay=None):
    """(name, planned bytes, traced bytes) of each setting's peak. `overlay` is a folder with another TRL."""
    return [trace.row for trace in traces(folder, settings, overlay)]


def traces(folder, settings, overlay=None):
    workspace = Workspace(folder, gpus=1, overlay=overlay)
    workspace.env["PYTHONPATH"] += os.pathsep + str(REPOSITORY)
    workspace.env |= ENVIRONMENT
    stack = installed_stack(overlay)
    folders = [folder / f"setting-{index}" for index in range(len(settings))]
    plans = [_prepare(*pair, stack) for pair in zip(folders, settings, strict=True)]
    workspace.run(sys.executable, "-m", "tests.oracles.trace", *folders).check()
    return [
        Trace(
            f"{stack.label('trl')}, {setting.name}" + ", before Ampere" * (not setting.kernels.has_flash),
            planned,
            json.loads(_text(place / "peaks.json") or "{}"),
            _text(place / "failure.txt"),
        )
        for place, setting, planned in zip(folders, settings, plans, strict=True)
    ]


def _text(path):
    return path.read_text() if path.exists() else ""


def installed_stack(overlay=None):
    path = [str(overlay), *sys.path] if overlay else sys.path
    names = ("trl", "transformers", "accelerate", "deepspeed", "torch", "bitsandbytes", "liger-kernel")
    found = {name: next(iter(metadata.distributions(name=name, path=path)), None) for name in names}
    return make_stack(**{name: distribution.version for name, distribution in found.items() if distribution})


def _memory(job, setting):
    rewards = (make_model(setting.reward_model),) if setting.reward_model else ()
    completion_tokens = job.settings.max_completion_length
    text = probe_text(job, is_here=True)[0] if setting.images else Text(setting.prompt_tokens)
    model, prompt_tokens = make_model(setting.model), text.longest_prompt_tokens
    sizes = (prompt_tokens, completion_tokens, text.heaviest_rows)
    return trainer_memory(job, model, rewards, *sizes, kernels=setting.kernels)


def _planned(job, setting, memory):
    always_gathers = job.sharding.strategy is Strategy.ZERO3 and "ds3_gather_for_generation" not in job.keys
    phases = ("generate",) * (setting.generates or always_gathers) + ("score", "backward", "optimizer_step")
    return {phase: sum(memory.phases[phase].values()) for phase in phases}


def _prepare(folder, setting, stack):
    """Writes what the trace reads, and returns the planned bytes by phase."""
    trainer = setting.trainer
    stack = stack.training_with(trainer)
    recipe = {
        **RECIPE,
        "model_name_or_path": str(_write_model(folder / "model", setting.model)),
        "dataset_name": str(_write_prompts(folder.parent / f"prompts-{setting.prompt_tokens}", setting.prompt_tokens)),
        "output_dir": str(folder / "out"),
        **setting.keys,
    }
    if setting.images:
        tiny_vision.write_processor(folder / "model", make_config(setting.model))
        recipe["dataset_name"] = str(write_images(folder / "images", setting))
    if not setting.generates:
        recipe["ds3_gather_for_generation"] = False
    if setting.reward_model:
        recipe["reward_model_name_or_path"] = str(_write_model(folder / "reward", setting.reward_model))
    if "torch_dtype" in keys_for(stack) and "dtype" not in keys_for(stack):
        recipe["torch_dtype"] = recipe.pop("dtype")
    recipe = {key: value for key, value in recipe.items() if key in keys_for(stack) or key == "launch"}
    script = (
        Script("train.py", False, trainer) if setting.users_script else Script(trainer.script_module, True, trainer)
    )
    job = Job(recipe, stack, script)
    (folder / "recipe.yaml").write_text(yaml.safe_dump({key: recipe[key] for key in recipe if key != "launch"}))
    memory = _memory(job, setting)
    options = {
        "generates": setting.generates,
        "users_script": setting.users_script,
        "env": _rank_env(job, folder) | memory.padding.as_variables(),
        "trainer": trainer.class_name,
        "script": trainer.script_module,
        "has_flash": setting.kernels.has_flash,
    }
    (folder / "options.json").write_text(json.dumps(options))
    return _planned(job, setting, memory)


def _rank_env(job, folder):
    if job.ranks == 1:
        return {}
    env = {}
    if job.sharding.strategy.is_deepspeed:
        (file := folder / "deepspeed.json").write_text(json.dumps(job.sharding.deepspeed))
        env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file)}
    elif job.sharding.strategy.is_fsdp:
        env = {"ACCELERATE_USE_FSDP": "true", **{key.upper(): str(value) for key, value in job.sharding.fsdp.items()}}
    return ranks.environment(Request(job.ranks, env=env))


def _write_model(folder, name):
    """The real shape, with the tiny model's tokenizer. transformers initialises the weights that it finds missing."""
    tiny.write_model(folder)
    tokens = {key: value for key, value in tiny.CONFIG.items() if key.endswith("_token_id")}
    config = {key: value for key, value in make_config(name).items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps({**config, **tokens}))
    (folder / "model.safetensors").write_bytes(EMPTY_CHECKPOINT)
    return folder


def write_images(folder, setting):
    images = list(map(tiny_vision.encoded, setting.images))
    rows = [{"prompt": prompt, "images": images} for prompt in prompts_of(setting.prompt_tokens)]
    return tiny_vision.write_dataset(folder, rows)


def _write_prompts(folder, tokens):
    folder.mkdir(exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts_of(tokens)))
    return folder


def prompts_of(tokens):
    """A token to a letter. Every other prompt is a token short, so that batches are padded as real ones are."""
    template_tokens = tiny.PROMPT_TOKENS - len("What is 0 + 0?")
    return [[{"role": "user", "content": "a" * (tokens - template_tokens - row % 2)}] for row in range(512)]
