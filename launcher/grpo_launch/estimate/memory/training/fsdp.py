"""Model states under FSDP, wrapped by layer. Source: accelerate's utils/fsdp_utils.py, and torch.distributed.fsdp."""

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import (
    FLOAT32,
    Loading,
    is_its_own_reference,
    is_mixed_precision,
    scores_old_policy,
)
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.points import POINTS_WITH_GRADIENTS, Gathered, Point
from grpo_launch.estimate.memory.training.states import States, host_copy_bytes
from grpo_launch.estimate.memory.training.weights import OUTSIDE_THE_LAYERS, Weight, Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import accelerate, torch, trl


def fsdp_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    shards, reshards = _sharding(job)
    frozen, trainable = _stored_bytes(job, weights, loading)
    used_elements = weights.trainable_elements * weights.used_share
    shard = (frozen + trainable) / shards
    gradients = trainable * weights.used_share / shards
    optimizer_bytes = optimizer.state_bytes(used_elements / shards, gradients)

    root = sum(w.tensor.elements * w.tensor.count for w in weights.all if _is_in_the_root(w))
    layer = sum(w.tensor.elements * w.tensor.count for w in weights.in_layers) / max(1, len(model.layers))
    gathered, reducing = _units_in_flight(job, weights, root, layer)
    if job.sharding.strategy is Strategy.FSDP2 and loading.gathers_in_16_bits and job.batch.accumulation_steps == 1:
        # The reduced shard, until it is converted. With accumulation, the layers' whole gradients have made room.
        reducing[Point.EMBEDDING_BACKWARD] += weights.embedding.trainable_elements / shards
    if not reshards:
        gathered = dict.fromkeys(Point, weights.elements)
    is_reference = job.sharding.strategy is Strategy.FSDP2 and not weights.trainable_elements
    stays_gathered = 0.0
    if is_reference and job.stack.has(*trl.FSDP2_WRAPS_THE_REFERENCES_LAYERS):
        stays_gathered = gathered[Point.LOSS]  # for a backward pass, which it never makes
        gathered = {point: max(0, size - stays_gathered) for point, size in gathered.items()}
    elif is_reference:
        # TRL's prepare_fsdp makes the reference one unit: a buffer, and the weights that are copied out of it.
        gathered = {**dict.fromkeys(Point, 2 * weights.elements), Point.LOSS: weights.elements * _keeps_a_root(job)}
    in_bytes = Gathered({point: size * loading.stream_bytes for point, size in gathered.items()})
    trained_share = min(1, weights.trainable_elements / weights.elements)

    # Trainer puts the reduction off until the last micro-batch, so until then every rank keeps whole gradients.
    unreduced = used_elements * loading.stream_bytes if job.batch.accumulation_steps > 1 else 0
    upcast = frozen + trainable if frozen + trainable > weights.total_bytes else 0  # on the host, before it is sharded
    host_copy = max(host_copy_bytes(model, weights, loading), upcast)
    loads_once = job.sharding.fsdp.get("fsdp_cpu_ram_efficient_loading")
    in_float32 = trainable >= FLOAT32 * weights.trainable_elements
    stepping = optimizer.step_bytes(gradients, weights.largest_trainable_elements / shards, in_float32=in_float32)
    offloads = job.sharding.offload != "none"
    return States(
        weights=(0 if offloads else shard) + stays_gathered * loading.stream_bytes,
        optimizer=0 if offloads else optimizer_bytes,
        gradients=0 if offloads else gradients,
        accumulated_gradients=max(0 if offloads else gradients, unreduced),
        # FSDP1 lets go of its flat gradient only when the next forward pass begins, which is after vLLM's turn.
        gradients_are_permanent=job.sharding.strategy is Strategy.FSDP1,
        gradients_come_one_by_one=True,
        reducing={point: size * trained_share * loading.stream_bytes for point, size in reducing.items()},
        gathered_to_train=in_bytes,
        gathered_to_score=in_bytes,
        gathered_to_generate=in_bytes,
        left_by_scoring=in_bytes.at(Point.LOSS) if scores_old_policy(job) or is_its_own_reference(job) else 0,
        step_buffers=0 if offloads else stepping,
        at_engine_start=weights.total_bytes if loading.bnb_bits else 0,
        loading=(0 if offloads else shard) + max(root, layer) * loading.stored_bytes,
        has_master_weights=in_float32,
        host=shard + gradients + optimizer_bytes if offloads else 0,
        host_loading=host_copy / (job.ranks_per_machine if loads_once else 1),
    )


