"""python -m tests.oracles.trace FOLDER...: runs TRL's GRPO script on each folder's recipe, and writes its peaks."""

import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import transformers
import trl
from trl.scripts import grpo

from tests.oracles.trace import as_on_cuda
from tests.oracles.trace.fake_tensors import FakeTensors

ORDINARY_TOKEN = 67  # "a", which a reward model reads back as one token
SLOW_IMPORTS = ("trl.trainer.grpo_trainer", "trl.rewards", "deepspeed", "torch._dynamo")  # once, before the forks


class PhasePeaks(transformers.TrainerCallback):
    """The peak of each phase of the second step, when the optimizer's states exist."""

    def __init__(self, tensors):
        self.tensors, self.peaks, self.phase = tensors, {}, None

    def enter(self, phase):
        self.tensors.note_peak()
        if self.phase:
            self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), self.tensors.peak_bytes)
        self.phase, self.tensors.peak_bytes = phase, 0

    def during(self, phase, function, then):
        def wrapper(*args, **kwargs):
            self.enter(phase)
            result = function(*args, **kwargs)
            self.enter(then)
            return result

        return wrapper

    def on_step_begin(self, args, state, control, **_):
        gc.collect()
        self.enter(None)
        self.peaks.clear()

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.enter("optimizer_step")

    def on_step_end(self, args, state, control, **_):
        self.enter(None)


def full_length_completions(model, input_ids, generation_config, **_):
    """In place of `generate`, where vLLM would do that work."""
    completions = input_ids.new_full((len(input_ids), generation_config.max_new_tokens), ORDINARY_TOKEN)
    return torch.cat([input_ids, completions], dim=1)


def trace(folder):
    options = json.loads((folder / "options.json").read_text())
    os.environ.update(options["env"])
    if "WORLD_SIZE" in options["env"]:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=int(os.environ["WORLD_SIZE"]))
        torch.distributed.init_process_group = lambda *_, **__: None

    tensors = FakeTensors()
    peaks = PhasePeaks(tensors)
    resize = torch.UntypedStorage.resize_  # FSDP frees and restores tensors this way, past the dispatcher
    torch.UntypedStorage.resize_ = lambda storage, size: (resize(storage, size), tensors.count(storage))[0]

    generation, trainer = transformers.GenerationMixin, trl.GRPOTrainer
    generate = generation.generate if options["generates"] else full_length_completions
    generation.generate = peaks.during("generate", generate, then="score")
    trainer._generate_and_score_completions = peaks.during("score", trainer._generate_and_score_completions, None)
    trainer.compute_loss = peaks.during("backward", trainer.compute_loss, then="backward")
    trainer.save_model = lambda *_, **__: None
    transformers.trainer.DEFAULT_CALLBACKS.append(peaks)

    *arguments, _ = grpo.make_parser().parse_args_and_config(
        ["--config", str(folder / "recipe.yaml")], return_remaining_strings=True
    )
    with tensors:
        grpo.main(*arguments)
    (folder / "peaks.json").write_text(json.dumps(peaks.peaks))


def main(folders):
    as_on_cuda.install()
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()
    failed = False
    for folder in folders:
        if os.fork() == 0:  # accelerate's and DeepSpeed's state is global
            try:
                trace(Path(folder))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        failed |= os.wait()[1] != 0
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
