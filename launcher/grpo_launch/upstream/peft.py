"""Which modules get adapters. Sources: PEFT's utils/constants.py and tuners_utils.py."""

from grpo_launch.upstream.releases import Stack, VersionRange


def has_default_targets(stack: Stack, since: str | None) -> bool:
    return since is not None and not stack.has(VersionRange("peft", before=since))
