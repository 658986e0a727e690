"""How long sequences are on average, and how long the longest of a batch is, for which the others wait."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import exp, inf
from statistics import NormalDist

from grpo_launch.estimate.memory.lengths import Lengths
from grpo_launch.estimate.time.constants import LENGTH_SIGMA
from grpo_launch.facts.text import Text

# The normal distribution in steps, with more of the upper tail, where the longest of thousands lies.
_Z_SCORES = [step / 4 for step in range(-12, 17)]
_CUMULATIVE = (*(NormalDist().cdf((low + high) / 2) for low, high in pairwise(_Z_SCORES)), 1.0)
_SCALES = [exp(step / 200) for step in range(-200, 500)]


@dataclass(frozen=True)
class Distribution:
    tokens: tuple[float, ...]  # ascending
    cumulative: tuple[float, ...]  # the share of sequences that are no longer

    @cached_property
    def mean(self) -> float:
        return self.longest_of(1)

    @cached_property
    def mean_position(self) -> float:
        """How many of its sequence's tokens come before a token, on average."""
        return Distribution(tuple(tokens**2 / 2 for tokens in self.tokens), self.cumulative).mean / self.mean

    def longest_of(self, count: int) -> float:
        steps = pairwise(share**count for share in (0.0, *self.cumulative))
        return sum(tokens * (above - below) for tokens, (below, above) in zip(self.tokens, steps, strict=True))


@lru_cache(maxsize=64)
def completion_lengths(mean_tokens: float, limit_tokens: float = inf) -> Distribution:
    """The log-normal distribution that has this mean once it is cut off at the limit."""

    def with_median(scale: float) -> Distribution:
        lengths = (min(limit_tokens, mean_tokens * scale * exp(LENGTH_SIGMA * z)) for z in _Z_SCORES)
        return Distribution(tuple(lengths), _CUMULATIVE)

    index = bisect_left(_SCALES, mean_tokens, hi=len(_SCALES) - 1, key=lambda scale: with_median(scale).mean)
    return with_median(_SCALES[index])


def prompt_lengths(text: Text, lengths: Lengths) -> Distribution:
    """As measured. Prompts that were not are all taken to be of the length that memory is planned for."""
    counts = text.data.train.prompts_by_tokens if text.data and text.data.train else {}
    if not counts or lengths.prompt_is_assumed or lengths.prompt_tokens > text.longest_text_tokens:
        return Distribution((lengths.mean_prompt_tokens,), (1.0,))
    return _binned(tuple(counts.items()), lengths.prompt_tokens)


@lru_cache(maxsize=8)
def _binned(counts: tuple[tuple[int, int], ...], limit_tokens: int) -> Distribution:
    """In a few steps, as a search asks about it many times."""
    tokens, prompts = zip(*sorted(counts), strict=True)
    ranks = list(accumulate(prompts))
    middles = ((below + above) / 2 for below, above in pairwise((0.0, *_CUMULATIVE)))
    quantiles = (tokens[bisect_left(ranks, share * ranks[-1])] for share in middles)
    return Distribution(tuple(min(limit_tokens, each) for each in quantiles), _CUMULATIVE)
