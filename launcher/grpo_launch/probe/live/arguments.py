"""What `GRPOTrainer` is about to be given."""

from typing import Any

from grpo_launch.frozen import frozen


@frozen
class TrainerArguments:
    """By `GRPOTrainer`'s own names. They are only duck-typed, so that nothing here imports torch."""

    model: Any  # a name, a model or a PEFT model
    args: Any  # a GRPOConfig
    reward_funcs: Any = None
    train_dataset: Any = None
    eval_dataset: Any = None
    processing_class: Any = None
    peft_config: Any = None
    quantization_config: Any = None
    rollout_func: Any = None
    environment_factory: Any = None

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else str(getattr(self.model.config, "_name_or_path", ""))

    @property
    def loading_arguments(self) -> dict[str, Any]:
        """What TRL will pass to `from_pretrained`, for a model given by name."""
        return dict(self.args.model_init_kwargs or {}) if isinstance(self.model, str) else {}

    @property
    def has_own_rollouts(self) -> bool:
        return self.rollout_func is not None or self.environment_factory is not None

    @property
    def rewards(self) -> list[Any]:
        return self.reward_funcs if isinstance(self.reward_funcs, list) else [self.reward_funcs]
