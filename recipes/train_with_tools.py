"""GRPO with a calculator, for recipes/data/sums. TRL makes a tool's schema from its type hints and docstring."""

import re

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config


def add(a: int, b: int) -> int:
    """Adds two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def correct(completions, answer, **columns):
    """1 if the last number of the last turn is the answer. A completion holds every turn and every tool's result."""
    last_turns = [turns[-1]["content"] if turns[-1]["role"] == "assistant" else "" for turns in completions]
    numbers = [re.findall(r"\d+", text or "") for text in last_turns]
    return [float(found[-1:] == [expected]) for found, expected in zip(numbers, answer, strict=True)]


if __name__ == "__main__":
    data, config, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
    config.model_init_kwargs = {"dtype": model.dtype}
    trainer = GRPOTrainer(
        model=model.model_name_or_path,
        args=config,
        train_dataset=load_dataset(data.dataset_name, split=data.dataset_train_split),
        peft_config=get_peft_config(model),
        reward_funcs=correct,
        tools=[add],
    )
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
