"""The program that trains, and what reading its source tells about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.findings import Dependency
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.trainers import GRPO, TRAINERS, Trainer

# A trainer that replaces one of these methods has a loss, or an optimizer, that the recipe does not name.
LOSS_METHODS = frozenset({"compute_loss", "_compute_loss", "compute_liger_loss"})
OPTIMIZER_METHODS = frozenset({"create_optimizer", "create_optimizer_and_scheduler"})
UNNAMED = "of the script"  # in the place of such an optimizer's or loss's name


@dataclass(frozen=True)
class MissingImport:
    """Something that a script is sure to import from TRL, and that the release lacks."""

    place: str
    module: str
    name: str | None  # None: the module itself


@dataclass(frozen=True)
class Rollouts:
    """How its completions come about, where that is more than one turn of TRL's own generation."""

    has_tools: bool = False
    has_environment: bool = False
    is_custom: bool = False  # a rollout_func takes the place of TRL's generation
    tool_names: tuple[str, ...] = ()  # those that can be seen, an environment's methods included

    @property
    def calls_tools(self) -> bool:
        return self.has_tools or self.has_environment


@dataclass(frozen=True)
class Script:
    target: str = GRPO.script_module  # a path, or a module name
    is_module: bool = True
    trainer: Trainer = GRPO
    other_trainer: str | None = None  # the class that it builds, if that is none of those that are described
    # The keys that it declares, those it inherits from TRL included. None: they are those of TRL's own script.
    keys: Mapping[str, Key] | None = None
    # False if a dataclass could not be found, so that a key which we do not know may still be one of its own.
    keys_are_complete: bool = True
    takes_config: bool = True  # it reads `--config FILE`
    takes_flags: bool = True  # it reads `--KEY VALUE`
    overrides: Mapping[Dependency, str] = field(default_factory=dict)  # what it may decide itself, and the sign of it
    assigns: frozenset[str] = frozenset()  # keys that it overwrites in code
    fixed_values: Mapping[str, Any] = field(default_factory=dict)  # of those, the ones whose value is certain
    ignores: frozenset[str] = frozenset()  # keys of ModelConfig that it parses and, by all signs, never uses
    rollouts: Rollouts = field(default_factory=Rollouts)
    builds_engine: bool = False  # it constructs vLLM's `LLM` itself
    own_optimizer: str | None = None  # what it gives the trainer in the place of `optim`
    has_own_loss: bool = False  # its trainer computes the loss, so `loss_type` may not say which
    checkpoints_its_model: bool = False  # it turns gradient checkpointing on there, whatever the config says
    resumes_by_itself: bool = False  # from the last checkpoint in its output folder
    may_resume: bool = False  # it gives train() a checkpoint of its own choosing, or perhaps none
    minds_its_output_folder: bool = False  # it empties it, or may refuse one with anything in it
    has_built_its_trainer: bool = False  # so no trainer check is left to settle what it overrides
    builds_its_model: bool = False  # it gives the trainer a model, and not a name
    missing_imports: tuple[MissingImport, ...] = ()
    may_choose_the_cpu: bool = False  # it passes `use_cpu` in code

    @property
    def may_differ_from_its_recipe(self) -> bool:
        """In more than its text, so that a budget is only a guess."""
        return not {Dependency.DATA, Dependency.TOKENIZER}.issuperset(self.overrides)

    @property
    def is_trls_own(self) -> bool:
        return self.is_module and self.target == self.trainer.script_module


def script_named(target: str, *, is_module: bool) -> Script:
    own = (trainer for trainer in TRAINERS if is_module and target == trainer.script_module)
    return Script(target, is_module, next(own, GRPO))
