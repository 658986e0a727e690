"""Model states under FSDP, wrapped by layer. Source: accelerate's utils/fsdp_utils.py, and torch.distributed.fsdp."""

from grpo_launch.facts.model import Model, Role
from grpo_launch.memory.training.loading import FLOAT32, Loading
from grpo_launch.memory.training.optimizers import Optimizer
from grpo_launch.memory.training.states import States
from grpo_launch.memory.training.weights import Weights
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.sharding import Strategy

_OUTSIDE_THE_LAYERS = (Role.EMBEDDING, Role.HEAD, Role.VISION)


def fsdp_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    shards, reshards = _sharding(job)
    # Under mixed precision accelerate upcasts what trains, and the layers get 16-bit copies.
    trainable = weights.trainable_elements * FLOAT32 if loading.autocast else weights.trainable_bytes
    shard = (weights.frozen_bytes + trainable) / shards
    gradients = trainable / shards
    optimizer_bytes = optimizer.state_bytes(weights.trainable_elements / shards, gradients)

    root = sum(w.tensor.elements * w.tensor.count for w in weights.all if w.tensor.role in _OUTSIDE_THE_LAYERS)
    layer = (weights.elements - root) / max(1, len(model.layers))
    trained_share = min(1, weights.trainable_elements / weights.elements)
    # The root stays gathered. Beside the running layer are the next one and, in FSDP2, the buffer it arrives in.
    in_flight = 3 if job.sharding.strategy is Strategy.FSDP2 else 2
    gathered = (root + in_flight * layer if reshards else weights.elements) * loading.stream_bytes
    # A unit's whole gradient, and the buffer from which it is reduced. Trainer skips the reduction until the last
    # micro-batch, so with accumulation every rank keeps whole gradients.
    whole = weights.trainable_elements if job.batch.accumulation_steps > 1 else layer * trained_share
    reducing = (whole + max(root, layer) * trained_share) * loading.stream_bytes

    offloads = job.sharding.offload != "none"
    return States(
        weights=0 if offloads else shard,
        optimizer=0 if offloads else optimizer_bytes,
        gradients=0 if offloads else gradients,
        gradients_come_one_by_one=True,
        backward_buffers=reducing,
        gathered=gathered,
        step_buffers=0 if offloads else optimizer.step_bytes(gradients, weights.largest_trainable_elements / shards),
        at_engine_start=weights.total_bytes if loading.bnb_bits else 0,
        loading=(0 if offloads else shard) + max(root, layer) * loading.stored_bytes,
        has_master_weights=trainable >= FLOAT32 * weights.trainable_elements,
        host=shard + gradients + optimizer_bytes if offloads else 0,
        host_loading=0 if loading.bnb_bits else weights.total_bytes,
    )


def _sharding(job: Job) -> tuple[int, bool]:
    """Over how many ranks the states are spread, and whether a layer is released after its forward pass."""
    fsdp = job.sharding.fsdp
    reshard = fsdp.get("fsdp_reshard_after_forward", True)
    name = str(fsdp.get("fsdp_sharding_strategy") or reshard).upper()
    if name in ("NO_SHARD", "3"):
        return 1, False
    shards = job.ranks_per_machine if name.startswith("HYBRID") or name in ("4", "5") else job.ranks
    is_wrapped = str(fsdp.get("fsdp_auto_wrap_policy")).upper() != "NO_WRAP"
    return shards, is_wrapped and name not in ("FALSE", "SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2", "2", "5")
