"""From the last hidden states to log-probabilities: full logits, a kernel over them, or the fused head."""

from dataclasses import dataclass, replace

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import FLOAT32, Loading, uses_liger_loss
from grpo_launch.estimate.memory.training.weights import Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import trl

_TILE_BYTES_WITHOUT_TRITON = 7 * FLOAT32 + 1  # `_backward_tile` holds seven float32 copies and a mask


@dataclass(frozen=True)
class HeadCost:
    """Peaks in bytes."""

    inference: float = 0  # within a forward pass without gradients
    forward: float = 0  # while the model's forward pass, and so autocast's cache, is still alive
    loss: float = 0  # from there until the head's own backward
    backward: float = 0  # with the gradient of the head's weight
    converting: float = 0  # to float32, as a pass under autocast returns
    scoring: float = 0  # after a pass without gradients, while its logits become log-probabilities
    leftover: float = 0  # of those, still bound to their names when the next micro-batch's pass runs
    saved: float = 0  # for the backward pass, once the log-probabilities are known
    gradient_is_a_view: bool = False  # so that autograd cannot add a tied embedding's to it in place


def head_cost(job: Job, model: Model, weights: Weights, loading: Loading, sequences: int, length: int) -> HeadCost:
    """`length` is the completion's."""
    if job.stack.has(trl.FUSED_HEAD):
        return _tiled(job, model, weights, loading, sequences * length, trl.TILE_VOCABULARY)
    if job.value("use_liger_kernel") and job.stack.has(trl.LIGER_KERNEL_TILES_THE_HEAD):
        return _tiled(job, model, weights, loading, sequences * length, trl.LIGER_TILE_VOCABULARY)
    full = _full_logits(job, model, weights, loading, sequences, length)
    return _liger(job, model, weights, loading, length, full) if uses_liger_loss(job) else full


def _tiled(job: Job, model: Model, weights: Weights, loading: Loading, tokens: int, width: int) -> HeadCost:
    """TRL's kernels/chunked_logprob.py."""
    head = weights.head
    compute = FLOAT32 if job.value("cast_lm_head_to_fp32") else loading.compute_bytes
    hidden_bytes = max(loading.stream_bytes, compute)
    head_bytes = loading.stream_bytes if job.sharding.deepspeed else hidden_bytes  # DeepSpeed casts a float32 head back
    hidden = tokens * model.hidden_size
    tile = min(tokens, trl.TILE_TOKENS) * width * compute
    cast = min(width, model.vocab_size) * model.hidden_size * compute if head_bytes != compute else 0
    if job.settings.use_cpu:
        tile += min(tokens, trl.TILE_TOKENS) * min(width, model.vocab_size) * _TILE_BYTES_WITHOUT_TRITON
    forward = hidden * hidden_bytes + tile + cast
    # The backward pass casts a slice of the weight while the one before still has its name.
    next_cast = cast * min(1, max(0, model.vocab_size / width - 1))
    # Both gradients are summed in float32, and converted at the end.
    parts = (hidden, hidden_bytes), (head.tensor.elements * head.trains, head_bytes)
    sums = sum(elements * FLOAT32 for elements, _ in parts)
    converted = sum(elements * size for elements, size in parts if size < FLOAT32)
    return HeadCost(inference=forward, forward=forward, backward=forward + sums + max(next_cast, converted))


def _full_logits(job: Job, model: Model, weights: Weights, loading: Loading, sequences: int, length: int) -> HeadCost:
    stack, compute, head = job.stack, loading.compute_bytes, weights.head
    is_float32 = bool(job.value("cast_lm_head_to_fp32"))
    if is_float32 and not loading.autocast:  # which would lower it again
        compute = FLOAT32
    elements = sequences * (length + 1) * model.vocab_size
    raw = elements * compute
    logits = elements * FLOAT32 if loading.autocast else raw  # accelerate converts what an autocast model returns
    row = logits / sequences
    cast = head.tensor.elements * compute if (FLOAT32 if is_float32 else loading.weight_bytes) > compute else 0
    tanh = raw if model.config.get("final_logit_softcapping") else 0

    scoring: float
    loss: float
    copies = any(stack.has(versions) for versions in trl.TEMPERATURE_COPIES_LOGITS)
    held = 2 * logits if copies and stack.has(trl.MODEL_OUTPUT_OUTLIVES_SCALING) else logits
    entropy = 0.0  # a log-softmax, its exponential and their product
    if stack.has(trl.ENTROPY_BY_SEQUENCE):
        entropy = 3 * row
    elif stack.has(trl.ENTROPY_BY_CHUNK):
        entropy = 3 * row * min(1, trl.ENTROPY_CHUNK_TOKENS / (length + 1))
        if sequences > 1 and not copies:  # they are still a slice, which flattening copies
            entropy += logits

    if stack.has(trl.LOGPROB_KERNEL):
        scoring, loss = logits, 2 * logits
    elif logits == elements * FLOAT32 and not stack.has(trl.ALWAYS_LOG_SOFTMAX):
        # logsumexp keeps the logits. Its gradient comes row by row, and is then stacked.
        scoring = max(held + row, 2 * logits if copies else 0)
        loss = max(held + entropy, 3 * logits, 2 * logits + 2 * row)
    else:
        # log_softmax keeps its result instead.
        scoring = max(held + min(2, sequences) * row, 2 * logits if copies else 0)
        loss = max(held + logits + entropy, logits + 2 * row)

    if stack.has(trl.TEMPERATURE_SCALES_A_SLICE_IN_PLACE):
        loss = max(loss, 4 * logits)  # autograd's CopySlices: the gradient, its copy, the slice's copy and the quotient

    weight_gradient = head.tensor.elements * compute if head.trains else 0
    return HeadCost(
        inference=raw + tanh + cast,
        converting=raw + logits if logits > raw else 0,
        scoring=scoring,
        leftover=held,
        forward=cast + raw + 2 * tanh,
        loss=cast + tanh + loss,
        backward=max(cast + raw + weight_gradient, weight_gradient + weights.gradient_bytes(head) if cast else 0),
        saved=cast + tanh + logits,
        gradient_is_a_view=not cast,
    )


def _liger(job: Job, model: Model, weights: Weights, loading: Loading, length: int, full: HeadCost) -> HeadCost:
    """Liger's loss takes one sequence at a time, and differentiates it at once, by a frozen head too.

    Scoring still makes full logits.
    """
    head = weights.head.tensor.elements
    gradients = 2 * head * loading.weight_bytes  # the sum, and this sequence's
    if job.stack.has(trl.LIGER_MAKES_A_SEQUENCES_LOGITS):
        working = length * model.vocab_size * (loading.compute_bytes + 2 * FLOAT32)
    else:  # small tiles, whose gradients are summed in float32
        working = head * FLOAT32 if loading.weight_bytes < FLOAT32 else 0
    return replace(full, forward=0, loss=working + gradients, backward=gradients, saved=0, gradient_is_a_view=False)
