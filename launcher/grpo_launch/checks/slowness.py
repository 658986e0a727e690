"""Legal settings that make a run several times slower."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.fsdp import is_true
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.upstream.constraints import mapping_of

_GATHER = "ds3_gather_for_generation"

GENERATION_CRAWLS = Rule(
    "generation-crawls",
    Severity.WARNING,
    cause="Without vLLM, these settings repeat for every token what is otherwise done once, so a step can take hours "
    "and look like a hang.",
    fix="Generate with vLLM, or change the key that the message names.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
EVALUATION_DOMINATES = Rule(
    "evaluation-dominates",
    Severity.WARNING,
    cause="GRPO generates for every prompt of an evaluation, and here that is more than for the training between two.",
    fix="Raise eval_steps, or evaluate on fewer prompts.",
    depends_on=(Dependency.SETTINGS, Dependency.DATA),
)
DEBUGGING_LEFT_ON = Rule(
    "debugging-left-on",
    Severity.WARNING,
    cause="A debugging aid makes the host wait for the GPU at every kernel or module, which slows generation most.",
    fix="Turn it off for a real run.",
)


@check
def generation_without_vllm(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.engine or job.settings.use_vllm or job.script.rollouts.is_custom:
        return
    sharding = job.sharding
    is_spread = job.ranks > 1 or sharding.offload == "all"
    if sharding.strategy is Strategy.ZERO3 and is_spread and job.value(_GATHER) is False:
        yield GENERATION_CRAWLS.found(
            f"with {_GATHER} off, ZeRO-3 gathers every layer again for each generated token",
            help="Remove it if the whole model fits on one GPU. Otherwise generate with vLLM.",
            keys=[_GATHER],
        )
    reshards = is_true(sharding.fsdp.get("fsdp_reshard_after_forward", True))
    if sharding.strategy is Strategy.FSDP2 and job.ranks > 1 and reshards:
        yield GENERATION_CRAWLS.found(
            "FSDP gathers every layer again for each generated token",
            help="Generate with vLLM, or use launch.strategy: zero3, which gathers once for a generation.",
            keys=["launch.strategy", "use_vllm"],
        )
    arguments = mapping_of(job.value, "generation_kwargs")
    if arguments.get("use_cache") is False:
        yield GENERATION_CRAWLS.found(
            "with use_cache off, the whole sequence is computed again for each generated token",
            help="Remove use_cache from generation_kwargs.",
            keys=["generation_kwargs"],
        )
    if str(arguments.get("cache_implementation") or job.value("cache_implementation")).startswith("offloaded"):
        yield GENERATION_CRAWLS.found(
            "an offloaded KV cache crosses from the host and back for each generated token",
            help="Remove cache_implementation, and lower steps_per_generation if the cache does not fit.",
            keys=["cache_implementation", "generation_kwargs"],
        )


@check
def evaluation_interval(context: CheckContext) -> Iterator[Finding]:
    job, data = context.job, context.facts.text.data
    steps = _steps_between_evaluations(job)
    if not (steps and data and data.evaluation):
        return
    evaluated = data.evaluation.rows * (job.settings.num_generations_eval or job.settings.num_generations)
    trained = steps * job.batch.completions_per_step
    if evaluated > trained > 0:
        yield EVALUATION_DOMINATES.found(
            f"each evaluation generates {evaluated:,} completions, and the training between two takes {trained:,}",
            keys=["eval_steps", "eval_strategy"],
            notes=[] if job.value("eval_steps") else [f"eval_steps is unset, so it follows logging_steps: {steps:,}"],
        )


@check
def debugging_aids(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.settings.use_cpu:
        return
    if context.env.get("CUDA_LAUNCH_BLOCKING") == "1":
        message = "with CUDA_LAUNCH_BLOCKING=1 the host waits for every kernel"
        yield DEBUGGING_LEFT_ON.found(message, keys=["env.CUDA_LAUNCH_BLOCKING"])
    if job.value("full_determinism"):
        message = "full_determinism sets CUDA_LAUNCH_BLOCKING=1, and takes slower kernels"
        yield DEBUGGING_LEFT_ON.found(message, keys=["full_determinism"])
    if "underflow_overflow" in str(job.value("debug")):
        message = "debug: underflow_overflow reads back every module's weights and outputs in every forward pass"
        yield DEBUGGING_LEFT_ON.found(message, keys=["debug"])


def _steps_between_evaluations(job: Job) -> int | None:
    """None where that is a share of the run, or the run is too short for a second evaluation."""
    steps = job.value("eval_steps") or job.value("logging_steps")
    if job.settings.eval_strategy != "steps" or not isinstance(steps, int | float) or steps < 1:
        return None
    return None if 0 < job.settings.max_steps <= steps else int(steps)
