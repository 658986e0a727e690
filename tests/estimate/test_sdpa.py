from dataclasses import replace

import pytest

from grpo_launch.estimate.memory.lengths import lengths_of
from grpo_launch.estimate.memory.trainer_cache import remembered_trainer_memory
from grpo_launch.facts.text import Data, Split, Text
from grpo_launch.planner.planning import make_plan
from grpo_launch.upstream.hardware import sdpa_kernels
from tests.builders import make_job, make_stack
from tests.model_configs import make_model
from tests.planning import make_facts, problems

T4, A100, H100 = (7, 5), (8, 0), (9, 0)
ONE_GROUP = {
    "dtype": "bfloat16",
    "use_vllm": False,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 1024,
}
FOUR_GROUPS = {"per_device_train_batch_size": 16}
LONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
FLOAT32 = {"dtype": "float32", "bf16": False}
MASKS_TRUNCATED = {"mask_truncated_completions": True}
EVERY_PASS = {"generate", "score", "backward"}
VARIED = dict.fromkeys(range(20, 220), 1)  # prompts by their tokens


def job_of(keys, **releases):
    return make_job(make_stack(**{"torch": "2.13.0", **releases}), **ONE_GROUP | keys)


def text_of(prompts):
    train = Split("train", sum(prompts.values()), (), prompts_by_tokens=prompts)
    return Text.of(None, Data("d", None, ("train",), train), None)


def memory_of(gpus, keys, model="qwen2.5-0.5b", prompts=VARIED, **releases):
    job, model = job_of(keys, **releases), make_model(model)
    return remembered_trainer_memory(job, model, (), lengths_of(job, model, text_of(prompts)), sdpa_kernels(gpus))


@pytest.mark.parametrize(
    ("gpus", "keys", "phases"),
    [
        ([T4], {}, EVERY_PASS),
        ([A100, T4], {}, EVERY_PASS),
        ([A100], FLOAT32, EVERY_PASS),
        ([A100], {}, set()),
        ([None], {}, set()),
        ([T4], FOUR_GROUPS, set()),
        ([T4], {"gradient_accumulation_steps": 4}, {"score", "backward"}),
        ([T4], MASKS_TRUNCATED, {"generate"}),
        ([T4], MASKS_TRUNCATED | LONE, EVERY_PASS),
        ([T4], {"pad_to_multiple_of": 64}, EVERY_PASS),  # some prompts are as long as one
        ([T4], {"pad_to_multiple_of": 100}, {"generate"}),  # but no completion is
        ([T4], {"pad_to_multiple_of": 256}, set()),
        ([T4], {"attn_implementation": "eager"}, set()),
        ([], {"use_cpu": True, **FLOAT32}, set()),
    ],
)
def test_the_math_kernel_follows_the_gpu_and_the_batch(gpus, keys, phases):
    assert memory_of(gpus, keys).math_phases == phases


@pytest.mark.parametrize(
    "change", [{"torch": "2.14.0"}, {"transformers": "4.53.3", "trl": "0.19.1"}, {"model": "llama-2-7b"}], ids=str
)
def test_it_is_only_for_shared_keys_on_some_releases(change):
    assert not memory_of([T4], {}, **change).math_phases


@pytest.mark.parametrize("prompts", [{43: 256}, {43: 167, 42: 82, 41: 7}])
def test_templated_prompts_leave_several_groups_unpadded(prompts):
    assert memory_of([T4], FOUR_GROUPS, prompts=prompts).math_phases == EVERY_PASS


def test_so_do_truncated_ones():
    keys = FOUR_GROUPS | {"max_prompt_length": 64}
    assert memory_of([T4], keys, trl="0.24.0", transformers="4.57.6").math_phases == EVERY_PASS


@pytest.mark.parametrize(
    ("gpu", "keys", "is_unpadded"),
    [
        (A100, LONE, True),
        (A100, LONE | {"gradient_accumulation_steps": 8}, False),  # beside a longer prompt
        (H100, LONE, False),  # padded to a multiple
    ],
)
def test_a_lone_sequence_of_a_ranks_only_prompt_needs_no_mask(gpu, keys, is_unpadded):
    assert memory_of([gpu], keys).padding.spares_training == is_unpadded


def test_a_refusal_names_the_kernel_and_the_release_that_avoids_it():
    facts = replace(make_facts("qwen2.5-0.5b", gpus="1xT4"), text=text_of(VARIED))
    keys = {"max_completion_length": 16384, "dtype": "float16", "bf16": False, "use_peft": True}
    assert "torch 2.14 or later" in problems(make_plan(job_of(keys), facts))["out-of-memory"].notes[-1]
    assert "out-of-memory" not in problems(make_plan(job_of(keys, torch="2.14.0"), facts))
