"""What a row of the table of bugs holds, and what its condition may ask about a run."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from packaging.version import Version

from grpo_launch.findings import Workaround
from grpo_launch.upstream.constraints import Lookup
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import GRPO, Trainer


@dataclass(frozen=True)
class Run:
    """A job and its facts, in the terms in which bugs depend on them. None stands for what is not known."""

    value: Lookup
    written: frozenset[str]  # the keys that the user set
    env: Mapping[str, str]
    is_trls_script: bool
    ranks: int
    ranks_per_machine: int
    has_rank_variables: bool  # its launcher sets RANK and the like, even for one process
    strategy: str  # as in launch.strategy
    is_plain_ddp: bool
    zero_settings: Mapping[str, Any]  # DeepSpeed's zero_optimization
    fsdp_settings: Mapping[str, Any]  # accelerate's fsdp_config
    engine: str | None  # "colocate", "server" or "rank-zero"; None without vLLM
    starts_the_server: bool
    micro_sequences: int
    accumulation_steps: int
    steps_per_generation: int
    num_iterations: int
    num_generations: int
    evaluates: bool
    resumed_step: int
    uses_peft: bool
    makes_its_own_adapters: bool
    uses_liger_loss: bool
    has_reference_model: bool
    has_kl_term: bool
    checkpointing: str | None  # "reentrant" or "non-reentrant"
    is_quantized: bool
    is_bf16: bool
    is_on_a_b200: bool  # or another GPU of compute capability 10
    attention: str  # as attn_implementation names it
    model_config: Mapping[str, Any]  # the language model's, without any wrapper's
    family_bugs: tuple[str, ...]  # those that the entry of its model's family names
    head_dim: int | None
    ties_embeddings: bool | None
    has_experts: bool
    has_a_vision_tower: bool
    has_chats: bool | None
    has_images: bool
    longest_prompt_tokens: int | None
    calls_tools: bool
    has_rollout_func: bool
    has_built_its_trainer: bool  # until then, what its source passes may turn out to be None

    @property
    def uses_deepspeed(self) -> bool:
        return not self.is_plain_ddp and not self.strategy.startswith("fsdp")

    @property
    def steps_between_generations(self) -> int:
        return self.steps_per_generation * self.num_iterations

    def number(self, key: str, default: float) -> float:
        value = self.value(key)
        return value if isinstance(value, int | float) else default


Condition = Callable[[Run], object]


class Effect(Enum):
    CRASH = "crashes or hangs"
    WRONG = "trains something else"
    BIAS = "biases the training"  # slightly, or on some data: such runs are known to learn
    MISREPORT = "logs a wrong figure"


@dataclass(frozen=True)
class Trace:
    """How a crash shows in a log."""

    message: str  # a part of the exception's
    through: str = ""  # a pattern that the frames must match, written as `path function` in a row
    matching: str = ""  # a pattern that the exception must match as well
    is_raised: bool = True  # False: it may also stand in the message of another exception, or in a line of the log


@dataclass(frozen=True, eq=False)
class Bug:
    name: str
    releases: tuple[VersionRange, ...]  # it needs all of them. The first is of the package whose upgrade fixes it
    effect: Effect
    case: str  # the condition in words, to follow "with"
    symptom: str  # to follow the release's name
    source: str
    when: Condition | None = None  # None: no plan can see it coming
    surely: Condition = lambda run: True  # where this fails, the bug is only a risk
    keys: tuple[str, ...] = ()
    trace: Trace | None = None
    avoid: Mapping[str, Any] = field(default_factory=dict)  # settings under which it does not occur
    avoiding_is_safe: bool = False  # they keep what is learned
    workaround: Workaround | None = None  # the run is then only warned of the bug
    is_in_generation: bool = False  # in the part of it that a rollout_func replaces
    is_fixed: bool = True  # False: the later releases only reject the case
    code: str | None = None  # of its finding, if not the one for its effect

    def concerns(self, trainer: Trainer) -> bool:
        ends = (versions.of(trainer).before for versions in self.releases if versions.package == "trl")
        return all(end is None or Version(end) > Version(trainer.since) for end in ends)

    @property
    def package(self) -> str:
        return self.releases[0].package

    @property
    def fixed_in(self) -> str | None:
        return self.releases[0].before if self.is_fixed else None

    @property
    def releases_in_words(self) -> str:
        return " beside ".join(map(_in_words, self.releases))

    @property
    def setting(self) -> str:
        return " and ".join(f"{key}: {_as_yaml(value)}" for key, value in self.avoid.items())


def trl(since: str | None, before: str | None) -> VersionRange:
    """Of a bug that is known in GRPO alone."""
    return shared(since, before).only(GRPO)


def shared(since: str | None, before: str | None) -> VersionRange:
    """Of a bug that every trainer has."""
    return VersionRange("trl", since, before)


def _in_words(versions: VersionRange) -> str:
    bounds = (
        f"{word} {release}" for word, release in (("from", versions.since), ("before", versions.before)) if release
    )
    return f"{versions.package} {' and '.join(bounds)}"


def _as_yaml(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
