"""What an evaluation returns, and so what metric_for_best_model may name.

Sources: Trainer.evaluate in transformers; every use of `_metrics` in TRL's trainers.
"""

PREFIX = "eval_"  # Trainer adds it to a name that lacks it

TRAINERS_METRICS = ("loss", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
TRLS_METRICS = (
    "aux_loss", "cispo_clip_ratio", "entropy", "entropy_coef", "frac_reward_zero_std", "kl", "num_tokens",
    "policy_loss", "reward", "reward_std", "clip_ratio", "vespo/phi_seq_mean",
    *(f"clip_ratio/{name}" for name in ("high_max", "high_mean", "low_mean", "low_min", "region_mean")),
    "completions/clipped_ratio",
    *(f"completions/{of}_{name}" for of in ("max", "mean", "min") for name in ("length", "terminated_length")),
)  # fmt: skip
OPEN_GROUPS = ("sampling/", "tools/")  # whose members come and go with releases and settings
EACH_REWARDS_METRICS = ("rewards/{}/mean", "rewards/{}/std")

# optimization.py: these get lr_scheduler_kwargs alone, never greater_is_better, and take less for better by default.
SCHEDULERS_THAT_FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")
