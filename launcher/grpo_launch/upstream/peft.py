"""Which modules get adapters. Sources: PEFT's utils/constants.py and tuners_utils.py."""

from grpo_launch.upstream.releases import Stack, VersionRange

# utils/transformers_weight_conversion.py turns the names of separate experts into those of the stacked parameters.
CONVERTS_EXPERT_TARGETS = VersionRange("peft", since="0.19")


def has_default_targets(stack: Stack, since: str | None) -> bool:
    return since is not None and not stack.has(VersionRange("peft", before=since))
