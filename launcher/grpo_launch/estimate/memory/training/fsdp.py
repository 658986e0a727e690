"""Model states under FSDP, wrapped by layer. Source: accelerate's utils/fsdp_utils.py, and torch.distributed.fsdp."""

from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import FLOAT32, Loading, is_mixed_precision
from grpo_launch.estimate.memory.training.optimizers import Optimizer
from grpo_launch.estimate.memory.training.states import BACKWARD_POINTS, Point, States, host_copy_bytes
from grpo_launch.estimate.memory.training.weights import OUTSIDE_THE_LAYERS, Weights
from grpo_launch.facts.model import Model
from grpo_launch.upstream import accelerate, trl


def fsdp_states(job: Job, model: Model, weights: Weights, loading: Loading, optimizer: Optimizer) -> States:
    shards, reshards = _sharding(job)
    frozen, trainable = _stored_bytes(job, weights, loading)
    shard = (frozen + trainable) / shards
    gradients = trainable / shards
    optimizer_bytes = optimizer.state_bytes(weights.trainable_elements / shards, gradients)

    root = sum(w.tensor.elements * w.tensor.count for w in weights.all if w.tensor.role in OUTSIDE_THE_LAYERS)
    layer = (weights.elements - root) / max(1, len(model.layers))
    gathered, reducing = _units_in_flight(job, weights, root, layer)
    if not reshards:
        gathered = dict.fromkeys(Point, weights.elements)
    is_reference = job.sharding.strategy is Strategy.FSDP2 and not weights.trainable_elements
    stays_gathered = 0.0
    if is_reference and job.stack.has(*trl.FSDP2_WRAPS_THE_REFERENCES_LAYERS):
        # Only a backward pass reshards the root. So the reference's stays, and the policy's too if it scored first.
        stays_gathered = root * loading.stream_bytes
        gathered = {point: size + root for point, size in gathered.items()}
    elif is_reference:
        # TRL's prepare_fsdp makes the reference one unit: a copy of its shard, the buffer, and the weights out of that.
        gathered = dict.fromkeys(Point, weights.elements / shards + 2 * weights.elements)
    trained_share = min(1, weights.trainable_elements / weights.elements)

    # Trainer puts the reduction off until the last micro-batch, so until then every rank keeps whole gradients.
    unreduced = weights.trainable_elements * loading.stream_bytes if job.batch.accumulation_steps > 1 else 0
    upcast = frozen + trainable if frozen + trainable > weights.total_bytes else 0  # on the host, before it is sharded
    host_copy = max(host_copy_bytes(model, weights, loading), upcast)
    loads_once = job.sharding.fsdp.get("fsdp_cpu_ram_efficient_loading")
    most_gathered = max(gathered.values()) * loading.stream_bytes
    offloads = job.sharding.offload != "none"
    return States(
        weights=(0 if offloads else shard) + stays_gathered,
        optimizer=0 if offloads else optimizer_bytes,
        gradients=0 if offloads else gradients,
        accumulated_gradients=max(0 if offloads else gradients, unreduced),
        # FSDP1 lets go of its flat gradient only when the next forward pass begins, which is after vLLM's turn.
        gradients_are_permanent=job.sharding.strategy is Strategy.FSDP1,
        gradients_come_one_by_one=True,
        reducing={point: size * trained_share * loading.stream_bytes for point, size in reducing.items()},
        gathered={point: size * loading.stream_bytes for point, size in gathered.items()},
        gathered_to_score=most_gathered,
        gathered_to_generate=most_gathered,
        step_buffers=0 if offloads else optimizer.step_bytes(gradients, weights.largest_trainable_elements / shards),
        at_engine_start=weights.total_bytes if loading.bnb_bits else 0,
        loading=(0 if offloads else shard) + max(root, layer) * loading.stored_bytes,
        has_master_weights=trainable >= FLOAT32 * weights.trainable_elements,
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
        return dict.fromkeys(Point, root + 2 * layer), dict.fromkeys(BACKWARD_POINTS, root + layer)
    if weights.head_is_embedding or not job.stack.has(accelerate.FSDP2_WRAPS_EMBEDDING_AND_HEAD):
        held = 0 if weights.head_is_embedding else weights.head.tensor.elements  # its gradient waits for the root's
        gathered = {**dict.fromkeys(Point, root + layer), Point.LAST_LAYER: root + 2 * layer}
        reducing = {**dict.fromkeys(BACKWARD_POINTS, held + layer), Point.EMBEDDING: held + root}
        # FSDP2 gathers into a buffer, and copies the weights out of it.
        return {**gathered, Point.FORWARD: root + max(root, 3 * layer)}, reducing
    end = weights.head.tensor.elements
    gathered = {**dict.fromkeys(Point, end + layer), Point.LAST_LAYER: 2 * layer}
    reducing = {Point.LAST_LAYER: end, Point.FIRST_LAYER: layer, Point.EMBEDDING: end}
    return {**gathered, Point.FORWARD: max(2 * end, end + 2 * layer, 3 * layer)}, reducing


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
