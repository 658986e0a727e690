"""The formulas against peaks that `make accuracy` traced, each for a term that the smaller traces do not show."""

import pytest

from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.facts.images import Image, RowImages, Size
from grpo_launch.units import GIB
from grpo_launch.upstream.trainers import GRPO, RLOO
from tests.builders import make_stack
from tests.model_configs import make_model
from tests.oracles.trainer_settings import (
    EAGER,
    FLASH,
    FLOAT32,
    LORA,
    LORA_EVERYWHERE,
    NO_CHECKPOINTING,
    REFERENCE,
    batch,
    sharded,
)
from tests.oracles.trainer_trace import AMPERE_KERNELS, RECIPE, TURING_KERNELS

NEW_GRPO, NEW_RLOO = (make_stack(torch="2.13.0").training_with(trainer) for trainer in (GRPO, RLOO))
OLD_RLOO = make_stack(trl="0.24.0", transformers="4.57.6", accelerate="1.11.0").training_with(RLOO)
QV = LORA | {"lora_target_modules": ["q_proj", "v_proj"]}
SEVEN = LORA_EVERYWHERE | {"lora_r": 64, "lora_dropout": 0.0}
ALL_LINEAR = LORA | {"lora_target_modules": "all-linear", "lora_r": 32}
UNMIXED = {"bf16": False}
ADAFACTOR = {"optim": "adafactor"}
TWICE = {"num_iterations": 2}
SAVES_THE_ENDS = {"lora_modules_to_save": ["embed_tokens", "lm_head"]}
SECOND_SHARD = {
    "launch": sharded("zero3")["launch"] | {"deepspeed": {"zero_optimization": {"zero_hpz_partition_size": 2}}}
}
GEMMAS_IMAGE = Image(Size(640, 480), 258, Size(896, 896))
SQUARE = Image(Size(448, 448), 256, Size(448, 448))
WIDE = Image(Size(1280, 720), 880, Size(1280, 704))


def case(term, stack, model, prompt_tokens, keys, score_gib, step_gib, images=(), rewards=(), kernels=AMPERE_KERNELS):
    """`step_gib` is the peak of the backward pass and the optimizer's step, which DeepSpeed takes within it."""
    job = Job({**RECIPE, "beta": 0.0, **keys}, stack, Script("train.py", False, stack.trainer))
    return pytest.param(job, model, rewards, prompt_tokens, images, kernels, [score_gib, step_gib], id=term)