def _stored_bytes(job: Job, weights: Weights, loading: Loading) -> tuple[float, float]:
    """Frozen and trainable. Under mixed precision accelerate upcasts what trains, and the layers get 16-bit copies."""
    is_fsdp2 = job.sharding.strategy is Strategy.FSDP2
    if not is_mixed_precision(job) or (is_fsdp2 and job.stack.has(accelerate.FSDP2_UPCASTS_NOTHING)):
        return weights.frozen_bytes, weights.trainable_bytes
    frozen = weights.frozen_bytes
    # TRL shards the reference model itself, as it was loaded.
    if is_fsdp2 and weights.lora and not loading.bnb_bits and job.stack.has(accelerate.FSDP2_UPCASTS_FROZEN_WEIGHTS):
        frozen *= FLOAT32 / loading.stored_bytes
    return frozen, weights.trainable_elements * FLOAT32


def _units_in_flight(
    job: Job, weights: Weights, root: float, layer: float
) -> tuple[dict[Point, float], dict[Point, float]]:
    """Elements that are gathered (the running unit and the next), and those of the unit that is being reduced."""
    if job.sharding.strategy is Strategy.FSDP1:  # the root's gradient is one flat tensor
        gathered = {**dict.fromkeys(Point, root + 2 * layer), Point.LOSS: root}
        return gathered, dict.fromkeys(POINTS_WITH_GRADIENTS, root + layer)
    # FSDP2 copies a unit's weights out of a buffer. Going forward, that stays until the next unit's have come.
    in_layers = (Point.TOWER, Point.LAYERS, *POINTS_WITH_GRADIENTS)
    gathered = {**dict.fromkeys(in_layers, 2 * layer), Point.BETWEEN_LAYERS: 3 * layer}
    reducing = dict.fromkeys(POINTS_WITH_GRADIENTS, layer)
    head, embedding = weights.head.tensor.elements, weights.embedding.tensor.elements
    if weights.head_is_embedding or not job.stack.has(accelerate.FSDP2_WRAPS_EMBEDDING_AND_HEAD):
        gathered = {point: size + root for point, size in gathered.items()}
        gathered |= dict.fromkeys((Point.HEAD, Point.HEAD_BACKWARD, Point.EMBEDDING_BACKWARD), root + layer)
        gathered |= {Point.EMBEDDING: 2 * (root + layer), Point.LOSS: root}
        if not (job.stack.has(accelerate.FSDP2_WRAPS_EMBEDDING_AND_HEAD) or _keeps_a_root(job)):
            # It is gathered again before the head's gradient exists.
            gathered |= {Point.LOSS: 0, Point.HEAD_BACKWARD: root + max(layer, root - head * weights.head.trains)}
        held = 0 if weights.head_is_embedding else head  # its gradient waits for the root's
        return gathered, {point: size + held for point, size in reducing.items()}
    gathered |= {Point.EMBEDDING: 2 * (embedding + layer), Point.HEAD: 2 * head, Point.LOSS: head}
    gathered |= {Point.HEAD_BACKWARD: head + layer, Point.FIRST_LAYER_BACKWARD: embedding + layer}
    return {**gathered, Point.EMBEDDING_BACKWARD: embedding}, {**reducing, Point.LAYERS_BACKWARD: head}


def _keeps_a_root(job: Job) -> bool:
    """Whether the outermost unit stays gathered after its forward pass, although it was asked not to."""
    return not job.stack.has(torch.FSDP2_RESHARDS_THE_ROOT)


def _is_in_the_root(weight: Weight) -> bool:
    return weight.tensor.role in OUTSIDE_THE_LAYERS and not weight.is_in_a_tower_layer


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
