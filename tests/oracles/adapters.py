"""The plan's count of trainable parameters against PEFT's own model, built on the meta device."""

import warnings

from grpo_launch.estimate.memory.training.resident import residents_of
from tests.builders import make_job
from tests.model_configs import make_config, make_model
from tests.oracles.parameters import reference_model

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
FEW_LAYERS = {"num_hidden_layers": 4}
CASES = [
    ("qwen2.5-7b", {}),
    ("qwen2.5-7b", {"lora_target_modules": "all-linear", "use_dora": True}),
    ("qwen2.5-7b", {"lora_target_modules": r".*\.(q|v|down)_proj"}),
    ("qwen2.5-7b", {"lora_target_modules": ["embed_tokens", "q_proj"], "lora_modules_to_save": ["lm_head"]}),
    ("qwen2.5-0.5b", {"lora_modules_to_save": ["lm_head"]}),
    ("qwen2.5-0.5b", {"lora_modules_to_save": ["embed_tokens", "lm_head"]}),
    ("gpt2", {}),
    ("phi-4", {"lora_target_modules": PROJECTIONS}),
    ("qwen3-30b-a3b", {"lora_target_modules": PROJECTIONS}),
    ("qwen3-30b-a3b", {"lora_target_modules": "all-linear"}),
    ("mixtral-8x7b", {"lora_target_modules": "all-linear"}),
    ("deepseek-v2-lite", {"lora_target_modules": PROJECTIONS}),
    ("gpt-oss-20b", {"lora_target_modules": "all-linear"}),
    ("gpt-oss-20b", {"lora_target_modules": ["q_proj"], "lora_target_parameters": EXPERTS}),
    ("gemma-3-4b", {"lora_target_modules": ["q_proj", "v_proj"]}),
    ("qwen2.5-vl-7b", {"lora_target_modules": "all-linear"}),
]


def rows():
    """(name, planned, reference), in parameters."""
    return [(f"{name} {' '.join(map(str, keys.values()))}"[:60], *_counts(name, keys)) for name, keys in CASES]


def _counts(name, keys):
    import peft
    import torch

    changes = {} if name == "gpt2" else FEW_LAYERS
    job = make_job(use_peft=True, **keys)
    planned = residents_of(job, make_model(name, **changes), ()).policy.weights.trainable_elements

    options = {key.removeprefix("lora_"): value for key, value in keys.items()}
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(reference_model(make_config(name, **changes)), peft.LoraConfig(r=16, **options))
    return planned, sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
