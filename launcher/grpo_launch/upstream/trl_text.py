"""How TRL's releases turn rows into tokens and call rewards.

Source: trainer/grpo_trainer.py, data_utils.py, scripts/grpo.py and rewards/.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.upstream.releases import Stack, VersionRange

# TRL renders the template and hands vLLM the text, to which vLLM adds the tokenizer's special tokens.
ENGINE_IS_FED_RENDERED_TEXT = VersionRange("trl", before="0.25")
# A chat must end on a user's message, or on an assistant's, which is then continued.
LAST_ROLE_DECIDES_THE_ENDING = VersionRange("trl", since="0.15", before="0.25")
PLAIN_PROMPTS_GET_SPECIAL_TOKENS = VersionRange("trl", since="0.26")
COLOCATED_ENGINE_MISSES_TEMPLATE_KWARGS = VersionRange("trl", since="0.25", before="0.26")
READS_IMAGE_COLUMNS = VersionRange("trl", since="0.20")
READS_LISTS_OF_IMAGES = VersionRange("trl", since="0.24")  # the column `images`
# Tokenizer classes build their own pipeline around the file's vocabulary.
TOKENIZER_CLASS_OVERRIDES_ITS_FILE = VersionRange("transformers", since="5.0.0.dev0")
# In a folder from DatasetDict.save_to_disk, each split's state.json wins the tie with its one Arrow file.
SAVED_SPLITS_ARE_MISREAD = VersionRange("datasets", before="5.0")

PAD_FALLS_BACK_TO_EOS = VersionRange("trl", since="0.17")
# Before, a completion counts as finished only if it ends on the tokenizer's own EOS token.
EVERY_EOS_ID_ENDS_A_COMPLETION = VersionRange("trl", since="1.14.2")
END_OF_TURN_ENDS_A_COMPLETION = VersionRange("trl", since="1.20")  # not in 1.17; the two releases between were not read

SAMPLER_DROPS_A_PARTIAL_BATCH = VersionRange("trl", since="0.16")
TRAINS_ON_STREAMS = VersionRange("trl", since="1.9")
SCRIPT_HONOURS_STREAMING = VersionRange("trl", since="0.22")
# The script loads reward_funcs, then gives the trainer only the reward model, and crashes if there is none.
SCRIPT_DROPS_REWARD_FUNCS = VersionRange("trl", since="0.18", before="0.20")

_REWARD_ARGUMENTS = {
    "prompts": VersionRange("trl"),
    "completions": VersionRange("trl"),
    "completion_ids": VersionRange("trl", since="0.18"),
    "trainer_state": VersionRange("trl", since="0.20"),
    "log_extra": VersionRange("trl", since="1.0"),
    "log_metric": VersionRange("trl", since="1.0"),
}


@dataclass(frozen=True)
class BuiltInReward:
    versions: VersionRange
    required: tuple[str, ...] = ()
    reads_messages: bool = True
    expects_think_tag: bool = False
    needs_package: str | None = None


BUILT_IN_REWARDS: Mapping[str, BuiltInReward] = {
    "think_format_reward": BuiltInReward(VersionRange("trl", since="0.18"), expects_think_tag=True),
    "get_soft_overlong_punishment": BuiltInReward(VersionRange("trl", since="0.22"), reads_messages=False),
    "accuracy_reward": BuiltInReward(VersionRange("trl", since="0.24"), ("solution",), needs_package="math_verify"),
    "reasoning_accuracy_reward": BuiltInReward(
        VersionRange("trl", since="0.26"), ("solution",), needs_package="math_verify"
    ),
}


def reward_arguments(stack: Stack) -> tuple[str, ...]:
    """What every reward function is passed besides the dataset's columns."""
    return tuple(name for name, versions in _REWARD_ARGUMENTS.items() if stack.has(versions))
