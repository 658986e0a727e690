import pytest

from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.estimate.memory.training.sdpa import SdpaPath
from grpo_launch.upstream.hardware import sdpa_kernels
from tests.builders import make_job, make_stack
from tests.model_configs import make_model

T4, A100, H100 = (7, 5), (8, 0), (9, 0)
GROUPS_OF_4 = {"dtype": "bfloat16", "num_generations": 4, "per_device_train_batch_size": 4}
LONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
FLOAT32 = {"dtype": "float32", "bf16": False}


def path_of(gpus, keys=None, model="qwen2.5-0.5b", **releases):
    job = make_job(make_stack(**{"torch": "2.13.0", **releases}), **GROUPS_OF_4 | (keys or {}))
    return trainer_memory(job, make_model(model), (), 256, 1024, kernels=sdpa_kernels(gpus)).sdpa_path


@pytest.mark.parametrize(
    ("gpus", "keys", "path"),
    [
        ([T4], {}, SdpaPath.MATH),
        ([A100, T4], {}, SdpaPath.MATH),
        ([A100], FLOAT32, SdpaPath.MATH),
        ([A100], {}, SdpaPath.MASKED),
        ([None], {}, SdpaPath.MASKED),
        ([T4], {"per_device_train_batch_size": 8}, SdpaPath.MASKED),  # two prompts
        ([T4], {"mask_truncated_completions": True}, SdpaPath.MASKED),
        ([T4], {"mask_truncated_completions": True, **LONE}, SdpaPath.MATH),
        ([T4], {"attn_implementation": "eager"}, SdpaPath.MASKED),
        ([], {"use_cpu": True, **FLOAT32}, SdpaPath.MASKED),
        ([A100], LONE, SdpaPath.CAUSAL),
        ([A100], LONE | {"gradient_accumulation_steps": 8}, SdpaPath.MASKED),  # beside a longer prompt
        ([H100], LONE, SdpaPath.MASKED),  # padded to a multiple
    ],
)
def test_the_path_follows_the_gpu_and_the_batch(gpus, keys, path):
    assert path_of(gpus, keys) is path


@pytest.mark.parametrize(
    "change", [{"torch": "2.14.0"}, {"transformers": "4.53.3", "trl": "0.19.1"}, {"model": "llama-2-7b"}], ids=str
)
def test_math_is_only_for_shared_keys_on_some_releases(change):
    assert path_of([T4], **change) is SdpaPath.MASKED
