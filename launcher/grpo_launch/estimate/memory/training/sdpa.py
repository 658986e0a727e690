"""The way that SDPA takes for the batch that needs most memory. It depends on whether that batch holds padding.

Sources: transformers' masking_utils.py and integrations/sdpa_attention.py, and ATen's sdp_utils.cpp.
"""

from enum import Enum

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import FLOAT32, Attention, Loading
from grpo_launch.facts.model import Mixer, Model
from grpo_launch.upstream import torch, transformers, trl
from grpo_launch.upstream.hardware import SdpaKernels


class SdpaPath(Enum):
    MASKED = "masked"  # padding needs a mask, beside which keys and values are repeated for every head
    CAUSAL = "causal"  # without padding, a fused kernel needs neither
    MATH = "math"  # without padding, and with no fused kernel that shares keys between heads: all scores, in float32


def sdpa_path(job: Job, model: Model, loading: Loading, kernels: SdpaKernels, sequences: int) -> SdpaPath:
    """For a pass over so many rows of a generation, which is padded to its longest."""
    falls_back = _lacks_a_fused_kernel(job, model, loading, kernels) and _may_be_unpadded(job, sequences)
    return SdpaPath.MATH if falls_back else SdpaPath.MASKED


def is_never_padded(job: Job) -> bool:
    """Of a training pass: a lone, trimmed sequence, on a rank that has one prompt."""
    batch, rollouts = job.batch, job.script.rollouts
    is_alone = batch.micro_sequences == 1 and job.stack.has(trl.MICRO_BATCHES_ARE_TRIMMED)
    shares_a_prompt = batch.num_generations % max(1, batch.sequences_per_rank) == 0
    makes_its_own_prompts = rollouts.has_environment or rollouts.is_custom
    return is_alone and shares_a_prompt and not makes_its_own_prompts and not job.value("mask_truncated_completions")


def _may_be_unpadded(job: Job, sequences: int) -> bool:
    """One prompt's completions are alike when all are cut at the limit, unless those are masked."""
    return sequences <= (1 if job.value("mask_truncated_completions") else job.batch.num_generations)


def _lacks_a_fused_kernel(job: Job, model: Model, loading: Loading, kernels: SdpaKernels) -> bool:
    shares_keys = model.kv_heads < model.attention_heads and all(
        each.mixer is not Mixer.LATENT for each in model.layers
    )
    return (
        loading.attention is Attention.SDPA
        and shares_keys
        and (loading.compute_bytes == FLOAT32 or not kernels.has_flash)
        and job.stack.has(transformers.UNMASKED_KEYS_ARE_NOT_REPEATED, torch.EFFICIENT_ATTENTION_SHARES_NO_KEYS)
        and not job.settings.use_cpu
    )
