"""python -m tests.oracles.trace FOLDER...: runs TRL's GRPO script on each folder's recipe, and writes its peaks."""

import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import datasets
import psutil
import torch
import transformers
import trl

from grpo_launch.protocol.padding import Padding
from grpo_launch.worker.masks import pad_as_planned
from grpo_launch.worker.rehearsal import as_on_cuda, ranks
from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors
from grpo_launch.worker.rehearsal.peaks import PhasePeaks
from grpo_launch.worker.wrapping import around
from tests.cpu_stack.tiny import END, SPECIAL_TOKENS
from tests.cpu_stack.tiny_vision import load_processor

ORDINARY_TOKEN = 67  # "a", which a reward model reads back as one token
SLOW_IMPORTS = ("trl.trainer.grpo_trainer", "deepspeed", "torch._dynamo")  # once, before the forks


def full_length_completions(model, input_ids, *, generation_config, **_):
    """In place of `generate`, where vLLM would do that work. Every other one is a token short, and so padded."""
    completions = input_ids.new_full((len(input_ids), generation_config.max_new_tokens), ORDINARY_TOKEN)
    completions[1::2, -2] = SPECIAL_TOKENS.index(END)
    return torch.cat([input_ids, completions], dim=1)


def train_padded_as_planned(train, trainer, *args, **kwargs):
    pad_as_planned(trainer)
    return train(trainer, *args, **kwargs)


def users_script(trainer, script_arguments, arguments, model_arguments):
    """Like open-r1's. TRL's own script ignored the dtype and the attention until 0.22."""
    loading = {"attn_implementation": model_arguments.attn_implementation}
    name = "dtype" if hasattr(model_arguments, "dtype") else "torch_dtype"
    arguments.model_init_kwargs = {name: getattr(model_arguments, name), **loading}
    folder = Path(model_arguments.model_name_or_path)
    has_images = (folder / "preprocessor_config.json").exists()
    trainer(
        model=model_arguments.model_name_or_path,
        reward_funcs=script_arguments.reward_model_name_or_path or no_reward,
        args=arguments,
        train_dataset=datasets.load_dataset(script_arguments.dataset_name)["train"],
        processing_class=load_processor(folder) if has_images else transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=trl.get_peft_config(model_arguments),
    ).train()


def no_reward(completions, **_):
    return [0.0] * len(completions)


def during(peaks, phase, function, then):
    def wrapper(*args, **kwargs):
        peaks.enter(phase)
        result = function(*args, **kwargs)
        peaks.enter(then)
        return result

    return wrapper


def trace(folder):
    options = json.loads((folder / "options.json").read_text())
    os.environ.update(options["env"])
    tensors = HollowTensors()
    peaks = PhasePeaks(tensors)

    script = importlib.import_module(options["script"])
    generation, trainer = transformers.GenerationMixin, getattr(trl, options["trainer"])
    generate = generation.generate if options["generates"] else full_length_completions
    torch.backends.cuda.enable_flash_sdp(options["has_flash"])
    if Padding.of_this_process().math_rows:  # otherwise the batches are left as they come
        around(trainer, "train")(train_padded_as_planned)
    generation.generate = during(peaks, "generate", generate, then="score")
    scoring = next(name for name in ("_generate_and_score_completions", "_prepare_inputs") if hasattr(trainer, name))
    setattr(trainer, scoring, during(peaks, "score", getattr(trainer, scoring), None))
    trainer.compute_loss = during(peaks, "backward", trainer.compute_loss, then="backward")
    trainer.save_model = lambda *_, **__: None
    if transformers.__version__.startswith("4."):
        transformers.PreTrainedModel._initialize_weights = lambda *_: None  # it fails on weights that ZeRO-3 sharded
        # As the torch of its day did, when DeepSpeed drops the parameter group that LoRA leaves empty.
        torch.optim.lr_scheduler.zip = lambda *groups, **_: zip(*groups, strict=False)
    transformers.trainer.DEFAULT_CALLBACKS.append(peaks)

    *arguments, _ = script.make_parser().parse_args_and_config(
        ["--config", str(folder / "recipe.yaml")], return_remaining_strings=True
    )
    tensors.start()
    users_script(trainer, *arguments[:3]) if options["users_script"] else script.main(*arguments)
    (folder / "peaks.json").write_text(json.dumps(peaks.peak_bytes))


def main(folders):
    for module, patch in [*as_on_cuda.PATCHES.items(), *ranks.PATCHES.items()]:
        patch(importlib.import_module(module))
    torch.Tensor.cuda = lambda tensor: tensor
    host = psutil.virtual_memory()._replace(available=2**50)  # else `device_map="auto"` puts large models on disk
    psutil.virtual_memory = lambda: host
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()
    for folder in folders:
        if os.fork() == 0:  # accelerate's and DeepSpeed's state is global
            try:
                trace(Path(folder))
            except BaseException:
                Path(folder, "failure.txt").write_text(traceback.format_exc())
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
