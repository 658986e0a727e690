"""What a plan allows for where a completion has several turns."""

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.conversations import results_are_unbounded, tool_rounds
from grpo_launch.estimate.memory.lengths import Lengths
from grpo_launch.facts.text import Text
from grpo_launch.units import plural

_LISTED_TOOLS = 6


def conversation_rows(job: Job, text: Text, lengths: Lengths) -> list[tuple[str, str]]:
    rollouts, rows = job.script.rollouts, []
    if rollouts.is_custom:
        rows.append(("rollout", "the script's rollout_func generates, and TRL does not cut what it returns"))
    if rollouts.calls_tools:
        rows += [("tools", _tools(job, text)), ("turns", _turns(job, lengths))]
    return rows


def _tools(job: Job, text: Text) -> str:
    rollouts, tool_use = job.script.rollouts, text.tool_use
    names = rollouts.tool_names
    listed = ", ".join(names[:_LISTED_TOOLS]) + f" and {len(names) - _LISTED_TOOLS} more" * (len(names) > _LISTED_TOOLS)
    parts = [listed or "the script's"] if names or rollouts.has_tools else []
    if tool_use.preamble_tokens:
        parts.append(f"an empty prompt has {tool_use.preamble_tokens:,} tokens with them")
    if tool_use.observation_tokens is not None:
        rows = plural(tool_use.observed_rows, "row")
        parts.append(f"first observations add up to {tool_use.observation_tokens:,} on {rows}")
    elif rollouts.has_environment and not (job.script.has_built_its_trainer and tool_use.prompts_are_whole):
        parts.append(
            f"with first observations, rehearsed prompts had up to {text.rehearsed_prompt_tokens:,}"
            if text.rehearsed_prompt_tokens
            else "what the environment adds to a prompt is not measured"
        )
    return "; ".join(parts) or "an environment without any"


def _turns(job: Job, lengths: Lengths) -> str:
    rounds = tool_rounds(job)
    if rounds == 0:
        return "1, so no tool is called"
    turns = "any number" if rounds is None else f"up to {rounds + 1:,}"
    fate = "is cut" if results_are_unbounded(job) else "is dropped"
    return (
        f"{turns}, in {lengths.completion_tokens:,} tokens with the tools' results; "
        f"a result that does not fit {fate}, and ends the conversation"
    )
