"""What a rehearsal found, and what its count of the memory means for the plan."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.estimate.memory.lengths import lengths_of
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
PROMPT_PAST_THE_ASSUMED = Rule(
    "prompt-past-the-assumed",
    Severity.WARNING,
    cause="A rehearsal scored a longer prompt than a launch, which cannot measure it, would plan for.",
    fix="State the longest prompt in launch.max_prompt_tokens.",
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


@check
def prompt_past_the_assumed(context: CheckContext) -> Iterator[Finding]:
    text, model = context.facts.text, context.facts.model
    if not (model and context.budget and text.rehearsed_prompt_tokens):
        return
    tokens = context.budget.lengths.prompt_tokens
    unrehearsed = lengths_of(context.job, model, replace(text, rehearsed_prompt_tokens=0)).prompt_tokens
    if tokens > unrehearsed:
        yield PROMPT_PAST_THE_ASSUMED.found(
            f"this plan is for a rehearsed prompt of {tokens:,} tokens, but a launch would assume {unrehearsed:,}",
            help=f"Launch with --launch.max_prompt_tokens {tokens}, or more if other prompts are longer.",
        )
