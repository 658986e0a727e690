"""A run that resumes must be able to load its checkpoint, and must go on with the same batch."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint
from grpo_launch.findings import Change, Rule, Severity, Skipped
from grpo_launch.units import plural
from grpo_launch.upstream.deepspeed import ZERO_RESUME_NEEDS_EVERY_SHARD

UNUSABLE_CHECKPOINT = Rule(
    "unusable-checkpoint",
    Severity.ERROR,
    cause="The checkpoint that the recipe names is missing or half-written.",
    fix="Remove resume_from_checkpoint and pass --resume, which takes the last complete one.",
)
CHECKPOINT_PASSED_OVER = Rule(
    "checkpoint-passed-over",
    Severity.WARNING,
    cause="The latest checkpoint is half-written, so the run resumes from an earlier one.",
    fix="Nothing to do. The half-written one is left where it is.",
)
CHECKPOINT_WITHOUT_OPTIMIZER = Rule(
    "checkpoint-without-optimizer",
    Severity.WARNING,
    cause="The checkpoint holds only weights, so the optimizer and the learning rate's schedule start afresh.",
    fix="Leave save_only_model off in runs that may have to resume.",
)
CHECKPOINT_STRATEGY_DIFFERS = Rule(
    "checkpoint-strategy-differs",
    Severity.ERROR,
    cause="Each strategy saves its optimizer in a form that the others cannot load.",
    fix="Resume with the checkpoint's strategy, or start afresh in another output_dir.",
)
CHECKPOINT_RANKS_DIFFER = Rule(
    "checkpoint-ranks-differ",
    Severity.ERROR,
    cause="Another number of ranks changes the batch and the position in the data, and cannot load sharded states.",
    fix="Resume with the checkpoint's number of ranks, or start afresh in another output_dir.",
)


@check
def checkpoint_is_usable(context: CheckContext) -> Iterator[Outcome]:
    checkpoint = context.facts.checkpoint
    if checkpoint is None:
        return
    if checkpoint.defect is None:
        for later in checkpoint.passed_over:
            yield CHECKPOINT_PASSED_OVER.found(f"{later.path} is passed over for {checkpoint.path}: {later.defect}")
        if not checkpoint.strategies:
            yield CHECKPOINT_WITHOUT_OPTIMIZER.found(f"{checkpoint.path} holds no optimizer state", keys=[RESUME_KEY])
    elif context.facts.machine.is_here:
        yield UNUSABLE_CHECKPOINT.found(f"cannot resume from {checkpoint.path}: {checkpoint.defect}", keys=[RESUME_KEY])
    else:
        yield Skipped("the checkpoint to resume from", f"{checkpoint.path}: {checkpoint.defect}")


@check
def run_matches_its_checkpoint(context: CheckContext) -> Iterator[Outcome]:
    job, checkpoint = context.job, context.facts.checkpoint
    if checkpoint is None or not checkpoint.strategies:
        return
    is_stage_0 = job.sharding.strategy is Strategy.DDP and job.sharding.deepspeed  # in bf16 it saves as stage 1 does
    if job.sharding.strategy not in checkpoint.strategies and not is_stage_0:
        saved = checkpoint.strategies[0].value
        sets = {"launch.strategy": saved}
        if checkpoint.strategies[0] is Strategy.DDP and job.sharding.offload != "none":
            sets["launch.offload"] = "none"
        yield CHECKPOINT_STRATEGY_DIFFERS.found(
            f"{checkpoint.path} was saved under {saved}, and {job.sharding.strategy.value} cannot load it",
            keys=["launch.strategy", RESUME_KEY],
            correction=Change("the checkpoint's strategy", sets),
        )
    if job.num_machines > 1 and 0 < checkpoint.zero_shards < job.ranks and job.stack.has(ZERO_RESUME_NEEDS_EVERY_SHARD):
        yield UNUSABLE_CHECKPOINT.found(
            f"{checkpoint.path} holds {checkpoint.zero_shards:,} of {job.ranks:,} ranks' optimizer shards, and "
            f"{job.stack.label('deepspeed')} needs them all on every machine",
            help="Copy the other machines' global_step folders into it, or resume with as many ranks as saved it.",
            keys=[RESUME_KEY],
        )
    if checkpoint.ranks in (None, job.ranks):
        return
    if _may_be_one_machines_part(checkpoint, job):
        yield Skipped("the checkpoint's number of ranks", f"{checkpoint.path} may hold only this machine's files")
        return
    assert checkpoint.ranks is not None
    yield CHECKPOINT_RANKS_DIFFER.found(
        f"{checkpoint.path} was saved by {plural(checkpoint.ranks, 'rank')}, and this run has {job.ranks:,}",
        keys=["launch.num_processes", RESUME_KEY],
        correction=Change("the checkpoint's number of ranks", {"launch.num_processes": checkpoint.ranks}),
    )


def _may_be_one_machines_part(checkpoint: Checkpoint, job: Job) -> bool:
    ranks = checkpoint.ranks or 0
    return job.num_machines > 1 and ranks < job.ranks and ranks % job.ranks_per_machine == 0
