"""What it takes to move weights: to vLLM, to disk, and through the host."""

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import FLOAT32
from grpo_launch.estimate.memory.training.optimizers import optimizer_of
from grpo_launch.estimate.memory.training.resident import Resident, Residents
from grpo_launch.upstream import trl


def sync_bytes(job: Job, policy: Resident) -> float:
    """On the GPU, beyond the model's states, while vLLM is given new weights."""
    weights, strategy = policy.weights, job.sharding.strategy
    adapted = max((weight.tensor.elements for weight in weights.all if weight.adapter_elements), default=0)
    # An adapter's product and its scaled copy, and a merged or dequantized copy of the weight.
    copies_weight = policy.loading.bnb_bits or job.stack.has(trl.SYNC_MERGES_OUT_OF_PLACE)
    merging = adapted * (2 * weights.adapter_bytes + (policy.loading.stored_bytes if copies_weight else 0))
    if strategy is Strategy.ZERO3:
        if job.stack.has(trl.SYNC_GATHERS_AN_ADAPTED_MODEL_WHOLE if weights.lora else trl.SYNC_GATHERS_THE_WHOLE_MODEL):
            return weights.total_bytes + merging
        return weights.largest_elements * policy.loading.stored_bytes + merging
    if strategy.is_fsdp:  # gathered as they are stored, not as they are computed with
        scale = FLOAT32 / policy.loading.stream_bytes if policy.states.has_master_weights else 1
        if strategy is Strategy.FSDP1:
            return policy.states.gathered_to_train.peak * scale + merging
        return weights.largest_elements * policy.loading.stream_bytes * scale + merging
    return merging


def reference_sync_bytes(job: Job, residents: Residents) -> float:
    """Under ZeRO-3, `sync_ref_model` gathers the policy and its reference at once."""
    if residents.reference and job.value("sync_ref_model") and job.sharding.strategy is Strategy.ZERO3:
        return residents.policy.weights.total_bytes + residents.reference.weights.total_bytes
    return 0


def saving_bytes(job: Job, policy: Resident) -> float:
    """On the GPU: a sharded model goes to the host one module at a time."""
    strategy = job.sharding.strategy
    if strategy is Strategy.ZERO3:
        return policy.weights.largest_elements * policy.loading.stored_bytes
    if strategy.is_fsdp:
        return policy.weights.largest_elements * FLOAT32 * (2 if strategy is Strategy.FSDP1 else 1)
    return 0


def checkpoint_bytes(job: Job, policy: Resident) -> float:
    model = _trained_bytes(job, policy) + (0 if policy.weights.lora else policy.weights.frozen_bytes)
    if job.value("save_only_model"):
        return model
    # DeepSpeed and FSDP each write the weights once more, beside transformers' files.
    copies = 1 if job.sharding.is_plain_ddp else 2
    return copies * model + _optimizer_file_bytes(job, policy)


def _trained_bytes(job: Job, policy: Resident) -> float:
    is_upcast = job.sharding.strategy.is_fsdp and policy.states.has_master_weights
    return policy.weights.trainable_elements * FLOAT32 if is_upcast else policy.weights.trainable_bytes


def _optimizer_file_bytes(job: Job, policy: Resident) -> float:
    elements = policy.weights.trainable_elements
    if job.sharding.deepspeed:  # with the master weights
        return elements * FLOAT32 + optimizer_of(job).state_bytes(elements, elements * FLOAT32)
    return optimizer_of(job).state_bytes(elements, _trained_bytes(job, policy))


def host_usage(job: Job, residents: Residents) -> dict[str, float]:
    """RAM per rank at its peak. What only the first rank holds is spread over the machine's ranks."""
    policy, strategy = residents.policy, job.sharding.strategy
    if job.settings.use_cpu:
        return {}
    offloaded = sum(resident.states.host for resident in residents.all)
    loading = sum(resident.states.host_loading for resident in residents.all)
    # The state dict that is written, whole. ZeRO-3 gathers frozen weights too.
    whole = policy.weights.total_bytes if strategy is Strategy.ZERO3 else policy.weights.trainable_bytes
    if strategy.is_fsdp:
        whole = policy.weights.frozen_bytes + policy.weights.trainable_elements * FLOAT32
    # A rank reads its optimizer states whole before it takes them over. Several plain ranks read onto their GPUs.
    resuming = 0.0
    if job.value("resume_from_checkpoint") and (strategy is not Strategy.DDP or job.ranks == 1):
        readers = job.ranks if strategy.is_deepspeed else job.ranks_per_machine
        resuming = _optimizer_file_bytes(job, policy) / readers
    peaks = (
        {"loading": loading},
        {"offloaded_states": offloaded, "saving": whole / job.ranks_per_machine},
        {"offloaded_states": offloaded, "resuming": resuming},
    )
    return max(peaks, key=lambda usage: sum(usage.values()))
