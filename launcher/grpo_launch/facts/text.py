"""The tokenizer, the data and the reward functions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    # Over the training and evaluation data, as TRL would feed the engine but before any truncation. Never from a sample.
    longest_prompt_tokens: int | None = None
    mean_prompt_tokens: int | None = None
    has_images: bool = False
