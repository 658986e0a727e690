"""The crashes in the table of bugs. A log seldom names its releases, so the finding says which have the bug."""

from grpo_launch.checks.bugs import advice, kind_of
from grpo_launch.explain.signature import Signature
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.bugs.bug import Bug, Trace


def _signature(trace: Trace, bugs: list[Bug]) -> Signature:
    """Several rows share a trace where a bug came back."""
    last = bugs[-1]
    upgrade = f"use {last.package} {last.mended_in} or later" if last.mended_in else None
    says = f"with {last.case}, {' or '.join(bug.releases_in_words for bug in bugs)} {last.symptom}"
    return Signature(
        kind_of(last),
        (trace.words,),
        says=says.replace("{", "{{").replace("}", "}}"),
        help=f"{advice(last, upgrade)}.",
        keys=last.keys,
        only_raised=trace.is_raised,
        only_where=trace.matching,
        only_through=trace.through,
    )


_TRACES = dict.fromkeys(bug.trace for bug in BUGS if bug.trace)
SIGNATURES = tuple(_signature(trace, [bug for bug in BUGS if bug.trace == trace]) for trace in _TRACES)
