"""What is compared. The entries come from the planner's own table, and the changes from its own code."""

from dataclasses import dataclass

from grpo_launch.checks.safety import why_unsafe
from grpo_launch.config.job import Job
from grpo_launch.config.script import script_named
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.findings import Change
from grpo_launch.planner import dimensions
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.safe_corrections import KNOWN_SAFE, CorrectionKind
from grpo_launch.upstream.trainers import GRPO, RLOO

# The others need bitsandbytes, torchao or a package of their own.
CPU_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "rmsprop", "adagrad", "adafactor")
DEEPSPEED_OPTIMIZERS = {"deepspeed adam": "Adam", "deepspeed adamw": "AdamW"}
[_FSDP2_REFERENCE_BUG] = (bug for bug in BUGS if bug.name == "reference-is-wrapped-as-fsdp1")
_ADAM_PARAMETERS = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")

RECIPE = {
    "bf16": False,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 2,
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    # None at its default, so that one that is dropped shows. A small epsilon would hide the gradients' scale.
    "weight_decay": 0.1,
    "adam_beta1": 0.8,
    "adam_epsilon": 0.01,
    "max_grad_norm": 100.0,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "launch": {"num_processes": 2},
}
_EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8}
_COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 256}


@dataclass(frozen=True)
class Comparison:
    name: str
    written: Job
    corrected: Job
    is_control: bool = False  # the updates must differ, which shows that the comparison can fail
    patches: tuple[str, ...] = ()


def _sharded(strategy, offload="none"):
    return lambda job: Change("", {"launch.strategy": strategy, "launch.offload": offload})


def _setting(**keys):
    return lambda job: Change("", keys)


# By name: its kind, what the recipe needs for it to apply, and the change.
CORRECTIONS = {
    "split": (CorrectionKind.SPLIT, {}, lambda job: micro_batch_splits(job)[1]),
    "split under zero2": (CorrectionKind.SPLIT, {"launch.strategy": "zero2"}, lambda job: micro_batch_splits(job)[1]),
    "checkpointing": (CorrectionKind.CHECKPOINTING, {}, lambda job: dimensions.checkpointing(job)[0]),
    "evaluation batch": (CorrectionKind.EVAL_BATCH, _EVALUATED, lambda job: dimensions.eval_batch(job)[0]),
    "ddp": (CorrectionKind.DDP, {"launch.strategy": "zero2"}, _sharded("ddp")),
    "zero1": (CorrectionKind.ZERO, {}, _sharded("zero1")),
    "zero2": (CorrectionKind.ZERO, {}, _sharded("zero2")),
    "zero3": (CorrectionKind.ZERO, {}, _sharded("zero3")),
    "fsdp2": (CorrectionKind.FSDP, {}, _sharded("fsdp2")),
    "zero2 offload": (CorrectionKind.OFFLOAD, {}, _sharded("zero2", "optimizer")),
    "zero3 offload": (CorrectionKind.OFFLOAD, {}, _sharded("zero3", "all")),
    "engine share and length": (
        CorrectionKind.ENGINE_SIZE,
        _COLOCATED,
        _setting(vllm_gpu_memory_utilization=0.2, vllm_max_model_length=64),
    ),
    "engine tensor parallel": (CorrectionKind.ENGINE_SIZE, _COLOCATED, _setting(vllm_tensor_parallel_size=2)),
}


def compare(stack, correction, *, is_control=False, trainer=GRPO, **keys):
    _, needs, change = CORRECTIONS[correction]
    name = ", ".join([correction, *(f"{key}: {value}" for key, value in keys.items())])
    if kind := DEEPSPEED_OPTIMIZERS.get(keys.get("optim")):
        optimizer = {"type": kind, "params": _ADAM_PARAMETERS}
        keys |= {"optim": "adamw_torch", "launch.strategy": "zero1", "launch.deepspeed": {"optimizer": optimizer}}
    name += f", {trainer.name}" * (trainer is not GRPO)
    script = script_named(trainer.script_module, is_module=True)
    written = Job(RECIPE, stack, script).changed(Change("", {**needs, **keys}))
    corrected = written.changed(change(written))
    assert bool(why_unsafe(written, corrected, None)) == is_control, f"the planner disagrees about {name}"
    return Comparison(name, written, corrected, is_control)


def controls(stack):
    """Changes that the planner rightly takes for unsafe."""
    yield compare(stack, "split", is_control=True, loss_type="bnpo")
    yield compare(stack, "zero1", is_control=True, optim="adafactor")


def rope(stack):
    """buffer_dtype makes today's DeepSpeed cast as older ones do. A patch stays in its rank, so these come last."""
    kept = Job(RECIPE, stack).changed(Change("", {"bf16": True, "launch.strategy": "zero1"}))
    cast = kept.changed(Change("", {"launch.deepspeed": {"data_types": {"buffer_dtype": "bf16"}}}))
    yield Comparison("RoPE cast to bfloat16", kept, cast, is_control=True)
    yield Comparison("RoPE cast to bfloat16, with the workaround", kept, cast, patches=("float32-rope",))


def short_round(stack):
    """Each of the trainer's kinds once. An engine needs ranks of its own, and DeepSpeed's CPU Adam a compiler."""
    comparisons = [compare(stack, name) for name in CORRECTIONS if "engine" not in name and "offload" not in name]
    comparisons.append(compare(stack, "split", trainer=RLOO))
    offload = compare(stack, "zero3 offload")
    keep_adamw = Change("", {"launch.deepspeed": {"zero_force_ds_cpu_optimizer": False}})
    comparisons.append(Comparison("offload of torch's AdamW", offload.written, offload.corrected.changed(keep_adamw)))
    return [*comparisons, *controls(stack), *rope(stack)]


def full_round(stack, *, vllm):
    """Every kind, with each listed optimizer and loss that a CPU and this release can run."""
    comparisons = []
    losses = Job(RECIPE, stack).keys["loss_type"]
    for name, (kind, needs, _) in CORRECTIONS.items():
        known = KNOWN_SAFE[kind]
        if known.optimizers is None:
            comparisons += [compare(stack, name)] if vllm or not needs.get("use_vllm") else []
            continue
        optimizers = known.optimizers & {*CPU_OPTIMIZERS, *DEEPSPEED_OPTIMIZERS}
        if name == "zero1":  # where DeepSpeed's own optimizers start from
            optimizers -= DEEPSPEED_OPTIMIZERS.keys()
        if "launch.strategy" in needs:  # what the written run does must itself be the recipe's
            optimizers &= KNOWN_SAFE[CorrectionKind.ZERO].optimizers
        comparisons += [compare(stack, name, optim=optimizer) for optimizer in sorted(optimizers)]
        comparisons += [compare(stack, name, loss_type=loss) for loss in known.losses or () if loss in losses.choices]
        # RLOO has a reference model by default, and the planner knows the releases that cannot shard one with FSDP2.
        rloo_keys = {"beta": 0.0} if name == "fsdp2" and stack.has(*_FSDP2_REFERENCE_BUG.releases) else {}
        comparisons += [compare(stack, name, max_grad_norm=0.05), compare(stack, name, trainer=RLOO, **rloo_keys)]
    comparisons.append(compare(stack, "zero2 offload", is_control=True, optim="sgd"))
    return [*comparisons, *controls(stack), *rope(stack)]
