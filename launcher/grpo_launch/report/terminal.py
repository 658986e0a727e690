"""A plan, findings or an answer, for a person at a terminal or reading a log."""

import shlex
from collections.abc import Iterable
from typing import TextIO

from rich.text import Text

from grpo_launch.findings import Change, Finding, Place, Severity, Skipped
from grpo_launch.planner.fit import Fit
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.report import wording
from grpo_launch.report.bars import gpu_lines
from grpo_launch.report.screen import Screen
from grpo_launch.run.command import Invocation

_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_VERDICT_STYLES = {Verdict.READY: "bold green", Verdict.CORRECTED: "bold green", Verdict.REFUSED: "bold red"}
_MOST_CHARTS = 4  # GPUs that differ only in what is free would otherwise fill the screen


def print_findings(findings: Iterable[Finding], file: TextIO) -> None:
    screen = Screen(file)
    if lines := _findings(screen, findings):
        screen.write(lines[:-1])


def print_plan(plan: Plan, invocation: Invocation | None, file: TextIO) -> None:
    screen = Screen(file)
    lines = _findings(screen, plan.findings)
    for label, text in wording.summary(plan):
        lines += screen.wrapped(label.ljust(9), text, "dim")
    fullest = sorted(plan.budget.gpus if plan.budget else (), key=lambda budget: budget.spare_bytes)[:_MOST_CHARTS]
    for budget in sorted(fullest, key=lambda budget: budget.gpu.index):
        lines += [Text(), *gpu_lines(screen, budget)]
    lines += [Text(), *_skipped(screen, plan.skipped), *_verdict(screen, plan)]
    for command in invocation.commands if invocation else ():
        lines.append(Text.assemble(("$ ", "dim"), screen.clean(shlex.join(command.argv))))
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
    lines += [Text(), Text("Fewest GPUs for this recipe, with safe corrections but no new offload:", "bold")]
    for name, needed in fit.fewest_gpus.items():
        strategy = wording.strategy_name(needed.strategy) if needed and needed.count > 1 else ""
        lines.append(
            Text(
                f"  {name:<12}{needed.count if needed else '-':>4}  {strategy if needed else 'no number fits'}".rstrip()
            )
        )
    screen.write([*lines, Text(), *screen.wrapped("", wording.TRUST, style="dim")])


def _findings(screen: Screen, findings: Iterable[Finding]) -> list[Text]:
    lines: list[Text] = []
    shown: list[Change] = []  # one change often mends several findings
    for finding in findings:
        lead = f"{finding.severity.value}[{finding.code}]: "
        lines += screen.wrapped(lead, finding.message, _SEVERITY_STYLES[finding.severity], "bold", indent=4)
        lines += _place(screen, finding.place)
        for label, text in _remarks(finding, shown):
            lines += screen.wrapped(f"   = {label}: ", text, "green" if label == "fixed" else "dim", indent=5)
        shown += finding.fixed_by
        lines.append(Text())
    return lines


def _remarks(finding: Finding, shown: list[Change]) -> list[tuple[str, str]]:
    remarks = [("note", note) for note in finding.notes]
    if finding.fixed_by:
        changes = [wording.describe_change(change) for change in finding.fixed_by if change not in shown]
        return remarks + [("fixed", change) for change in changes or ["by the change above"]]
    if finding.workaround:
        return [*remarks, ("workaround", finding.workaround.description)]
    return [*remarks, ("help", wording.help_of(finding))]


def _place(screen: Screen, place: Place | None) -> list[Text]:
    if place is None:
        return []
    lines = [Text.assemble(("  --> ", "dim"), screen.clean(str(place)))]
    if place.text:
        quoted = screen.clean(place.text.strip().partition("\n")[0])
        room = screen.width - 6
        lines.append(Text.assemble(("   |  ", "dim"), quoted if len(quoted) <= room else f"{quoted[: room - 3]}..."))
    return lines


def _skipped(screen: Screen, skipped: Iterable[Skipped]) -> list[Text]:
    checks_by_reason: dict[str, list[str]] = {}
    for each in skipped:
        checks_by_reason.setdefault(each.reason, []).append(each.check)
    return [
        line
        for reason, checks in checks_by_reason.items()
        for line in screen.wrapped("skipped: ", f"{', '.join(checks)} ({reason})", "dim", "dim", indent=2)
    ]


def _verdict(screen: Screen, plan: Plan) -> list[Text]:
    lines = screen.wrapped(f"{plan.verdict.value}: ", wording.verdict_sentence(plan), _VERDICT_STYLES[plan.verdict])
    for each in plan.corrections:
        before = wording.as_written(each.before) if each.before is not None else "unset"
        after = wording.as_written(each.after) if each.after is not None else "dropped"
        lines += screen.wrapped("  ", f"{each.key}: {before} -> {after}", indent=4)
    if plan.budget and plan.budget.gpus:
        lines += screen.wrapped("", wording.TRUST, style="dim")
    return lines
