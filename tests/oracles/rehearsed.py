"""The plan's tensor peak against the count of `--rehearse`, beside colocated vLLM, from a script and its recipe."""

import json
import shutil
from importlib import metadata

import pytest
import yaml

from grpo_launch.config.request import Request
from tests.cpu_stack.tiny_vision import write_processor
from tests.model_configs import make_config
from tests.oracles.trainer_trace import RECIPE, REPOSITORY, Trace, installed_stack, prompts_of, write_images
from tests.rehearsal.attempts import plans_after_rehearsing
from tests.rehearsal.scenes import write_hollow_model

GPUS = ("8xH200", "8xA100-80GB")  # TRL pads for the first, and not for the second
OLD_GPUS = "8xV100-32GB"


def rehearsals(folder, settings):
    return [
        _rehearsal(folder / f"setting-{index}", each, _gpus_for(index, each)) for index, each in enumerate(settings)
    ]


def _gpus_for(index, setting):
    return GPUS[index % len(GPUS)] if setting.kernels.has_flash else OLD_GPUS


def _rehearsal(folder, setting, gpus):
    _write_project(folder / "project", setting)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(folder / "huggingface"))
        (plan,) = plans_after_rehearsing(folder, {"project": (Request("recipe.yaml"), gpus)}).values()
    name, rehearsal = f"{installed_stack().label('trl')}, {gpus}, {setting.name}", plan.facts.rehearsal
    if not rehearsal.memory:
        reasons = [each.reason for each in rehearsal.not_rehearsed] + [f.message for f in plan.findings if f.blocks]
        return Trace(name, {}, {}, "; ".join(reasons))
    peaks = rehearsal.memory.peaks.items()
    return Trace(name, {p: each.formula_bytes for p, each in peaks}, {p: each.counted_bytes for p, each in peaks})


def _write_project(folder, setting):
    (_write_vision_model_and_data if setting.images else _write_text_model_and_data)(folder, setting)
    launch = {"num_processes": 1, **setting.keys.get("launch", {})}
    if setting.rehearsed_script:
        launch["script"] = str(shutil.copy(REPOSITORY / setting.rehearsed_script, folder))
    else:
        launch["script"] = f"-m {setting.trainer.script_module}"
    recipe = {**RECIPE, **setting.keys, "use_vllm": True, "vllm_mode": "colocate", "launch": launch}
    recipe |= {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out"}
    unread = {"max_prompt_length", *["reward_funcs"] * bool(setting.rehearsed_script)}
    (folder / "recipe.yaml").write_text(yaml.safe_dump({key: recipe[key] for key in recipe.keys() - unread}))


def _write_text_model_and_data(folder, setting):
    write_hollow_model(folder / "model", make_config(setting.model))
    calls_tools = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
    shutil.copy(calls_tools, folder / "model/chat_template.jinja")
    (folder / "data").mkdir()
    rows = ({"prompt": prompt, "answer": "3"} for prompt in prompts_of(setting.prompt_tokens))
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_vision_model_and_data(folder, setting):
    write_processor(folder / "model", make_config(setting.model))
    write_images(folder / "data", setting)
