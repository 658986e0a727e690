"""Releases that do not work together although their metadata may allow it."""

from dataclasses import dataclass

from grpo_launch.upstream.releases import Stack, VersionRange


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
        "the trainer imports GuidedDecodingParams, which vLLM has removed",
        message="cannot import name 'GuidedDecodingParams'",
        on_import=True,
    ),
    Break(
        (VersionRange("trl", since="0.17"), VersionRange("vllm", before="0.8")),
        "TRL needs worker_extension_cls and the external launcher of a later vLLM",
    ),
    Break(
        (VersionRange("trl", since="1.1"), VersionRange("vllm", before="0.11")),
        "the trainer imports StructuredOutputsParams, which this vLLM lacks",
        message="cannot import name 'StructuredOutputsParams'",
        on_import=True,
    ),
    Break(
        (VersionRange("trl", since="1.11", before="1.13"), VersionRange("vllm", since="0.28")),
        "the trainer imports NCCLTrainerSendWeightsArgs, which vLLM has removed",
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
        "Trainer passes the dataset to _get_train_sampler, which TRL's does not take",
        message="_get_train_sampler() takes 1 positional",
    ),
    Break(
        (VersionRange("trl", before="0.27.2"), VersionRange("transformers", since="5.1")),
        "the trainer writes to the model's warnings_issued, which transformers has removed",
        message="has no attribute 'warnings_issued'",
    ),
    Break(
        (VersionRange("trl", since="0.22"), VersionRange("transformers", before="4.55")),
        "the loss reads Trainer's current_gradient_accumulation_steps, which it does not have yet",
        message="no attribute 'current_gradient_accumulation_steps'",
    ),
    Break(
        (VersionRange("trl", since="0.14"), VersionRange("transformers", before="4.46")),
        "TRL gives Trainer a processing_class, which it does not take yet",
        message=": Trainer.__init__() got an unexpected keyword argument 'processing_class'",
    ),
    Break(
        (VersionRange("trl", since="0.29", before="1.14"), VersionRange("torch", before="2.6")),
        "the trainer imports FSDPModule, which this torch lacks",
        on_import=True,
    ),
    Break(
        (VersionRange("trl", since="1.17"), VersionRange("torch", before="2.6")),
        "the trainer imports FSDPModule, which this torch lacks",
        message="cannot import name 'FSDPModule'",
        on_import=True,
    ),
    Break(
        EVERY_PACKAGE_SEEMS_INSTALLED,
        "TRL takes every optional package for installed, and fails to import one that is not",
        on_import=True,
    ),
)
# Trainer enters no_sync for all but the last micro-batch, and DeepSpeed asserts that gradients are not sharded.
NO_SYNC_ASSERTS = (
    VersionRange("deepspeed", since="0.16"),
    VersionRange("transformers", since="4.46", before="4.47.1"),
    VersionRange("accelerate", before="1.9"),
)
# integrations/deepspeed.py builds the scheduler before DeepSpeed starts, and lr_scheduler.py zips its groups strictly.
SCHEDULER_COUNTS_GROUPS_EARLY = (VersionRange("transformers", before="5.1"), VersionRange("torch", since="2.10"))


def is_a_bad_guess(stack: Stack, package: str) -> bool:
    """Old wheels set no upper bound, so the release that was assumed may be one that nobody could be using."""
    return package not in stack.stated and any(package == one.packages[1] and stack.has(*one.ranges) for one in BREAKS)
