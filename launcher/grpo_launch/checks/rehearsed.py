"""What a rehearsal found, and what its count of the memory means for the plan."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.units import gib

COUNTED_MEMORY = Rule(
    "counted-memory",
    Severity.NOTE,
    cause="A rehearsal counted the trainer's tensors, and the count differs from the formulas by more than 5%, or "
    "replaces them.",
    fix="A later launch plans from the formulas again. Put this plan's changes into your recipe or script; if the "
    "formulas refuse what the count fits, add `--ignore out-of-memory`.",
)


@check
def rehearsal_findings(context: CheckContext) -> Iterator[Outcome]:
    if rehearsal := context.facts.rehearsal:
        yield from rehearsal.findings


@check
def counted_memory(context: CheckContext) -> Iterator[Finding]:
    count = context.facts.rehearsal and context.facts.rehearsal.memory
    if not (count and (count.differs or count.replaces_formulas_for)):
        return
    message = (
        f"the rehearsal counted {gib(count.peak.counted_bytes)} of tensors at a rank's peak, "
        f"and the formulas give {gib(count.peak.formula_bytes)}"
    )
    if reason := count.replaces_formulas_for:
        yield COUNTED_MEMORY.found(message, notes=[f"this plan uses the count, because of {reason}"])
    else:
        yield COUNTED_MEMORY.found(message, help="This plan uses the formulas. Only a run on the GPUs can settle it.")
