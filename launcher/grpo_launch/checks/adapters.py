"""The strategies and releases on which LoRA fails."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.bug_conditions import bugs_of, run_of
from grpo_launch.checks.fsdp import FSDP_UNSUPPORTED
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.strategy import switch_to
from grpo_launch.config.checkpointing import checkpointing_of
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import uses_peft
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import deepspeed, faults, trl

ADAPTER_CHECKPOINTING = Rule(
    "adapter-checkpointing",
    Severity.ERROR,
    cause="With adapters, ZeRO-3 needs reentrant gradient checkpointing, and plain data parallel and old releases of "
    "TRL need the other kind. The wrong one fails in the first backward pass.",
    fix="use_reentrant is set to the kind that works. Both compute the same gradients.",
    depends_on=(Dependency.SETTINGS, Dependency.LORA, Dependency.ENGINE),
)
SCHEDULER_LOSES_A_GROUP = Rule(
    "scheduler-loses-a-group",
    Severity.ERROR,
    cause="With adapters, the optimizer's group without weight decay is empty. DeepSpeed removes it after this "
    "transformers has built the scheduler, and this torch stops on the difference at the first step.",
    fix="FSDP2 is used instead. A later transformers works too, and so does an earlier torch.",
    depends_on=(Dependency.SETTINGS, Dependency.LORA),
)


@check
def adapter_checkpointing(context: CheckContext) -> Iterator[Finding]:
    job, stack = context.job, context.job.stack
    checkpointing = checkpointing_of(job) if uses_peft(job) else None
    if checkpointing is None:
        return
    key, is_reentrant = checkpointing.key, checkpointing.is_reentrant
    lacks_input_gradients = stack.has(trl.ADAPTERS_GET_NO_INPUT_GRADIENTS)
    is_zero3 = job.sharding.strategy is Strategy.ZERO3
    severity = Severity.ERROR
    if is_reentrant and lacks_input_gradients:
        message = f"on {stack.label('trl')}, reentrant checkpointing gives the adapters no gradient"
        severity = Severity.ERROR if job.script.is_trls_own else Severity.WARNING  # a script can fix this in a line
    elif (
        is_reentrant
        and job.ranks > 1
        and job.sharding.is_plain_ddp
        and job.value("ddp_find_unused_parameters") is not False
    ):
        # For a PEFT model, Trainer has DDP look for unused parameters, and it cannot see into reentrant checkpoints.
        message = "under plain data parallel, reentrant checkpointing marks the adapters' gradients as ready twice"
        is_certain = job.script.is_trls_own and (
            "transformers" in stack.stated or "use_reentrant" in checkpointing.arguments
        )
        severity = Severity.ERROR if is_certain else Severity.WARNING
    elif is_zero3 and not is_reentrant and not stack.has(trl.TRAINER_FORCES_REENTRANT):
        if "deepspeed" not in stack.stated:
            severity = Severity.WARNING
        elif not stack.has(deepspeed.ZERO3_ADAPTERS_NEED_REENTRANT):
            return
        fixed_in = deepspeed.ZERO3_ADAPTERS_NEED_REENTRANT.before
        message = f"before deepspeed {fixed_in}, ZeRO-3 releases frozen weights that non-reentrant checkpointing needs"
    else:
        return
    neither_works = is_zero3 and lacks_input_gradients
    flip = Change("the kind of checkpointing that works here", checkpointing.flipped)
    yield ADAPTER_CHECKPOINTING.found(
        message,
        help="Use ZeRO-2, or a later TRL."
        if neither_works
        else f"Set {key}.use_reentrant: {str(not is_reentrant).lower()}.",
        keys=[key, "gradient_checkpointing", "use_peft"],
        severity=severity if job.script.is_trls_own or not neither_works else Severity.WARNING,
        correction=None if neither_works else flip,
    )


@check
def scheduler_keeps_its_groups(context: CheckContext) -> Iterator[Finding]:
    job, config = context.job, context.job.sharding.deepspeed
    # With either section, or with offload, the scheduler never sees the optimizer that DeepSpeed trims.
    shares_the_optimizer = config and not config.keys() & {"optimizer", "scheduler"} and job.sharding.offload == "none"
    trains_only_adapters = uses_peft(job) and not job.value("lora_modules_to_save")
    if not (shares_the_optimizer and trains_only_adapters and job.stack.has(*faults.SCHEDULER_COUNTS_GROUPS_EARLY)):
        return
    if job.stack.stated.isdisjoint({"torch", "vllm"}):  # vLLM pins torch; without either, any torch may be meant
        return
    is_certain = {"torch", "transformers"} <= job.stack.stated and job.script.is_trls_own
    to_fsdp2 = switch_to(job, Strategy.FSDP2, "it leaves the optimizer's groups alone") if is_certain else None
    if to_fsdp2 and _has_a_bug_under_fsdp(replace(context, job=job.changed(to_fsdp2))):
        to_fsdp2 = None
    yield SCHEDULER_LOSES_A_GROUP.found(
        f"with adapters under DeepSpeed, the scheduler of {job.stack.label('transformers')} fails on "
        f"{job.stack.label('torch')}",
        help=f"Use launch.strategy: fsdp2 or ddp, or transformers {faults.SCHEDULER_COUNTS_GROUPS_EARLY[0].before}.",
        keys=["use_peft", "launch.strategy"],
        severity=None if is_certain else Severity.WARNING,
        correction=to_fsdp2,
    )


def _has_a_bug_under_fsdp(context: CheckContext) -> bool:
    return any(bug.code == FSDP_UNSUPPORTED.code for bug in bugs_of(run_of(context), context.job.stack))
