"""vLLM's KV cache against one request, which it must hold, and against the batch, which it should."""

from collections.abc import Iterator

from grpo_launch.checks.lengths import needed_length
from grpo_launch.checks.memory import MEMORY_DEPENDS_ON
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.conversations import results_are_unbounded
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.units import gib

# A generation that takes more rounds than this, of fewer sequences than keep a GPU busy, is mostly waiting.
_TOLERABLE_ROUNDS = 4
_SEQUENCES_THAT_FILL_A_GPU = 64
_NEVER_ON_A_GUESS = "vLLM's length is never lowered on a guess: state the longest prompt in launch.max_prompt_tokens"

KV_CACHE_TOO_SMALL = Rule(
    "kv-cache-too-small",
    Severity.ERROR,
    cause="What is left of vLLM's share after its weights must hold one request of its full length, or it refuses to "
    "start. An unset length means the model's whole context.",
    fix="The length is lowered to what the data needs, or the share is raised.",
    depends_on=MEMORY_DEPENDS_ON,
    estimated=True,
)
KV_CACHE_CRAWLS = Rule(
    "kv-cache-crawls",
    Severity.WARNING,
    cause="The KV cache holds a small part of the batch, so vLLM keeps preempting sequences and generation crawls.",
    fix="Raise vLLM's share or its tensor parallel size, or use sleep mode to make room for a larger share.",
    depends_on=MEMORY_DEPENDS_ON,
)


def crawls(budget: Budget) -> bool:
    held = budget.concurrent_sequences
    return held < _SEQUENCES_THAT_FILL_A_GPU and held * _TOLERABLE_ROUNDS < budget.engine_sequences


def shorter_length(context: CheckContext) -> Change | None:
    """The engine's length lowered to what the data needs, if that is less."""
    if results_are_unbounded(context.job):  # the length decides what becomes of a long result
        return None
    needed, engine = needed_length(context), context.budget.engine if context.budget else None
    return needed if needed and engine and min(needed.sets.values()) < engine.max_model_len else None


@check
def kv_cache(context: CheckContext) -> Iterator[Finding]:
    job, budget = context.job, context.budget
    if not (job.engine and budget and (engine := budget.engine)) or context.placement.missing_gpus:
        return
    share_key, length_key = job.engine.share_key, job.engine.length_key
    if engine.holds_one_request():
        if crawls(budget):
            yield KV_CACHE_CRAWLS.found(
                f"vLLM's KV cache holds {budget.concurrent_sequences:,} of a generation's {budget.engine_sequences:,} "
                f"sequences at {budget.lengths.request_tokens:,} tokens each, so generation will crawl",
                keys=[share_key],
            )
        return
    # An unset length is ours to choose, which makes the start certain.
    if engine.holds_one_request_when_warm() and job.engine.arguments.max_model_len is not None:
        yield KV_CACHE_TOO_SMALL.found(
            f"vLLM's KV cache holds a request of {engine.max_model_len:,} tokens only if compiling the model takes "
            "none of its share, so the first start on a machine may fail",
            help=f"Raise {share_key} a little. Or start again after such a failure: the compile cache is then warm.",
            keys=[share_key],
            severity=Severity.WARNING,
        )
        return
    is_guess = bool(length_key) and budget.lengths.prompt_is_assumed
    can_wait = is_guess and _trainer_check_can_shorten(job)
    if not engine.kv_tokens:
        others_bytes = engine.charged_for_others_bytes
        others = f"{job.stack.label('vllm')} counts all else on the GPU against that share: {gib(others_bytes)}"
        yield KV_CACHE_TOO_SMALL.found(
            f"vLLM's share of {engine.share:g} leaves no room for a KV cache "
            f"beside {gib(engine.weights_bytes)} of weights",
            help=f"Raise {share_key}, or the tensor parallel size.",
            keys=[share_key],
            notes=[others] * bool(others_bytes) + [_NEVER_ON_A_GUESS] * (is_guess and not can_wait),
        )
        return
    is_unset = job.engine.arguments.max_model_len is None
    notes = [f"{length_key or 'its length'} is unset, so vLLM reserves for the model's whole context"] * is_unset
    if can_wait:
        notes.append("the length is lowered when the script builds its trainer, if its prompts can be measured then")
    elif is_guess:
        notes.append(_NEVER_ON_A_GUESS)
    yield KV_CACHE_TOO_SMALL.found(
        f"vLLM's KV cache holds {engine.kv_tokens:,} tokens, but one request may need {engine.max_model_len:,}",
        help=f"Lower {length_key}, or raise {share_key}." if length_key else f"Raise {share_key}.",
        keys=[share_key, *filter(None, [length_key])],
        notes=notes,
        severity=Severity.WARNING if can_wait else None,
        correction=shorter_length(context),
    )


def _trainer_check_can_shorten(job: Job) -> bool:
    """It measures a script's own prompts before an engine in the ranks starts. A server is running by then."""
    is_served = job.engine is not None and job.engine.mode is EngineMode.SERVER
    return Dependency.DATA in job.script.overrides and not job.script.has_built_its_trainer and not is_served
