"""Prompts and completions against the engine's limit and the model's context."""

import math
from collections.abc import Iterator

from grpo_launch.checks.hardware import runs_v0_engine
from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.conversations import engine_tokens_after_prompt, server_reserves_each_turn
from grpo_launch.estimate.memory.lengths import context_tokens, engine_prompt_tokens, lengths_of, rounded_length
from grpo_launch.facts.model import Model
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.units import ceil_div
from grpo_launch.upstream import trl, vllm

_DEPENDS_ON = (Dependency.SETTINGS, Dependency.MODEL, Dependency.ENGINE)

PROMPT_TOO_LONG = Rule(
    "prompt-too-long",
    Severity.ERROR,
    cause="vLLM rejects a prompt that fills its length limit, and only when that prompt comes up, perhaps hours in.",
    fix="The engine's length is raised. Past the model's context, filter the dataset.",
    depends_on=_DEPENDS_ON,
)
COMPLETIONS_CUT_SHORT = Rule(
    "completions-cut-short",
    Severity.ERROR,
    cause="The engine's length covers prompt and completion together. When it is too small, vLLM silently ends "
    "completions early, and the run trains on truncated text.",
    fix="The engine's length is raised to the longest prompt plus max_completion_length.",
    depends_on=_DEPENDS_ON,
)
LENGTH_EXCEEDS_CONTEXT = Rule(
    "length-exceeds-context",
    Severity.ERROR,
    cause="vLLM refuses a length above the model's context, and without vLLM the positions past it were never trained.",
    fix="The engine's length is lowered to the context. Otherwise shorten max_completion_length.",
    depends_on=_DEPENDS_ON,
)
SERVER_REJECTS_LATER_TURN = Rule(
    "server-rejects-later-turn",
    Severity.ERROR,
    cause="After a tool's result, TRL asks for max_completion_length tokens again. vLLM's server rejects a request "
    "that would not fit its length, and only when such a conversation comes up.",
    fix="The server's length is raised to the longest prompt plus twice max_completion_length.",
    depends_on=_DEPENDS_ON,
)
ENGINE_BATCH_LIMIT = Rule(
    "engine-batch-limit",
    Severity.ERROR,
    cause="TRL fixes how many tokens a colocated vLLM takes in one pass, and vLLM needs its other limits to agree.",
    fix="The message names the limit and the keys that set it.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)


def needed_length(context: CheckContext) -> Change | None:
    """The shortest engine length that cuts nothing, where a key sets it and the prompts are known."""
    job, model = context.job, context.facts.model
    prompt, completion = engine_prompt_tokens(job, context.facts.text), job.settings.max_completion_length
    if not (job.engine and job.engine.length_key and model and prompt and completion):
        return None
    earlier = f" + earlier turns {completion:,}" * server_reserves_each_turn(job)
    reason = f"longest prompt {prompt:,}{earlier} + max_completion_length {completion:,}, rounded up"
    length = rounded_length(max(prompt + engine_tokens_after_prompt(job, completion), _warm_up_length(job)), job, model)
    return Change(reason, {job.engine.length_key: length})


def _warm_up_length(job: Job) -> int:
    """The least length at which the engine's sequences add up to the tokens that it warms up on."""
    if not (job.engine and job.stack.has(vllm.WARM_UP_IGNORES_THE_BATCH)):
        return 0
    arguments = job.engine.arguments
    if job.stack.has(trl.ENGINE_BATCHED_TOKENS_FIT_THE_BATCH) or not arguments.max_num_seqs:
        return 0
    return ceil_div(arguments.max_num_batched_tokens or 0, arguments.max_num_seqs)


@check
def engine_length_within_context(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    longest = context_tokens(job, model) if model else None
    if not (job.engine and longest) or _allows_long_lengths(context):
        return
    length, key = job.engine.arguments.max_model_len, job.engine.length_key
    if length and length > longest:
        yield LENGTH_EXCEEDS_CONTEXT.found(
            f"vLLM is given a length of {length:,} tokens, but the model's context is {longest:,}",
            keys=_length_keys(job),
            correction=Change("the model's context", {key: longest}) if key else None,
        )


@check
def sequences_fit(context: CheckContext) -> Iterator[Outcome]:
    job, model, text = context.job, context.facts.model, context.facts.text
    if model is None:
        return
    prompt = engine_prompt_tokens(job, text) if job.engine else _trainer_prompt_tokens(context)
    completion = job.settings.max_completion_length or 1
    limit = job.engine.arguments.max_model_len if job.engine else None
    longest = context_tokens(job, model)
    if prompt is None and not text.has_uncounted_images:  # which the data's checks name
        yield Skipped("prompt lengths", "not all were measured, so the budget assumes the longest")
    if prompt is None and not job.script.rollouts.is_custom:  # a rollout_func may return more than it sent vLLM
        prompt = text.seen_prompt_tokens or None
    if limit and max(limit, prompt or 0) < (longest or math.inf):
        if (prompt or 1) + completion > limit:
            yield _past_the_engine(context, model, prompt, completion, limit)
    elif longest and (prompt or 1) + completion > max(longest, limit or 0):
        yield _past_the_context(job, prompt or 1, completion, longest)


@check
def later_turns_fit_the_server(context: CheckContext) -> Iterator[Finding]:
    job, model, completion = context.job, context.facts.model, context.job.settings.max_completion_length
    if not (job.engine and model and completion and server_reserves_each_turn(job)):
        return
    longest = context_tokens(job, model)
    limit = job.engine.arguments.max_model_len or longest
    after_prompt = engine_tokens_after_prompt(job, completion)
    prompt = engine_prompt_tokens(job, context.facts.text)
    if not limit or (prompt or 1) + after_prompt <= limit:
        return
    length = rounded_length(lengths_of(job, model, context.facts.text).prompt_tokens + after_prompt, job, model)
    key = job.engine.length_key
    can_be_raised = length >= (prompt or 1) + after_prompt
    raised = Change(f"the prompt + twice max_completion_length {completion:,}", {key: length}) if key else None
    yield SERVER_REJECTS_LATER_TURN.found(
        f"a turn after a tool's result may ask the server for {(prompt or 1) + after_prompt:,} tokens, "
        f"but its length is {limit:,}",
        help=f"Give the server a length of at least {length:,}." if can_be_raised else "Shorten max_completion_length.",
        keys=_length_keys(job),
        correction=raised if can_be_raised else None,
        severity=None if can_be_raised else Severity.WARNING,  # few conversations may come near the model's context
    )


def _past_the_engine(context: CheckContext, model: Model, prompt: int | None, completion: int, limit: int) -> Finding:
    job = context.job
    assert job.engine is not None
    key = job.engine.length_key
    budgeted = max(prompt or 0, lengths_of(job, model, context.facts.text).prompt_tokens)
    length = rounded_length(budgeted + engine_tokens_after_prompt(job, completion), job, model)
    if key is None:  # the length is the sum of the two limits, and a longer prompt limit changes what is trained on
        correction = None
        suggestion = Change("the longest prompt", {"max_prompt_length": prompt}) if prompt else None
        help = f"Set max_prompt_length to {prompt}, or filter the longer prompts out."
    else:
        assumed = Change(f"max_completion_length {completion:,} + an assumed prompt", {key: length})
        correction, suggestion = needed_length(context) or assumed, None
        help = f"Set {key} to at least {length:,}."
    if prompt and prompt >= limit:
        rule, message = PROMPT_TOO_LONG, f"the longest prompt has {prompt:,} tokens, but vLLM takes only {limit:,}"
    else:
        after = f"after the longest prompt ({prompt:,}) " if prompt else ""
        rule = COMPLETIONS_CUT_SHORT
        message = (
            f"vLLM's length of {limit:,} tokens leaves {after}at most {limit - (prompt or 1):,} for a completion, "
            f"but max_completion_length is {completion:,}"
        )
    return rule.found(message, help=help, keys=_length_keys(job), correction=correction, suggestion=suggestion)


def _past_the_context(job: Job, prompt: int, completion: int, longest: int) -> Finding:
    if prompt >= longest:
        return PROMPT_TOO_LONG.found(
            f"the longest prompt has {prompt:,} tokens, but the model's context is {longest:,}",
            help="Filter the longer prompts out of the dataset.",
            keys=["dataset_name"],
            severity=None if job.engine else Severity.WARNING,
        )
    # Asking for all that the context allows is common, and no setting could give more.
    return LENGTH_EXCEEDS_CONTEXT.found(
        f"the model's context of {longest:,} tokens leaves {longest - prompt:,} after the longest prompt, "
        f"but max_completion_length is {completion:,}",
        help=f"Set max_completion_length to {longest - prompt:,}, so that every prompt gets the same room.",
        keys=["max_completion_length"],
        severity=Severity.WARNING,
    )


@check
def engine_batch_limits(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.engine is None:
        return
    arguments = job.engine.arguments
    tokens, sequences, length = arguments.max_num_batched_tokens, arguments.max_num_seqs, arguments.max_model_len
    if not (tokens and sequences):
        return
    if sequences > tokens:
        yield ENGINE_BATCH_LIMIT.found(
            f"vLLM is asked for {sequences:,} sequences at once, but takes only {tokens:,} tokens in one pass",
            help="Lower steps_per_generation or the tensor parallel size.",
            keys=["steps_per_generation", "gradient_accumulation_steps", "vllm_tensor_parallel_size"],
        )
    if length and tokens < length <= vllm.V0_CHUNKS_PREFILL_ABOVE_TOKENS and runs_v0_engine(context):
        yield ENGINE_BATCH_LIMIT.found(
            f"vLLM's V0 engine must take a whole request of {length:,} tokens in one pass, but is allowed {tokens:,}",
            help=f"Keep prompt and completion within {tokens:,} tokens, or use the V1 engine.",
            keys=_length_keys(job),
        )
    key, model, least = job.engine.length_key, context.facts.model, _warm_up_length(job)
    if key and length and length < least:
        can_be_raised = model is not None and least <= (context_tokens(job, model) or least)
        is_certain = job.stack.has(vllm.WARM_UP_IS_KNOWN_TO_CRASH) and "vllm" in job.stack.stated
        yield ENGINE_BATCH_LIMIT.found(
            f"{job.stack.label('vllm')} can crash while it warms up on {tokens:,} tokens, as {sequences} sequences of "
            f"{length:,} hold fewer",
            help=f"Set {key} to at least {least:,}.",
            keys=[key],
            severity=None if is_certain else Severity.WARNING,
            correction=Change("long enough for vLLM's warm-up", {key: least}) if can_be_raised else None,
        )


def _trainer_prompt_tokens(context: CheckContext) -> int | None:
    lengths = context.budget.lengths if context.budget else None
    return None if lengths is None or lengths.prompt_is_assumed else lengths.prompt_tokens


def _length_keys(job: Job) -> list[str]:
    return [(job.engine and job.engine.length_key) or "max_prompt_length", "max_completion_length"]


def _allows_long_lengths(context: CheckContext) -> bool:
    return context.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0").lower() in ("1", "true")
