"""The trainers of TRL's that are planned and checked. Their classes and modules are named here and nowhere else.

Where one of them got a behaviour in another release, or never, its `VersionRange` says so with `but` or `only`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The phase that each method stands for. What a release does not have is passed over.
_PHASES = {
    "_generate_and_score_completions": "score",
    "_generate": "generate",
    "_calculate_rewards": "reward",
    "_move_model_to_vllm": "weight_sync",
}
_DATA_METHODS = ("get_train_dataloader", "_prepare_inputs", "_generate_and_score_completions", "_calculate_rewards")


@dataclass(frozen=True)
class Trainer:
    name: str  # in lower case, it is the subcommand of `trl`
    since: str  # the first release of TRL that has it
    class_name: str
    module: str
    config_name: str  # its keys are those of this dataclass and of `script_arguments_name`, in tables/
    config_module: str
    script_arguments_name: str
    script_module: str
    only_loss: str | None = None  # None: loss_type chooses it
    always_scores_first: bool = False  # it takes the old log-probabilities even of a batch that is on policy
    phases: Mapping[str, str] = field(default_factory=_PHASES.copy, compare=False)
    # A subclass that replaces one of these may make its prompts, or call its rewards, in a way of its own.
    data_methods: tuple[str, ...] = _DATA_METHODS


GRPO = Trainer(
    "GRPO",
    since="0.14",
    class_name="GRPOTrainer",
    module="trl.trainer.grpo_trainer",
    config_name="GRPOConfig",
    config_module="trl.trainer.grpo_config",
    script_arguments_name="GRPOScriptArguments",
    script_module="trl.scripts.grpo",
)
RLOO = Trainer(
    "RLOO",
    since="0.22",  # the class of that name in earlier releases is another trainer, built like PPO's
    class_name="RLOOTrainer",
    module="trl.trainer.rloo_trainer",
    config_name="RLOOConfig",
    config_module="trl.trainer.rloo_config",
    script_arguments_name="RLOOScriptArguments",
    script_module="trl.scripts.rloo",
    only_loss="rloo",
    always_scores_first=True,
)
TRAINERS = (GRPO, RLOO)

# Patterns for what a traceback shows.
ANY_NAME = f"(?:{'|'.join(trainer.name for trainer in TRAINERS)})"
TRAINER_FILE = rf"{ANY_NAME.lower()}_trainer\.py"
CONFIG_FILE = rf"{ANY_NAME.lower()}_config\.py"


def trainer_of_config(config: object) -> Trainer:
    """By the names of its classes, so that nothing is imported."""
    names = {base.__name__ for base in type(config).__mro__}
    return next((trainer for trainer in TRAINERS if trainer.config_name in names), GRPO)


def file_of(module: str) -> str:
    """Its path in the wheel."""
    return f"{module.replace('.', '/')}.py"
