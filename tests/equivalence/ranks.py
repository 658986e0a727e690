"""Trains every run of a JSON file in turn, in one pair of ranks: starting them takes far longer than a run."""

import json
import os
import random
import sys
import traceback
import zlib
from collections import Counter
from functools import partialmethod
from pathlib import Path
from unittest import mock

import torch
import trl
from accelerate.state import AcceleratorState, GradientState
from datasets import load_dataset
from transformers import GenerationMixin
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from grpo_launch.worker.workarounds import WORKAROUNDS


def seeds_for(prompts):
    """By a prompt and its place in its group, so that it does not matter how the prompts are batched."""
    seen = Counter()
    for prompt in map(repr, prompts):
        seen[prompt] += 1
        yield zlib.crc32(f"{prompt} {seen[prompt]}".encode())


def generate_fixed_completions(model, input_ids, generation_config, **_):
    longest, config = generation_config.max_new_tokens, model.config
    rows = []
    for draw in map(random.Random, seeds_for(input_ids.tolist())):
        tokens = [*draw.choices(range(3, 97), k=draw.randrange(1, longest)), config.eos_token_id]
        rows.append(tokens + [config.pad_token_id] * (longest - len(tokens)))
    return torch.cat([input_ids, torch.tensor(rows)], dim=1)


def fix_vllms_completions():
    """The engine does sample, from the weights that it was sent, but each request has its own seed and length."""
    from vllm import LLM

    # Left to itself it computes in 16 bits, whose rounding depends on the tensor parallel size and flips tokens.
    LLM.__init__ = partialmethod(LLM.__init__, dtype="float32")
    generate = LLM.generate

    def seeded(llm, prompts, sampling_params, **options):
        each = [sampling_params.clone() for _ in prompts]
        for params, seed in zip(each, seeds_for(prompts), strict=True):
            params.seed, params.max_tokens = seed, 1 + seed % params.max_tokens
        return generate(llm, prompts, sampling_params=each, **options)

    LLM.generate = seeded


def token_sum(completion_ids, **_):
    return [sum(tokens) % 11 / 10 for tokens in completion_ids]


def train(run):
    for patch in run["patches"]:
        WORKAROUNDS[patch]()
    data = load_dataset("data", split="train")
    trainer_class, config_class = (getattr(trl, name) for name in run["classes"])
    trainer = trainer_class("model", token_sum, config_class(**run["config"]), data, data.select(range(4)))
    trainer.train()
    assert trainer.is_deepspeed_enabled == ("deepspeed" in run["config"])
    assert trainer.is_fsdp_enabled == ("ACCELERATE_USE_FSDP" in run["env"])
    trainer.save_model()


def main():
    runs = json.loads(Path(sys.argv[1]).read_text())
    GenerationMixin.generate = generate_fixed_completions
    if any(run["config"].get("use_vllm") for run in runs):
        fix_vllms_completions()
    for run in runs:
        try:
            with mock.patch.dict(os.environ, run["env"]):
                train(run)
        except Exception:  # the other runs are still worth having
            Path(f"{run['config']['output_dir']}.error").write_text(traceback.format_exc())
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


if __name__ == "__main__":
    main()
