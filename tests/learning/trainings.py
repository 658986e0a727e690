"""Metrics as a trainer reports them."""

from grpo_launch.protocol.metrics import Begun, Stepped, append
from grpo_launch.run.learning import LearningWatch


def logged(reward=0.5, spread=0.3, cut_off=0.1, **others):
    return {
        "grad_norm": 0.4 if spread else 0.0,
        "learning_rate": 1e-6,
        "completions/clipped_ratio": cut_off,
        "rewards/accuracy/mean": reward,
        "rewards/accuracy/std": spread,
        "reward": reward,
        "reward_std": spread,
        "frac_reward_zero_std": 0.25 if spread else 1.0,
        **others,
    }


GOOD, EMPTY = logged(), logged(0.0, 0.0)


def report(folder, steps, *, prompts=1, first=0, max_steps=10**6, seconds=10.0, start=0.0, **settings):
    append(folder, Begun(first, start, max_steps, {"fp16": False, "mask_truncated_completions": False} | settings))
    for count, metrics in enumerate(steps, 1):
        append(folder, Stepped(first + count, start + count * seconds, prompts * ("reward" in metrics), metrics))


def watched(folder, steps, **options):
    report(folder, steps, **options)
    watch = LearningWatch(folder)
    return watch, watch.new_findings()
