"""Rewards for recipes/data/sums. TRL passes each column of the dataset by name, with one entry per completion."""

import re


def correct(completions, answer, **columns):
    """1 if the last number in the completion is the answer."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [expected]) for found, expected in zip(numbers, answer, strict=True)]


def brief(completions, **columns):
    """Higher for fewer characters. It still ranks a group whose completions are all right, or all wrong."""
    return [1 / (1 + len(completion[0]["content"]) / 20) for completion in completions]
