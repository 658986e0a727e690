"""The numbers that the trainer, torch's Adam and DataLoader, and vLLM's SamplingParams can work with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    excludes_low: bool = False
    excludes_high: bool = False
    only_with: str | None = None  # a switch without which the key is not read

    def __contains__(self, value: float) -> bool:
        at_an_open_end = (self.excludes_low and value == self.low) or (self.excludes_high and value == self.high)
        return self.low <= value <= self.high and not at_an_open_end

    def __str__(self) -> str:
        lower = f"above {self.low}" if self.excludes_low else f"at least {self.low}"
        return (
            lower
            if self.high == math.inf
            else f"{lower} and {'below' if self.excludes_high else 'at most'} {self.high}"
        )


_COUNTS = (
    "generation_batch_size", "gradient_accumulation_steps", "max_completion_length", "max_prompt_length",
    "num_generations_eval", "num_iterations", "per_device_eval_batch_size", "per_device_train_batch_size",
    "steps_per_generation", "torch_empty_cache_steps",
)  # fmt: skip
_AMOUNTS = (
    "adam_epsilon", "beta", "dataloader_num_workers", "epsilon", "epsilon_high", "eval_steps", "learning_rate",
    "logging_steps", "num_train_epochs", "save_steps", "warmup_steps", "weight_decay",
)  # fmt: skip
RANGES: Mapping[str, Range] = {
    **dict.fromkeys(_COUNTS, Range(1)),
    **dict.fromkeys(_AMOUNTS, Range(0)),
    **dict.fromkeys(("min_p", "top_entropy_quantile", "warmup_ratio"), Range(0, 1)),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), Range(0, 1, excludes_high=True)),
    **dict.fromkeys(("repetition_penalty", "temperature"), Range(0, excludes_low=True)),
    **dict.fromkeys(("vllm_group_port", "vllm_server_port"), Range(1, 65535, only_with="use_vllm")),
    **dict.fromkeys(("vllm_max_model_len", "vllm_max_model_length"), Range(1, only_with="use_vllm")),
    "lora_dropout": Range(0, 1, only_with="use_peft"),
    "lora_r": Range(1, only_with="use_peft"),
    "ref_model_mixup_alpha": Range(0, 1, only_with="sync_ref_model"),
    "ref_model_sync_steps": Range(1, only_with="sync_ref_model"),
    "seed": Range(0, 2**32 - 1),
    "top_k": Range(-1),
    "top_p": Range(0, 1, excludes_low=True),
    "vllm_gpu_memory_utilization": Range(0, 1, excludes_low=True, only_with="use_vllm"),
    "vllm_tensor_parallel_size": Range(1, only_with="use_vllm"),
}


def is_out_of_range(name: str, value: object) -> bool:
    return name in RANGES and isinstance(value, int | float) and value not in RANGES[name]
