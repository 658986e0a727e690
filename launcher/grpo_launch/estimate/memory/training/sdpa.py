"""The way that SDPA takes, which depends on whether a batch holds padding.

Sources: transformers' masking_utils.py and integrations/sdpa_attention.py, and ATen's sdp_utils.cpp.
"""

from enum import Enum
from typing import NamedTuple

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import FLOAT32, Attention, Loading
from grpo_launch.facts.model import Mixer, Model
from grpo_launch.upstream import torch, transformers, trl
from grpo_launch.upstream.hardware import SdpaKernels


class SdpaPath(Enum):
    MASKED = "masked"  # padding needs a mask, beside which keys and values are repeated for every head
    CAUSAL = "causal"  # without padding, a fused kernel needs neither
    MATH = "math"  # without padding, and with no fused kernel that shares keys between heads: all scores, in float32


class UnpaddedRows(NamedTuple):
    """The most that a batch may have and yet hold no padding."""

    of_prompts: int
    with_completions: int


def unpadded_rows(
    job: Job, prompt_tokens: int, completion_tokens: int, alike_prompts: int, length_multiple: int
) -> UnpaddedRows:
    """Completions are alike when all are cut at the limit, unless they are then masked or padded."""
    rows = alike_prompts * max(1, job.batch.num_generations) if prompt_tokens >= length_multiple else 0
    completions_differ = job.value("mask_truncated_completions") or completion_tokens % length_multiple
    return UnpaddedRows(rows, min(rows, 1) if completions_differ else rows)


def trains_without_padding(job: Job) -> bool:
    """In every pass: a lone, trimmed sequence, on a rank that has one prompt."""
    batch, rollouts = job.batch, job.script.rollouts
    is_alone = batch.micro_sequences == 1 and job.stack.has(trl.MICRO_BATCHES_ARE_TRIMMED)
    shares_a_prompt = batch.num_generations % max(1, batch.sequences_per_rank) == 0
    makes_its_own_prompts = rollouts.has_environment or rollouts.is_custom
    return is_alone and shares_a_prompt and not makes_its_own_prompts and not job.value("mask_truncated_completions")


def lacks_a_fused_kernel(job: Job, model: Model, loading: Loading, kernels: SdpaKernels) -> bool:
    """For a batch without padding."""
    return (
        (loading.compute_bytes == FLOAT32 or not kernels.has_flash)
        and loading.attention is Attention.SDPA
        and job.stack.has(transformers.UNMASKED_KEYS_ARE_NOT_REPEATED, torch.EFFICIENT_ATTENTION_SHARES_NO_KEYS)
        and model.kv_heads < model.attention_heads
        and all(layer.mixer is not Mixer.LATENT for layer in model.layers)
        and not job.settings.use_cpu
    )
