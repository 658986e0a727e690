"""The reward of the training cases. TRL's own script imports it, which is the way into an otherwise untouched run."""

import functools

from grpo_launch.worker.hooks import Harmless, after_import

from . import report
from .engine import report_engine

_lengths = []


def by_position(completions, completion_ids=None, **columns):
    """It differs within a group, so advantages and gradients are not zero."""
    if completion_ids is not None:
        _lengths.extend(map(len, completion_ids))
        report(shortest_completion_tokens=min(_lengths))
    return [float(position % 2) for position in range(len(completions))]


def _watch_engine(module):
    construct = module.LLM.__init__

    @functools.wraps(construct)
    def construct_and_report(llm, *args, **kwargs):
        construct(llm, *args, **kwargs)
        with Harmless("reading vLLM's pool"):
            report_engine(llm)

    module.LLM.__init__ = construct_and_report


after_import("vllm.entrypoints.llm", _watch_engine)
