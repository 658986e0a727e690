"""The sequence lengths to budget for."""

import math
import sys
from dataclasses import dataclass

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.conversations import engine_tokens_after_prompt
from grpo_launch.estimate.memory.engine.setup import default_max_model_len
from grpo_launch.facts.images import RowImages
from grpo_launch.facts.model import Model
from grpo_launch.facts.text import Text
from grpo_launch.findings import Dependency
from grpo_launch.units import round_up
from grpo_launch.upstream import trl
from grpo_launch.upstream.constraints import mapping_of

# TRL's own default limit, for as long as it had one.
_LEAST_ASSUMED_PROMPT_TOKENS = 512
_LENGTH_STEP_TOKENS = 64
_RARE = 0.01  # a batch that is less likely than this is not budgeted for
_ENGINE_LENGTH_KEYS = ("vllm_max_model_length", "vllm_max_model_len", "launch.server.max_model_len")


@dataclass(frozen=True)
class Lengths:
    prompt_tokens: int  # the longest that the trainer sees
    mean_prompt_tokens: int
    completion_tokens: int
    prompt_is_assumed: bool
    image_rows: tuple[RowImages, ...] = ()  # those with the most image tokens
    alike_prompts: int = 1  # the most that are expected to be of one length in a batch

    @property
    def request_tokens(self) -> int:
        """A typical prompt with a completion that runs to its limit."""
        return self.mean_prompt_tokens + self.completion_tokens


def lengths_of(job: Job, model: Model, text: Text) -> Lengths:
    cap = job.settings.max_prompt_length if job.stack.has(trl.TRUNCATES_PROMPTS) else None
    known = known_prompt_tokens(job, text)
    longest = known or cap or _assumed_prompt_tokens(text)
    prompt_tokens = min(longest, cap or longest)
    limit = (job.engine and job.engine.arguments.max_model_len) or context_tokens(job, model) or 2 * prompt_tokens
    _, sampled_tokens = sampling_limit(job)
    is_measured = known and known == text.longest_prompt_tokens
    mean = text.mean_prompt_tokens if is_measured else None
    return Lengths(
        prompt_tokens=prompt_tokens,
        mean_prompt_tokens=min(mean or prompt_tokens, prompt_tokens),
        completion_tokens=max(1, job.settings.max_completion_length or limit - prompt_tokens, sampled_tokens or 0),
        prompt_is_assumed=known is None,
        image_rows=text.heaviest_rows,
        alike_prompts=_alike_prompts(text, cap) if is_measured else 1,
    )


def _alike_prompts(text: Text, cap_tokens: int | None) -> int:
    train = text.data.train if text.data else None
    if not (train and train.prompts_by_tokens):
        return 1
    truncated = train.prompts_longer_than(cap_tokens - 1) if cap_tokens else 0
    share = max(train.prompts_of_the_commonest_length, truncated) / train.rows
    return 1 + int(math.log(_RARE, share)) if share < 1 else sys.maxsize


def _assumed_prompt_tokens(text: Text) -> int:
    use, counted = text.tool_use, text.longest_text_tokens
    if not use.prompts_are_whole:
        added = _LEAST_ASSUMED_PROMPT_TOKENS if use.observation_tokens is None else use.observation_tokens
        counted = max(counted, use.preamble_tokens) + added
    return max(_LEAST_ASSUMED_PROMPT_TOKENS, text.implied_prompt_tokens, counted, text.seen_prompt_tokens)


def known_prompt_tokens(job: Job, text: Text) -> int | None:
    """The longest prompt as measured, or else as the user states it. None: any figure would be a guess."""
    if text.longest_prompt_tokens and Dependency.DATA not in job.script.overrides:
        return text.longest_prompt_tokens
    stated = job.launch.max_prompt_tokens
    return stated and max(stated, text.longest_text_tokens, text.seen_prompt_tokens)


def implied_prompt_tokens(job: Job, model: Model | None) -> int:
    """The longest prompt that the recipe makes room for, whether or not this release reads the key that says so."""
    context = (context_tokens(job, model) if model else None) or math.inf
    completion = job.settings.max_completion_length
    lengths = (_written_tokens(job, key) for key in _ENGINE_LENGTH_KEYS if job.engine)
    # The model's whole context is vLLM's default, and says nothing about the prompts.
    rooms = (
        length - engine_tokens_after_prompt(job, completion) for length in lengths if completion and length < context
    )
    return int(min(max([_written_tokens(job, "max_prompt_length"), *rooms]), context))


def _written_tokens(job: Job, key: str) -> int:
    written = str(job.written(key))
    return int(written) if written.isdecimal() else 0


def sampling_limit(job: Job) -> tuple[str, int | None]:
    """Its name in `generation_kwargs`, and its value. TRL lays those over its own arguments, so it wins."""
    name = "max_tokens" if job.engine else "max_new_tokens"
    limit = mapping_of(job.value, "generation_kwargs").get(name)
    return name, limit if isinstance(limit, int) else None


def engine_prompt_tokens(job: Job, text: Text) -> int | None:
    """The longest prompt that vLLM will be sent, if that is known."""
    longest = known_prompt_tokens(job, text)
    cap = job.settings.max_prompt_length if job.stack.has(trl.ENGINE_GETS_TRUNCATED_PROMPTS) else None
    return min(longest, cap) if longest and cap else longest


def context_tokens(job: Job, model: Model) -> int | None:
    """The longest sequence that the model takes. vLLM works that out its own way, from the RoPE scaling."""
    return default_max_model_len(model, job.stack) if job.engine else model.context_tokens


def rounded_length(tokens: int, job: Job, model: Model) -> int:
    """An engine length that holds `tokens`, in whole KV blocks, within the model's context."""
    rounded = round_up(tokens, _LENGTH_STEP_TOKENS)
    return min(rounded, context_tokens(job, model) or rounded)
