"""A plan, findings or an answer, for a person at a terminal or reading a log."""

import shlex
from collections.abc import Iterable
from typing import TextIO

from rich.text import Text

from grpo_launch.findings import COMMAND_MARK, Finding, Place, Severity
from grpo_launch.planner.fit import Fit
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.report import wording
from grpo_launch.report.bars import gpu_lines
from grpo_launch.report.fit_tables import comparison_table, fewest_gpus_table
from grpo_launch.report.rehearsal import limits_briefly, table_lines, what_was_rehearsed
from grpo_launch.report.screen import Screen
from grpo_launch.report.trial import trial_table
from grpo_launch.run.commands.command import Invocation
from grpo_launch.units import shortened

_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_VERDICT_STYLES = {Verdict.READY: "bold green", Verdict.CORRECTED: "bold green", Verdict.REFUSED: "bold red"}


def print_findings(findings: Iterable[Finding], file: TextIO) -> None:
    screen = Screen(file)
    if lines := _findings(screen, findings):
        screen.write(lines[:-1])


def print_plan(plan: Plan, invocation: Invocation | None, file: TextIO) -> None:
    screen = Screen(file)
    lines = _findings(screen, plan.findings)
    if rehearsal := plan.facts.rehearsal:
        lines += table_lines(screen, rehearsal)
    for label, text in wording.summary(plan):
        lines += screen.wrapped(label.ljust(9), text, "dim")
    for budget in wording.fullest_gpus(plan):
        lines += [Text(), *gpu_lines(screen, budget)]
    if plan.trial:
        lines += [Text(), *(Text(row) for row in trial_table(plan.trial))]
    lines.append(Text())
    for text in wording.skipped_briefly(plan):
        lines += screen.wrapped("skipped: ", text, "dim", "dim", indent=2)
    if rehearsal:
        lines += screen.wrapped("rehearsed: ", what_was_rehearsed(rehearsal), "dim", indent=2)
        for text in limits_briefly(rehearsal):
            lines += screen.wrapped("not rehearsed: ", text, "dim", "dim", indent=2)
    lines += _verdict(screen, plan)
    lines += [_command(screen, shlex.join(command.argv)) for command in (invocation.commands if invocation else ())]
    screen.write(lines)


def print_fit(fit: Fit, file: TextIO) -> None:
    screen = Screen(file)
    lines = _findings(screen, (finding for finding in fit.plan.findings if finding.severity is Severity.ERROR))
    lines.append(Text("On these GPUs, with every other setting as planned:", "bold"))
    limits = {
        "max_completion_length": fit.longest_completion_tokens,
        "per_device_train_batch_size": fit.largest_micro_batch,
    }
    lines += [Text(f"  {key:<29}{f'up to {most:,}' if most else 'none fits'}") for key, most in limits.items()]
    for title, rows in (fewest_gpus_table(fit), comparison_table(fit)):
        lines += [Text(), *screen.wrapped("", title, style="bold"), *(Text(screen.clean(row)) for row in rows)]
    lines.append(Text())
    for each in fit.plan.assumptions:
        lines += screen.wrapped("assumed: ", f"{each.message}. {each.help}", "bold yellow", indent=2)
    screen.write([*lines, *screen.wrapped("", wording.TRUST, style="dim")])


def _findings(screen: Screen, findings: Iterable[Finding]) -> list[Text]:
    lines: list[Text] = []
    for finding, remarks in wording.with_remarks(findings):
        lead = f"{finding.severity.value}[{finding.code}]: "
        lines += screen.wrapped(lead, finding.message, _SEVERITY_STYLES[finding.severity], "bold", indent=4)
        lines += _place(screen, finding.place)
        for label, text in remarks:
            prose, _, command = text.partition(COMMAND_MARK)
            lines += screen.wrapped(f"   = {label}: ", prose, "green" if label == "fixed" else "dim", indent=5)
            lines += [_command(screen, command)] if command else []
        lines.append(Text())
    return lines


def _command(screen: Screen, line: str) -> Text:
    """Never folded, so that it can be pasted."""
    return Text.assemble(("$ ", "dim"), screen.clean(line))


def _place(screen: Screen, place: Place | None) -> list[Text]:
    if place is None:
        return []
    lines = [Text.assemble(("  --> ", "dim"), screen.clean(str(place)))]
    if place.text:
        quoted = screen.clean(place.text.strip().partition("\n")[0])
        lines.append(Text.assemble(("   |  ", "dim"), shortened(quoted, screen.width - 6)))
    return lines


def _verdict(screen: Screen, plan: Plan) -> list[Text]:
    assumed = wording.assumption_sentences(plan)
    style = _SEVERITY_STYLES[Severity.WARNING] if assumed else _VERDICT_STYLES[plan.verdict]
    lines = screen.wrapped(f"{plan.verdict.value}: ", wording.verdict_sentence(plan), style)
    for each in plan.corrections:
        before, after = wording.before_and_after(each)
        lines += screen.wrapped("  ", f"{each.key}: {before} -> {after}", indent=4)
    for sentence in assumed:
        lines += screen.wrapped("assumed: ", sentence, style, indent=2)
    if plan.budget and plan.budget.gpus:
        lines += screen.wrapped("", wording.trust_sentence(plan), style="dim")
    return lines
