"""Which modules get adapters. Sources: PEFT's utils/constants.py and tuners_utils.py; TRL's model_config.py."""

from grpo_launch.upstream.releases import Stack, VersionRange

# ModelConfig turns a list of one name into text, which PEFT takes for a pattern of a module's whole path.
LONE_TARGET_BECOMES_A_PATTERN = VersionRange("trl", before="1.17")


def has_default_targets(stack: Stack, since: str | None) -> bool:
    return since is not None and not stack.has(VersionRange("peft", before=since))
