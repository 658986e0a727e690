"""The batch against num_generations."""

from collections.abc import Iterator
from math import gcd, lcm

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.units import plural, round_up
from grpo_launch.upstream import trl

BATCH_NOT_DIVISIBLE = Rule(
    "batch-not-divisible",
    Severity.ERROR,
    cause="A generation batch must hold whole groups of num_generations completions. What counts towards it depends on "
    "the release of TRL, and on the number of ranks.",
    fix="Change num_generations, the batch size or the accumulation. Each changes the experiment, so none is applied.",
    depends_on=(Dependency.SETTINGS,),
)
TOO_FEW_GENERATIONS = Rule(
    "too-few-generations",
    Severity.ERROR,
    cause="Completions of one prompt are compared with each other, so with one every advantage is zero.",
    fix="Set num_generations to 2 or more.",
    depends_on=(Dependency.SETTINGS,),
)
GENERATION_BATCH_CONFLICT = Rule(
    "generation-batch-conflict",
    Severity.ERROR,
    cause="generation_batch_size must be a whole number of micro-batches on every rank, and TRL takes only one of it "
    "and steps_per_generation.",
    fix="Keep one of the two keys, and make it a multiple of the micro-batch times the ranks.",
    depends_on=(Dependency.SETTINGS,),
)
EVAL_BATCH_NOT_DIVISIBLE = Rule(
    "eval-batch-not-divisible",
    Severity.ERROR,
    cause="An evaluation batch must hold whole groups of completions, as a training batch must.",
    fix="The evaluation batch is changed to the nearest size that does.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def group_size(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.settings.num_generations < 2:
        sizes = _group_sizes(job.batch.completions_per_generation)
        yield TOO_FEW_GENERATIONS.found(
            f"num_generations is {job.settings.num_generations}, but {job.stack.trainer.name} needs at least 2 "
            "completions to compare",
            keys=["num_generations"],
            suggestion=Change("the smallest group that fits the batch", {"num_generations": sizes[0]})
            if sizes
            else None,
        )


@check
def generation_batch(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    size, steps = job.settings.generation_batch_size, job.settings.steps_per_generation
    if not size:
        return
    global_micro_batch = job.batch.micro_sequences * job.ranks
    if steps:
        agree = size == steps * global_micro_batch
        drop = Change(
            "generation_batch_size says the same" if agree else "generation_batch_size is kept",
            removes=("steps_per_generation",),
        )
        yield GENERATION_BATCH_CONFLICT.found(
            f"generation_batch_size ({size:,}) and steps_per_generation ({steps:,}) are both set, which TRL rejects",
            keys=["steps_per_generation", "generation_batch_size"],
            correction=drop if agree else None,
            suggestion=drop,
        )
    elif size % global_micro_batch:
        multiple = lcm(global_micro_batch, job.batch.num_generations)
        nearest = max(1, round(size / multiple)) * multiple
        yield GENERATION_BATCH_CONFLICT.found(
            f"generation_batch_size ({size:,}) is not a multiple of the {global_micro_batch:,} completions in a "
            f"micro-batch on all ranks ({job.batch.micro_sequences} x {plural(job.ranks, 'rank')})",
            help=f"Set generation_batch_size to a multiple of {multiple:,}.",
            keys=["generation_batch_size", "per_device_train_batch_size"],
            suggestion=Change("the nearest size that TRL accepts", {"generation_batch_size": nearest}),
        )


@check
def whole_groups(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    batch = job.batch
    completions = job.settings.generation_batch_size or batch.completions_per_generation
    if completions % batch.num_generations == 0:
        return
    key, value = _batch_key(job)
    step = batch.num_generations // gcd(completions // value, batch.num_generations)
    enlarged = round_up(value, step)
    candidates = [f"{key}: {enlarged}"]
    if sizes := _group_sizes(completions):
        nearest = sorted(sizes, key=lambda size: abs(size - batch.num_generations))[:3]
        candidates.append(f"num_generations: {' or '.join(map(str, sorted(nearest)))}")
    yield BATCH_NOT_DIVISIBLE.found(
        f"a generation batch has {completions:,} completions, which num_generations ({batch.num_generations}) "
        "does not divide",
        help=f"Set {', or '.join(candidates)}.",
        keys=dict.fromkeys(["num_generations", key, "per_device_train_batch_size"]),
        notes=[_arithmetic(job, key)],
        suggestion=Change("the next batch that holds whole groups", {key: enlarged}),
    )


@check
def whole_groups_in_evaluation(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not (job.settings.evaluates and job.stack.has(trl.EVAL_BATCH_HOLDS_WHOLE_GROUPS)):
        return
    size, step = job.batch.eval_sequences, smallest_eval_batch(job)
    if size % step:
        group = job.settings.num_generations_eval or job.batch.num_generations
        yield EVAL_BATCH_NOT_DIVISIBLE.found(
            f"an evaluation batch has {size * job.ranks:,} completions ({size} x {plural(job.ranks, 'rank')}), "
            f"which groups of {group} do not divide",
            help=f"Set per_device_eval_batch_size to a multiple of {step}.",
            keys=["per_device_eval_batch_size", "num_generations"],
            correction=Change(
                f"holds whole groups of {group}", {"per_device_eval_batch_size": max(step, size - size % step)}
            ),
        )


def smallest_eval_batch(job: Job) -> int:
    if not job.stack.has(trl.EVAL_BATCH_HOLDS_WHOLE_GROUPS):
        return 1
    group = max(1, job.settings.num_generations_eval or job.batch.num_generations)
    return group // gcd(group, job.ranks)


def _batch_key(job: Job) -> tuple[str, int]:
    """The key that sizes a generation at the least cost in memory, and its value."""
    settings = job.settings
    if not job.stack.has(trl.GENERATION_SPANS_ACCUMULATION):
        return "per_device_train_batch_size", job.batch.micro_sequences
    if settings.generation_batch_size:
        return "generation_batch_size", settings.generation_batch_size
    key = "steps_per_generation" if settings.steps_per_generation else "gradient_accumulation_steps"
    return key, job.batch.steps_per_generation


def _arithmetic(job: Job, key: str) -> str:
    if key == "generation_batch_size":
        return "generation_batch_size counts completions, not prompts"
    product = f"per_device_train_batch_size {job.batch.micro_sequences} x {plural(job.ranks, 'rank')}"
    if key == "per_device_train_batch_size":
        return f"{product}; accumulation does not count on {job.stack.label('trl')}"
    return f"{product} x {key} {job.batch.steps_per_generation}"


def _group_sizes(completions: int) -> list[int]:
    return [size for size in range(2, min(completions, 1024) + 1) if completions % size == 0]
