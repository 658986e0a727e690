"""The crashes in the tables of bugs and breaks. A log seldom names its releases, so the finding says which have it."""

from grpo_launch.checks.bugs import advice, rule_of
from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.explain.signature import Signature
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.bugs.bug import Bug, Trace
from grpo_launch.upstream.faults import BREAKS, Break


def _signature(trace: Trace, bugs: list[Bug]) -> Signature:
    """Several rows share a trace where a bug came back."""
    last = bugs[-1]
    upgrade = f"use {last.package} {last.fixed_in} or later" if last.fixed_in else None
    says = f"with {last.case}, {' or '.join(bug.releases_in_words for bug in bugs)} {last.symptom}"
    return Signature(
        rule_of(last),
        (trace.message,),
        says=says.replace("{", "{{").replace("}", "}}"),
        help=f"{advice(last, upgrade)}.",
        keys=last.keys,
        only_raised=trace.is_raised,
        only_where=trace.matching,
        only_through=trace.through,
    )


def _of_a_break(fault: Break, message: str) -> Signature:
    first, second = fault.ranges
    ways = [f"{first.package} {first.before} or later"] if first.before else []
    ways += [
        f"{second.package} before {second.since}" if second.since else f"{second.package} {second.before} or later"
    ]
    return Signature(
        UNSUPPORTED_VERSIONS,
        (message,),
        says=f"these releases of {first.package} and {second.package} do not go together: {fault.cause}",
        help=f"Use {', or '.join(ways)}. `grpo-launch RECIPE --dry-run` gives the `pip install` line.",
        only_raised=True,
    )


_TRACES = dict.fromkeys(bug.trace for bug in BUGS if bug.trace)
SIGNATURES = (
    *(_signature(trace, [bug for bug in BUGS if bug.trace == trace]) for trace in _TRACES),
    *(_of_a_break(fault, fault.message) for fault in BREAKS if fault.message),
)
