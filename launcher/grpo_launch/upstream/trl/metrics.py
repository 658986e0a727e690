"""What TRL's trainers call their metrics. Source: every use of their `_metrics`.

A log does not say which release wrote it, so a metric is looked up under each name that it has had.
"""

import re

NAMES = {
    "reward": ("reward",),
    "reward_std": ("reward_std",),  # within groups before 0.27, over the batch from then on
    "alike_share": ("frac_reward_zero_std",),  # from 0.18
    "cut_off_share": ("completions/clipped_ratio",),  # from 0.17
    "completion_tokens": ("completions/mean_length", "completion_length"),  # the second before 0.17
    "entropy": ("entropy",),
    "kl": ("kl",),
    "loss": ("loss",),
    "grad_norm": ("grad_norm",),
    "learning_rate": ("learning_rate",),
}
# Without "/mean" before 0.17. NaN or None if the function scored no completion.
REWARD_FUNCTION_MEAN = re.compile(r"rewards/(?!.*/std$)(.+?)(?:/mean)?")
# Under these, `frac_reward_zero_std` compares the whole batch, so it can be 0 while every advantage is.
COMPARES_THE_BATCH = {"scale_rewards": "batch", "multi_objective_aggregation": "normalize_then_sum"}
