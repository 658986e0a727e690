"""The keys that the planner reasons about, typed, with the release's defaults filled in."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Upstream's names. A default here stands only for a key that the release lacks: it is what that release does."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())

    model_name_or_path: str | None = None
    model_revision: str | None = None
    model_init_kwargs: dict[str, Any] | None = None
    attn_implementation: str | None = None
    bf16: bool = False
    fp16: bool = False
    use_cpu: bool = False
    output_dir: str | None = None

    use_peft: bool = False
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    gradient_checkpointing: bool = False
    beta: float = 0.0
    loss_type: str = "grpo"

    per_device_train_batch_size: int = 8
    per_device_eval_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    steps_per_generation: int | None = None
    generation_batch_size: int | None = None
    num_generations: int = 8
    num_generations_eval: int | None = None
    num_iterations: int = 1
    eval_strategy: str = "no"
    max_steps: int = -1

    max_prompt_length: int | None = None
    max_completion_length: int | None = None

    use_vllm: bool = False
    vllm_mode: str | None = None
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_gpu_memory_utilization: float | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_enable_sleep_mode: bool = False
    vllm_max_model_len: int | None = None
    vllm_max_model_length: int | None = None

    @property
    def evaluates(self) -> bool:
        return self.eval_strategy != "no"
