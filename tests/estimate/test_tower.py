"""Peaks with images, against traces on hollow tensors."""

import pytest

from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.facts.images import Image, RowImages, Size
from grpo_launch.units import GIB
from tests.builders import make_stack
from tests.model_configs import make_model

SHARED = {"dtype": "bfloat16", "bf16": True, "beta": 0.04, "gradient_accumulation_steps": 2, "num_generations": 2}
LORA = {"use_peft": True, "attn_implementation": "eager", "lora_target_modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize(
    ("keys", "tiles", "text_tokens", "completion_tokens", "score_gib", "backward_gib"),
    [
        ({**LORA, "per_device_train_batch_size": 2}, [(640, 480)], 1002, 1024, 5.85, 7.37),
        ({"dtype": "float32", "per_device_train_batch_size": 4}, [(512, 288), (288, 704)], 204, 256, 35.46, 44.54),
    ],
)
def test_the_peaks_are_the_counted_ones(keys, tiles, text_tokens, completion_tokens, score_gib, backward_gib):
    row = RowImages(1, tuple(Image(Size(*tile), tile[0] * tile[1] // 32**2, Size(*tile)) for tile in tiles))
    job = Job({**SHARED, "gradient_checkpointing": True, **keys}, make_stack(), Script("train.py", is_module=False))
    memory = trainer_memory(job, make_model("qwen3-vl-2b"), (), text_tokens + row.tokens, completion_tokens, (row,))
    planned = [sum(memory.phases[phase].values()) / GIB for phase in ("score", "backward")]
    assert planned == pytest.approx([score_gib, backward_gib], rel=0.01)


@pytest.mark.parametrize(("trl", "sequences"), [("1.20.0", 64), ("1.21.0", 4)])
def test_whose_pixels_are_on_the_gpu(trl, sequences):
    size = Size(640, 480)
    row = RowImages(1, (Image(size, 300, size),))
    keys = {**SHARED, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 16}
    memory = trainer_memory(Job(keys, make_stack(trl=trl)), make_model("qwen3-vl-2b"), (), 400, 256, (row,))
    frames, channels, float32 = 2, 3, 4
    assert memory.phases["backward"]["pixels"] == sequences * 640 * 480 * frames * channels * float32
