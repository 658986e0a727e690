"""What a trainer is about to be given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from grpo_launch.config.script import LOSS_METHODS, OPTIMIZER_METHODS, UNNAMED
from grpo_launch.upstream.optimizers import NAMES_OF_TORCHS_CLASSES
from grpo_launch.upstream.trainers import Trainer, trainer_of_config

_UPSTREAMS_TRAINERS = ("trl.trainer.", "transformers.")  # not trl.experimental, whose trainers have other losses


@dataclass(frozen=True)
class TrainerArguments:
    """By the trainer's own names. They are only duck-typed, so that nothing here imports torch."""

    model: Any  # a name, a model or a PEFT model
    args: Any  # its config
    reward_funcs: Any = None
    train_dataset: Any = None
    eval_dataset: Any = None
    processing_class: Any = None
    peft_config: Any = None
    quantization_config: Any = None
    tools: Any = None
    rollout_func: Any = None
    environment_factory: Any = None
    optimizers: Any = None  # an optimizer and a scheduler, either of which may be None
    trainer_class: type | None = None

    @property
    def own_optimizer(self) -> str | None:
        """By the name that `optim` has for it, or else by its class."""
        if self._replaces_any(OPTIMIZER_METHODS):
            return UNNAMED
        if not self.optimizers or self.optimizers[0] is None:
            return None
        name = f"{type(self.optimizers[0]).__module__}.{type(self.optimizers[0]).__name__}"
        return NAMES_OF_TORCHS_CLASSES.get(name, name)

    @property
    def has_own_loss(self) -> bool:
        return self._replaces_any(LOSS_METHODS)

    def _replaces_any(self, names: frozenset[str]) -> bool:
        """In a subclass, or by patching TRL's class."""
        methods = filter(None, (getattr(self.trainer_class, name, None) for name in names))
        return any(not str(method.__module__).startswith(_UPSTREAMS_TRAINERS) for method in methods)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "TrainerArguments":
        """Those that bear on a plan."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def trainer(self) -> Trainer:
        return trainer_of_config(self.args)

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else str(getattr(self.model.config, "_name_or_path", ""))

    @property
    def loading_arguments(self) -> dict[str, Any]:
        """What TRL will pass to `from_pretrained`, for a model given by name."""
        return dict(self.args.model_init_kwargs or {}) if isinstance(self.model, str) else {}

    @property
    def model_checkpoints(self) -> bool:
        """Whether a loaded model has gradient checkpointing on already."""
        if isinstance(self.model, str):
            return False
        return any(getattr(layer, "gradient_checkpointing", False) for layer in self.model.modules())

    @property
    def reward_models(self) -> list[Any]:
        rewards = self.reward_funcs if isinstance(self.reward_funcs, list) else [self.reward_funcs]
        return [each for each in rewards if isinstance(each, str) or hasattr(each, "save_pretrained")]

    @property
    def frozen_share(self) -> float:
        """Of a loaded model's weights, unless it is adapters that freeze them."""
        if isinstance(self.model, str) or self.peft_config or hasattr(self.model, "peft_config"):
            return 0.0
        # ZeRO-3 leaves a weight empty, and notes its size.
        sizes = [(getattr(each, "ds_numel", each.numel()), each.requires_grad) for each in self.model.parameters()]
        return float(sum(size for size, is_trained in sizes if not is_trained) / sum(size for size, _ in sizes))
