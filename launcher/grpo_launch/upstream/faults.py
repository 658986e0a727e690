"""Releases that do not work together although their metadata may allow it, and settings on which a release fails."""

from dataclasses import dataclass
from functools import cache

from grpo_launch.upstream.releases import Stack, VersionRange
from grpo_launch.upstream.tables import changes_in, entries_at, releases_in


@dataclass(frozen=True)
class Break:
    """Two releases, of which the first uses something that the second does not have."""

    ranges: tuple[VersionRange, VersionRange]
    cause: str
    on_import: bool = False  # it is enough that both are installed
    message: str | None = None  # a part of the exception, by which `explain` knows it

    @property
    def packages(self) -> tuple[str, ...]:
        return tuple(versions.package for versions in self.ranges)


# transformers' private _is_package_available returns a pair from 5.3 on, and any pair is true.
EVERY_PACKAGE_SEEMS_INSTALLED = (VersionRange("trl", before="0.29"), VersionRange("transformers", since="5.3"))

BREAKS = (
    Break(
        (VersionRange("trl", before="0.16"), VersionRange("vllm", since="0.10")),
        "TRL gives vLLM a `device`, which it no longer takes",
        message="EngineArgs.__init__() got an unexpected keyword argument 'device'",
    ),
    Break(
        (VersionRange("trl", since="0.16", before="0.17"), VersionRange("vllm", since="0.11")),
        "TRL's server imports vllm.worker, which went with the V0 engine",
        message="No module named 'vllm.worker'",
    ),
    Break(
        (VersionRange("trl", since="0.17", before="0.18"), VersionRange("vllm", since="0.12")),
        "TRL's server imports GuidedDecodingParams, which vLLM has removed",
    ),
    Break(
        (VersionRange("trl", since="0.18", before="0.27"), VersionRange("vllm", since="0.12")),
        "GRPOTrainer imports GuidedDecodingParams, which vLLM has removed",
        message="cannot import name 'GuidedDecodingParams'",
        on_import=True,
    ),
    Break(
        (VersionRange("trl", since="0.17"), VersionRange("vllm", before="0.8")),
        "TRL needs worker_extension_cls and the external launcher of a later vLLM",
    ),
    Break(
        (VersionRange("trl", since="1.1"), VersionRange("vllm", before="0.11")),
        "GRPOTrainer imports StructuredOutputsParams, which this vLLM lacks",
        message="cannot import name 'StructuredOutputsParams'",
        on_import=True,
    ),
    Break(
        (VersionRange("trl", since="1.11", before="1.13"), VersionRange("vllm", since="0.28")),
        "GRPOTrainer imports NCCLTrainerSendWeightsArgs, which vLLM has removed",
        message="cannot import name 'NCCLTrainerSendWeightsArgs'",
        on_import=True,
    ),
    Break(
        (VersionRange("vllm", since="0.9", before="0.10"), VersionRange("transformers", since="4.54")),
        "vLLM registers a config named aimv2, which transformers now has itself",
        message="'aimv2' is already used by a Transformers config",
    ),
    Break(
        (VersionRange("vllm", before="0.12"), VersionRange("transformers", since="5.0")),
        "vLLM reads the tokenizer's all_special_tokens_extended, which transformers has removed",
        message="has no attribute all_special_tokens_extended",
    ),
    Break(
        (VersionRange("trl", since="0.15", before="0.17"), VersionRange("transformers", since="4.52")),
        "Trainer passes the dataset to _get_train_sampler, which GRPOTrainer's does not take",
        message="_get_train_sampler() takes 1 positional",
    ),
    Break(
        (VersionRange("trl", before="0.27.2"), VersionRange("transformers", since="5.1")),
        "GRPOTrainer writes to the model's warnings_issued, which transformers has removed",
        message="has no attribute 'warnings_issued'",
    ),
    Break(
        (VersionRange("trl", since="0.14"), VersionRange("transformers", before="4.46")),
        "GRPOTrainer gives Trainer a processing_class, which it does not take yet",
        message=": Trainer.__init__() got an unexpected keyword argument 'processing_class'",
    ),
    Break(
        EVERY_PACKAGE_SEEMS_INSTALLED,
        "TRL takes every optional package for installed, and fails to import one that is not",
        on_import=True,
    ),
)

