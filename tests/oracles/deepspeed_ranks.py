"""torchrun ... deepspeed_ranks.py FOLDER...: trains on each folder's recipe, and counts a rank's tensors."""

import gc
import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from trl import GRPOTrainer
from trl.scripts import grpo


def live_bytes():
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(folder):
    """Around the last optimizer step, less what earlier runs in this process left behind."""
    step, counts, before = deepspeed.DeepSpeedEngine.step, {}, live_bytes()

    def counted_step(engine, *args, **kwargs):
        counts["with gradients"] = live_bytes() - before
        step(engine, *args, **kwargs)
        counts["between steps"] = live_bytes() - before

    deepspeed.DeepSpeedEngine.step = counted_step
    *arguments, _ = grpo.make_parser().parse_args_and_config(
        ["--config", str(folder / "recipe.yaml")], return_remaining_strings=True
    )
    grpo.main(*arguments)
    deepspeed.DeepSpeedEngine.step = step
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(counts))


if __name__ == "__main__":
    finished = []  # kept alive, so that nothing of an earlier run is freed during a later one
    GRPOTrainer.save_model = lambda trainer, *_, **__: finished.append(trainer)
    torch.distributed.destroy_process_group = lambda *_: None  # the next run needs it
    gc.freeze()
    for name in sys.argv[1:]:
        measure(Path(name))
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
