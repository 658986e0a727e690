"""The `launch:` key: the launcher's own settings, which the training script never sees."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

StrategyName = Literal["ddp", "zero1", "zero2", "zero3", "fsdp2"]
Offload = Literal["none", "optimizer", "all"]
# `trl grpo` takes these from the top level of a recipe, and so do we.
TOP_LEVEL_KEYS = ("config_file", "num_processes", "num_machines")


class Launch(BaseModel):
    """The launcher's own settings. `None` means unset: an accelerate file or the planner decides."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    strategy: StrategyName | None = Field(None, description="How the model is sharded. Overrides config_file.")
    offload: Offload | None = Field(None, description="What is kept in host RAM instead of on the GPU.")
    config_file: str | None = Field(None, description="An accelerate file.")
    num_processes: int | None = Field(None, ge=1, description="Training ranks over all machines.")
    num_machines: int | None = Field(None, ge=1, description="Machines that train.")
    margin_gib: float | None = Field(None, ge=0, description="Memory kept free on each GPU.")
    reserve_gib: float | None = Field(None, ge=0, description="What your own code takes on each training GPU.")
    max_prompt_tokens: int | None = Field(None, ge=1, description="The longest prompt, where it cannot be measured.")
    mean_completion_tokens: int | None = Field(None, ge=1, description="For the time alone. Unset: half of the limit.")
    gpu_hour_price: float | None = Field(None, gt=0, description="What one GPU costs for an hour, in any currency.")
    script: str | None = Field(None, description="The training script, or `-m MODULE`. Unset: TRL's own.")
    server: dict[str, Any] | None = Field(None, description="Server mode: vLLM's own argument names.")
    deepspeed: dict[str, Any] | None = Field(None, description="Values laid over the DeepSpeed JSON that runs.")
    fsdp: dict[str, Any] | None = Field(None, description="Values laid over accelerate's fsdp_config that runs.")
    hang_timeout: float | None = Field(None, gt=0, description="Seconds without progress that count as a hang.")
    on_hang: Literal["warn", "stop"] | None = Field(None, description="What to do about a hang. Unset: warn.")
    on_no_learning: Literal["warn", "stop"] | None = Field(None, description="If nothing is learned. Unset: warn.")
    overwrite: bool | None = Field(None, description="Train into an output_dir that holds an earlier run's weights.")
    stop_timeout: float | None = Field(None, gt=0, description="Seconds to finish the step and save. Unset: 600.")
    rehearsal_timeout: float | None = Field(None, gt=0, description="Seconds that --rehearse may take. Unset: 300.")
    retries: int | None = Field(None, ge=0, description="New attempts after running out of memory. Unset: 0.")
