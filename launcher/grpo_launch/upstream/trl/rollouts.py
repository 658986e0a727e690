"""What TRL's releases do with tools, environments and a rollout_func.

Source: GRPOTrainer's `__init__`, `_generate` and `_tool_call_loop`, and generation/. In every release the turns and the
tools' results share max_completion_length, yet each turn is sampled up to that length, and cut afterwards.
"""

from grpo_launch.upstream.releases import VersionRange

TAKES_ROLLOUT_FUNC = VersionRange("trl", since="0.25")
TAKES_TOOLS = VersionRange("trl", since="0.26")
TAKES_ENVIRONMENTS = VersionRange("trl", since="0.29")
TOOLS_CAN_BE_PARSED = VersionRange("transformers", since="5.0.0.dev0")
METHODS_CAN_BE_TOOLS = VersionRange("transformers", since="5.2")

# The first rank passes each prompt once, and takes num_generations completions for it.
SERVER_ROLLOUT_GETS_UNIQUE_PROMPTS = VersionRange("trl", before="0.28")

# Before, a result of any length is sent to generation, as long as the conversation is within the model's length.
DROPS_RESULTS_PAST_THE_COMPLETION = VersionRange("trl", since="1.2")
ZERO_ITERATIONS_MEANS_NONE = VersionRange("trl", since="1.9")

ENVIRONMENT_HAS_A_REWARD = VersionRange("trl", since="1.8")  # before, `get_reward` is a tool like any other method
ENVIRONMENT_SUPPLIES_THE_PROMPT = VersionRange("trl", since="1.9")
