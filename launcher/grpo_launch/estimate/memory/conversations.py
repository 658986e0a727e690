"""How far a conversation with tools grows past its prompt."""

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.upstream import trl

ROUNDS_KEY = "max_tool_calling_iterations"


def tool_rounds(job: Job) -> int | None:
    """How often results are handed back for another turn. None: until the tokens run out."""
    if not job.script.rollouts.calls_tools:
        return 0
    rounds = job.value(ROUNDS_KEY) if ROUNDS_KEY in job.keys else None
    if not isinstance(rounds, int) or (rounds == 0 and not job.stack.has(trl.ZERO_ITERATIONS_MEANS_NONE)):
        return None
    return max(0, rounds)


def has_later_turns(job: Job) -> bool:
    return tool_rounds(job) != 0


def results_are_unbounded(job: Job) -> bool:
    """Whether only the engine's length, or the model's context, limits what a later turn starts from."""
    return has_later_turns(job) and not job.stack.has(trl.DROPS_RESULTS_PAST_THE_COMPLETION)


def history_tokens(job: Job, completion_tokens: int) -> int:
    """The earlier turns and results that the last turn starts from, beside the prompt."""
    return completion_tokens if has_later_turns(job) else 0


def server_reserves_each_turn(job: Job) -> bool:
    """vLLM's own server rejects a request unless its prompt and all of max_tokens fit."""
    return has_later_turns(job) and job.engine_mode is EngineMode.SERVER and job.stack.has(trl.SERVER_IS_VLLMS_OWN)


def engine_tokens_after_prompt(job: Job, completion_tokens: int) -> int:
    """The room that the engine's length must leave after the prompt, for it to cut and reject nothing."""
    if server_reserves_each_turn(job):
        return history_tokens(job, completion_tokens) + completion_tokens
    # TRL asks for a turn after a result that fills the completion, and the engine needs room for one token of it.
    return completion_tokens + has_later_turns(job)
