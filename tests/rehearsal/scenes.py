"""Users' projects that hold no weights, and their rehearsals. None of the CPU stack's own stand-ins is loaded."""

import json
import os
import pickle
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from grpo_launch.protocol.rehearsal import Request, read_report
from tests.cpu_stack import tiny
from tests.cpu_stack.workspace import NOT_INHERITED, TIMEOUT_SECONDS
from tests.model_configs import make_config

REPOSITORY = Path(__file__).parents[2]
FSDP2 = yaml.safe_load((REPOSITORY / "configs/fsdp2.yaml").read_text())["fsdp_config"]
PRELUDE = """\
import torch, transformers, trl
from datasets import Dataset

rows = [{"prompt": [{"role": "user", "content": f"What is {i} + 1?"}], "answer": str(i + 1)} for i in range(400)]

def correct(completions, answer, **_):
    return [float(each is not None and each in turns[0]["content"]) for turns, each in zip(completions, answer)]

def make(model="model", rewards=correct, name="GRPO", given={}, **keys):
    defaults = dict(
        output_dir="out", report_to="none", bf16=True, max_completion_length=256, num_generations=4,
        per_device_train_batch_size=4, gradient_accumulation_steps=1, model_init_kwargs={"torch_dtype": "bfloat16"},
    )
    if not isinstance(model, str):
        del defaults["model_init_kwargs"]
    elif transformers.__version__ > "4.56":
        defaults["model_init_kwargs"] = {"dtype": "bfloat16"}
    config = getattr(trl, f"{name}Config")(**defaults | keys)
    given = {"train_dataset": Dataset.from_list(rows)} | given
    return getattr(trl, f"{name}Trainer")(model=model, reward_funcs=rewards, args=config, **given)
"""


def zero(stage, **others):
    automatic = dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    return {**automatic, "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage, **others}}


@dataclass(frozen=True)
class Scene:
    script: str = ""  # follows PRELUDE
    model: dict = field(default_factory=lambda: make_config("tiny"))
    request: dict = field(default_factory=dict)
    deepspeed: dict | None = None
    fsdp: dict | None = None


class Rehearsed:
    def __init__(self, folder):
        self.folder = folder
        self.report = read_report(folder / "rehearsal")
        self.log = (folder / "log.txt").read_text()

    def __repr__(self):
        troubles = [*self.report.problems, *self.report.limits]
        return "\n".join([self.log[-2000:], *(f"{each}\n{each.traceback}" for each in troubles)])


def rehearse(folder, scenes, overlay=None):
    for name, scene in scenes.items():
        _write(folder / name, scene)
    run_in_forks(folder, scenes, overlay)
    return {name: Rehearsed(folder / name) for name in scenes}


def run_in_forks(folder, names, overlay=None):
    env = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED} | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [overlay, REPOSITORY]))),
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    argv = [sys.executable, "-m", "tests.rehearsal.forks", *(folder / name for name in names)]
    subprocess.run(argv, env=env, timeout=TIMEOUT_SECONDS, check=True)


def write_hollow_model(folder, config):
    """This config, with the tiny model's tokenizer and no weights."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    model = tiny.write_model(folder)
    (model / "model.safetensors").unlink()
    tokens = {key: value for key, value in tiny.CONFIG.items() if key.endswith("_token_id")}
    (model / "config.json").write_text(json.dumps(config | tokens))


def _write(folder, scene):
    write_hollow_model(folder / "model", scene.model)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(scene.script))
    (folder / "rehearsal").mkdir()
    env = {}
    if scene.deepspeed:
        (file := folder / "rehearsal/deepspeed.json").write_text(json.dumps(scene.deepspeed))
        env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file)}
    if scene.fsdp:
        env = {"ACCELERATE_USE_FSDP": "true", **{key.upper(): str(value) for key, value in scene.fsdp.items()}}
    request = Request(env=env, **{"probe_seconds": TIMEOUT_SECONDS, **scene.request})
    (folder / "request.pickle").write_bytes(pickle.dumps((request, ["train.py"])))