HAS_NO_GRPO = VersionRange("trl", before="0.14")
# Earlier, the lowest vLLM in the metadata was only the one last tested. Since, TRL drops the code for older ones.
OLDEST_VLLM_IS_BINDING = VersionRange("trl", since="0.24")

# The V1 engine starts a process of its own, which inherits torchrun's TORCHELASTIC_USE_AGENT_STORE and so waits for a
# store that nobody serves. TRL's colocated engine runs in the rank, and is immune.
ENGINE_STARTS_A_PROCESS = VersionRange("vllm", since="0.8")
# Trainer enters no_sync for all but the last micro-batch, and DeepSpeed asserts that gradients are not sharded.
NO_SYNC_ASSERTS = (
    VersionRange("deepspeed", since="0.16"),
    VersionRange("transformers", since="4.46", before="4.47.1"),
    VersionRange("accelerate", before="1.9"),
)

# models/utils.py:prepare_deepspeed hands a frozen model the policy's whole JSON, "auto" and all.
FROZEN_MODELS_GET_THE_OPTIMIZER = VersionRange("trl", before="1.9.1")
# integrations/deepspeed.py builds the scheduler before DeepSpeed starts, and lr_scheduler.py zips its groups strictly.
SCHEDULER_COUNTS_GROUPS_EARLY = (VersionRange("transformers", before="5.1"), VersionRange("torch", since="2.10"))
SCRIPT_LOADS_THE_VISION_TOWER = VersionRange("trl", since="0.22")
TRAINER_FINDS_UNUSED_PARAMETERS = VersionRange("trl", since="1.16")
TRAINER_REJECTS_CAUSAL_IMAGES = VersionRange("trl", since="1.18")
ROUTER_LOSS_NEEDS_EXPERTS = VersionRange("trl", since="1.14")
SYNC_REJECTS_UNTIED_COPIES = VersionRange("trl", since="1.18")
REWARD_MODEL_IS_LEFT_SHARDED = VersionRange("trl", before="0.17")
ADAPTERS_GET_NO_INPUT_GRADIENTS = VersionRange("trl", before="0.16")
CHECKPOINTING_IS_NOT_REENTRANT = (
    VersionRange("trl", since="0.27"),
    VersionRange("transformers", since="5.0"),
)  # either, by default
ZERO3_ADAPTERS_NEED_REENTRANT = VersionRange("deepspeed", before="0.19.3")
TRAINER_FORCES_REENTRANT = VersionRange("trl", since="1.9")
SYNC_SENDS_PACKED_WEIGHTS = VersionRange("trl", before="1.18")
HEAD_TAKES_NO_ADAPTER = VersionRange("trl", since="1.15")
LIGER_SKIPS_A_HEAD_ADAPTER = VersionRange("trl", since="1.7")
SAMPLING_MASK = (VersionRange("trl", since="1.17"), VersionRange("vllm", since="0.28"))
SERVER_SAMPLING_MASK = VersionRange("trl", since="1.18")  # and only from a server that was started with the flag
GRAMMAR_NEEDS_SAMPLING_MASK = VersionRange("trl", since="1.18")
# config/parallel.py: "Offline data parallel mode is not supported/useful for dense models".
REPLICAS_NEED_EXPERTS = VersionRange("vllm", since="0.14")
TRAINER_KEEPS_A_DEVICE_MAP = VersionRange("trl", before="0.26")  # later it is dropped under DDP and DeepSpeed
ENGINE_RETURNS_RAW_LOGPROBS = VersionRange("trl", before="0.24")


def is_a_bad_guess(stack: Stack, package: str) -> bool:
    """Old wheels set no upper bound, so the release that was assumed may be one that nobody could be using."""
    return package not in stack.stated and any(package == one.packages[1] and stack.has(*one.ranges) for one in BREAKS)


def builder_of(architecture: str, stack: Stack) -> str | None:
    """Whose model code vLLM's registry names for an architecture: "vllm", "transformers", or None if it has none."""
    return entries_at("vllm-architectures", stack.versions["vllm"]).get(architecture)


@cache
def first_transformers_with(model_type: str) -> str | None:
    """The release that brought the code for a model_type. None if it is as old as the tables, or in no release."""
    releases = [release for release, changes in changes_in("transformers-models") if model_type in changes]
    return str(releases[0]) if releases and releases[0] > releases_in("transformers-models")[0] else None
