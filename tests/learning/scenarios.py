"""Real trainings on the tiny model, all in one process. Each leaves its metrics and its log in a folder of its name."""

import contextlib
import os
from pathlib import Path

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE
from grpo_launch.protocol.stop import EXIT_STATUS_VARIABLE
from grpo_launch.worker import metrics

SETTINGS = {
    "per_device_train_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 2,
    "learning_rate": 0.001,
    "max_steps": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
}


def varied(completions, **_):
    return [float(index) for index in range(len(completions))]


def constant(completions, **_):
    return [0.7] * len(completions)


def by_prompt(completions, trainer_state, **_):
    return [trainer_state.global_step / 3] * len(completions)


def in_tenths(completions, **_):
    """float32 rounds the mean of six of each."""
    return [0.3] * 6 + [0.6] * 6


def broken(completions, **_):
    return [float("nan")] * len(completions)


def sparse(completions, trainer_state, **_):
    return varied(completions) if trainer_state.global_step == 20 else [0.0] * len(completions)


def ends_never(trainer):
    trainer.generation_config.suppress_tokens = [trainer.processing_class.eos_token_id, 0]


def has_no_gradient(trainer):
    for weight in trainer.model.parameters():
        weight.register_hook(lambda gradient: gradient * 0)


def overflows_in_step_three(trainer):
    weight = trainer.model.lm_head.weight
    weight.register_hook(lambda gradient: gradient * (float("nan") if trainer.state.global_step == 2 else 1))


def has_an_unused_nan(trainer):
    import torch

    trainer.model.unused = torch.nn.Parameter(torch.tensor([float("nan")]))


SCENARIOS = {
    "healthy": ([varied, constant], {}, has_an_unused_nan),
    "seldom-logged": ([by_prompt, varied], {"logging_steps": 3, "num_iterations": 2, "max_steps": 8}, None),
    "sparse": ([sparse], {"max_steps": 24}, None),
    "constant": ([constant], {"num_generations": 6, "per_device_train_batch_size": 6}, ends_never),
    "by-prompt": ([by_prompt], {}, None),
    "rounded": ([in_tenths], {"num_generations": 6, "per_device_train_batch_size": 12}, None),
    "nan-reward": ([broken], {}, None),
    "masked": ([varied], {"mask_truncated_completions": True}, ends_never),
    "no-gradient": ([varied], {}, has_no_gradient),
    "no-rate": ([varied], {"learning_rate": 0.0}, None),
    "nan-weights": (
        [varied],
        {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1},
        overflows_in_step_three,
    ),
}

if __name__ == "__main__":
    os.environ[EXIT_STATUS_VARIABLE] = "0"
    metrics.install()
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    for name, (rewards, settings, prepare) in SCENARIOS.items():
        Path(name).mkdir()
        os.environ[ATTEMPT_VARIABLE] = name
        data = Dataset.from_dict({"prompt": ["1 + 1"] * 16})
        trainer = GRPOTrainer("model", rewards, GRPOConfig(name, **SETTINGS | settings), train_dataset=data)
        if prepare:
            prepare(trainer)
        with Path(name, "log").open("w") as log, contextlib.redirect_stdout(log), contextlib.suppress(SystemExit):
            trainer.train()