# fmt: off
CASES = [
    case("ZeRO-3 prefetches only the layers to come", NEW_RLOO, "qwen2.5-3b", 512,
         FLOAT32 | FLASH | ADAFACTOR | SEVEN | batch(4, 2048) | sharded("zero3", 4), 3.36, 5.68),
    case("ZeRO-3 holds no head during the loss", OLD_RLOO, "qwen3-0.6b", 200,
         FLASH | REFERENCE | batch(2, 4096) | sharded("zero3", 2), 9.64, 10.27),
    case("ZeRO-3 remembers what it releases", OLD_RLOO, "qwen2.5-1.5b", 200,
         FLOAT32 | FLASH | QV | batch(4, 1024, 4) | sharded("zero3"), 4.73, 5.26),
    case("ZeRO-3 keeps weights for a backward pass that never comes", NEW_RLOO, "qwen2.5-vl-7b", 64,
         FLOAT32 | FLASH | batch(2, 4096, 2) | sharded("zero3"), 20.02, 24.15),
    case("those stay beside the other models", NEW_RLOO, "qwen2.5-0.5b", 200,
         NO_CHECKPOINTING | REFERENCE | batch(4, 512, 2) | sharded("zero3", 2), 6.61, 10.38, rewards=["qwen2.5-0.5b"]),
    case("ZeRO-3 keeps recomputed weights", OLD_RLOO, "qwen2.5-3b", 64,
         UNMIXED | REFERENCE | QV | batch(8, 256) | sharded("zero3", 2), 11.86, 17.34),
    case("ZeRO-3 gathers float32 adapters", OLD_RLOO, "smollm2-135m", 512,
         REFERENCE | ALL_LINEAR | batch(4, 256, 2) | sharded("zero3"), 0.53, 0.44),
    case("ZeRO-3 prefetches the embedding only in the first layers", NEW_GRPO, "qwen2-vl-7b", 322,
         EAGER | REFERENCE | QV | batch(8, 1024, 4) | sharded("zero3", 2), 14.15, 19.36, [SQUARE]),
    case("ZeRO-3 reduces no tied head early", NEW_GRPO, "gemma-3-4b", 1259,
         EAGER | batch(4, 256) | sharded("zero3"), 8.10, 28.31, [GEMMAS_IMAGE]),
    case("ZeRO-2 sums float32 gradients in place", OLD_RLOO, "llama-3.1-8b", 512,
         UNMIXED | EAGER | TWICE | batch(2, 256, 4) | sharded("zero2", 4), 37.95, 50.14),
    case("float32 pixels without mixed precision", NEW_GRPO, "qwen3-vl-2b", 1394,
         UNMIXED | REFERENCE | TWICE | QV | batch(2, 512, 4) | sharded("zero2", 4), 4.62, 5.10, [WIDE]),
    case("ZeRO-1 with float32 adapters", NEW_GRPO, "qwen2.5-vl-3b", 322,
         UNMIXED | EAGER | SEVEN | batch(4, 512, 2) | sharded("zero1", 2), 8.49, 10.87, [SQUARE]),
    case("FSDP2 gathers its root again", OLD_RLOO, "qwen2.5-1.5b", 1000,
         FLOAT32 | EAGER | TWICE | ALL_LINEAR | batch(2, 512) | sharded("fsdp2", 2), 4.27, 4.88),
    case("FSDP2 keeps no states for an unused tower", NEW_RLOO, "qwen3.5-2b", 64,
         FLASH | REFERENCE | batch(8, 1024) | sharded("fsdp2", 2), 23.48, 20.56),
    case("FSDP2 under autocast", NEW_GRPO, "qwen3.5-2b", 1394,
         NO_CHECKPOINTING | ALL_LINEAR | batch(1, 1024, 4) | sharded("fsdp2"), None, 20.97, [WIDE]),
    case("an adapter's copies of its input", NEW_RLOO, "phi-4", 1000, ALL_LINEAR | batch(8, 1024, 4), 33.89, 43.08),
    case("autocast's copies of adapters", NEW_RLOO, "qwen3-0.6b", 200,
         NO_CHECKPOINTING | TWICE | SEVEN | batch(4, 512), 1.77, 7.59),
    case("nothing is saved before the first adapter", NEW_RLOO, "qwen3.5-2b", 1000,
         FLASH | NO_CHECKPOINTING | REFERENCE | SEVEN | batch(1, 4096, 2), 5.29, 31.17),
    case("the delta rule in float32", NEW_RLOO, "qwen3.5-2b", 512,
         FLOAT32 | UNMIXED | FLASH | NO_CHECKPOINTING | REFERENCE | TWICE | batch(1, 4096, 2) | sharded("zero1"),
         20.27, 66.63),
    case("autocast's copies are gone when logits are converted", OLD_RLOO, "gemma-3-1b", 200,
         FLOAT32 | FLASH | NO_CHECKPOINTING | batch(4, 512, 2), 16.18, 31.15),
    case("autocast lowers a float32 head", make_stack(trl="1.7.1"), "llama-3.2-1b", 1000,
         NO_CHECKPOINTING | REFERENCE | TWICE | {"cast_lm_head_to_fp32": True} | batch(2, 512, 2), 12.41, 21.75),
    case("FSDP2 holds three layers between two", NEW_GRPO, "mixtral-8x7b", 256,
         QV | batch(2, 256, 2) | sharded("fsdp2"), None, 19.26),
    case("ZeRO-3 gathers saved experts again", NEW_GRPO, "mixtral-8x7b", 256,
         QV | NO_CHECKPOINTING | batch(2, 256, 2) | sharded("zero3"), None, 109.41),
    case("ZeRO-3 gathers a trained head with its original", NEW_GRPO, "qwen2.5-7b", 256,
         LORA | REFERENCE | SAVES_THE_ENDS | batch(2, 256, 2) | sharded("zero3"), 7.90, 9.16),
    case("ZeRO++ keeps a second shard", NEW_GRPO, "qwen2.5-7b", 256, batch(2, 256, 2) | SECOND_SHARD, None, 26.6),
    case("a buffer is gone before its experts run", NEW_RLOO, "mixtral-8x7b", 512,
         FLOAT32 | REFERENCE | SEVEN | batch(8, 1024, 4) | sharded("zero3"), None, 22.40),
    case("a lone sequence needs no mask", NEW_RLOO, "granite-3.3-8b", 200,
         NO_CHECKPOINTING | ALL_LINEAR | batch(1, 4096, 2), None, 56.28),
    case("DeepSpeed casts a float32 head back", NEW_GRPO, "qwen3-8b", 1500,
         FLOAT32 | {"cast_lm_head_to_fp32": True} | batch(4, 256, 4) | sharded("zero3"), None, 23.22),
    case("ZeRO-3 prefetches for a reference only before the first step", NEW_GRPO, "llama-2-7b", 1024,
         REFERENCE | SEVEN | batch(1, 1024, 2) | sharded("zero3"), 3.87, 3.43),
    case("the head's backward pass holds two casts", NEW_GRPO, "qwen2.5-7b", 200,
         FLASH | REFERENCE | TWICE | QV | {"cast_lm_head_to_fp32": True} | batch(1, 512, 4) | sharded("zero2", 4),
         15.65, 16.23, rewards=["qwen2.5-0.5b"]),
    case("FSDP2 converts the embedding's reduced shard", NEW_GRPO, "gemma-3-1b", 64,
         batch(2, 64) | sharded("fsdp2", 2), None, 8.86),
    case("DoRA copies no weight of the adapter's own dtype", NEW_GRPO, "qwen2.5-1.5b", 256,
         LORA_EVERYWHERE | {"use_dora": True} | NO_CHECKPOINTING | batch(2, 256, 2) | sharded("zero2", 2), None, 9.33),
    case("ZeRO-3 keeps the experts' adapters in their place", NEW_GRPO, "qwen3-30b-a3b", 256,
         SEVEN | NO_CHECKPOINTING | batch(2, 256, 2) | sharded("zero3"), None, 87.14),
    case("the math kernel in float32", NEW_GRPO, "qwen3-1.7b", 256,
         FLOAT32 | UNMIXED | LORA | NO_CHECKPOINTING | REFERENCE | batch(1, 4096, 2), 9.04, 57.80),
    case("the math kernel before Ampere", NEW_GRPO, "qwen2.5-1.5b", 256,
         LORA | REFERENCE | {"num_generations": 4} | batch(4, 2048, 2), 5.16, 7.76, kernels=TURING_KERNELS),
    case("sliding layers keep their mask beside the math kernel", NEW_GRPO, "gemma-3-1b", 256,
         FLOAT32 | UNMIXED | REFERENCE | batch(2, 4096, 2), 16.41, 23.25),
]
# fmt: on


@pytest.mark.parametrize(("job", "model", "rewards", "prompt_tokens", "images", "kernels", "traced_gib"), CASES)
def test_the_plan_is_within_3_percent_over_and_1_under(job, model, rewards, prompt_tokens, images, kernels, traced_gib):
    sizes = prompt_tokens, job.settings.max_completion_length, (RowImages(1, tuple(images)),) * bool(images)
    memory = trainer_memory(job, make_model(model), tuple(map(make_model, rewards)), *sizes, kernels=kernels)
    score, *step = (sum(memory.phases[phase].values()) / GIB for phase in ("score", "backward", "optimizer_step"))
    ratios = [planned / traced for planned, traced in zip((score, max(step)), traced_gib, strict=True) if traced]
    assert ratios == pytest.approx([1.01] * len(ratios), abs=0.02)
