"""From what a log showed to findings, the root cause first."""

import re
from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.explain.lines import Line, lines_of, quotable
from grpo_launch.explain.places import describe_by_place, users_frame
from grpo_launch.explain.rules import (
    COLLECTIVE_TIMEOUT,
    KILLED,
    NO_FAILURE_SHOWN,
    RENDEZVOUS_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.explain.scan import TAIL_BYTES, Evidence
from grpo_launch.explain.signature import Clue, LogMatch, Role
from grpo_launch.explain.signatures import UNKNOWN, signature_of
from grpo_launch.explain.start_hang import link_hang, start_hang
from grpo_launch.explain.tracebacks import last_exception
from grpo_launch.findings import Finding, Place, Severity
from grpo_launch.secrets import redact
from grpo_launch.upstream.trl.settings import SERVER_ARGUMENTS

_ENDS_OF_A_WAIT = (COLLECTIVE_TIMEOUT, KILLED, RENDEZVOUS_FAILED)
_MOST_FAILURES = 3  # beyond these, they follow from the first


def diagnose(evidence: Evidence, source: str) -> list[Finding]:
    def shown(log_match: LogMatch, severity: Severity | None, *notes: str) -> Finding:
        finding = _finding(log_match, evidence)
        place = Place(source, log_match.line_number, quotable(log_match.text))
        return replace(finding, severity=severity or finding.severity, place=place, notes=(*finding.notes, *notes))

    failures = failures_in(evidence)
    findings = [shown(log_match, Severity.ERROR) for log_match in failures]
    if all(each.role is Role.ECHO or each.signature.rule in _ENDS_OF_A_WAIT for each in failures):
        findings[:0] = start_hang(evidence.clues, source)
    findings = findings or [*_refusal(evidence.tail, source), *link_hang(evidence.tail, source)]
    for log_match in evidence.overcome.values():
        if log_match.role is Role.CAUSE and (log_match.is_the_runs_own or log_match.line.reports_an_error):
            findings.append(shown(log_match, Severity.WARNING, "training went on after this, and finished"))
    findings += [shown(log_match, None) for log_match in evidence.risks.values()]
    of_the_steps = evidence.steps.findings(has_finished=Clue.FINISH in evidence.clues)
    findings += [replace(finding, place=Place(source)) for finding in of_the_steps]
    if not findings and Clue.FINISH not in evidence.clues:
        what = (
            "no failure that is known, no fatal exception and no end of training" if evidence.size_bytes else "nothing"
        )
        findings.append(NO_FAILURE_SHOWN.found(f"the log shows {what}", place=Place(source)))
    first_of_each = {finding.code: finding for finding in reversed(findings)}
    kept = [finding for finding in findings if first_of_each[finding.code] is finding]
    return sorted(kept, key=lambda finding: finding.severity is not Severity.ERROR)


def failures_in(evidence: Evidence) -> list[LogMatch]:
    """What ended the run: a known cause before a mere ending, the latest attempt's first, then in the log's order."""
    seen = sorted(evidence.recent.values(), key=_order) + sorted(_not_outlived(evidence), key=_order)
    seen.sort(key=lambda log_match: log_match.role)
    if not seen or seen[0].role is Role.CAUGHT:
        # Nothing says that the run failed, unless a launcher does or the log stops there.
        has_echo = any(log_match.role is Role.ECHO for log_match in seen)
        last = [each for each in seen if each in evidence.recent.values() and (has_echo or _ends_log(each, evidence))]
        seen = last or [each for each in seen if each.role is Role.ECHO]
    if not seen or seen[0].role is Role.ECHO:
        return _bare_exception(evidence, has_echo=bool(seen)) or seen[:1]
    first, *others = seen
    # An exception that nothing explains is worth seeing if it came before the cause; all else after it is its effect.
    kept = [
        each for each in others if each.role is Role.CAUSE or (each.role is Role.ENDING and each.offset < first.offset)
    ]
    return [first, *kept][:_MOST_FAILURES]


def _not_outlived(evidence: Evidence) -> Iterator[LogMatch]:
    """Training steps came after these. The run went on from them, unless a buffer only wrote those steps late."""
    ends_otherwise = any(each.role <= Role.ENDING for each in evidence.recent.values())
    echoes = [each.offset for each in evidence.earlier.values() if each.role is Role.ECHO]
    for log_match in evidence.earlier.values():
        was_reported = any(offset >= log_match.offset for offset in echoes)
        if ends_otherwise:
            counts = log_match.is_the_runs_own and not was_reported  # or it ended an attempt before the last
        else:
            is_plain = log_match.role is Role.CAUSE and log_match.line.reports_an_error
            counts = log_match.is_the_runs_own or was_reported or is_plain
        if counts:
            yield log_match


def _order(log_match: LogMatch) -> tuple[Role, int]:
    return log_match.role, log_match.offset


def _ends_log(log_match: LogMatch, evidence: Evidence) -> bool:
    last_lines = [line for line in lines_of(evidence.tail) if line.strip()][-3:]
    last_text = log_match.chain[-1].text if log_match.chain else log_match.text
    is_last = any(last_text[:80] in line for line in last_lines)
    return is_last and Clue.FINISH not in evidence.clues


def _bare_exception(evidence: Evidence, *, has_echo: bool) -> list[LogMatch]:
    """The last lines of an excerpt that has no traceback."""
    log_matches = (*evidence.recent.values(), *evidence.earlier.values(), *evidence.overcome.values())
    if Clue.FINISH in evidence.clues or b"Traceback" in evidence.tail or any(each.chain for each in log_matches):
        return []
    after_last_step = evidence.tail.rpartition(Clue.STEP.value[0].encode())[2]
    raised = last_exception(after_last_step)
    if raised is None:
        return []
    signature, text = signature_of([raised])
    if has_echo and signature.role is Role.ECHO:
        return []
    lines_after = evidence.tail.rpartition(text[:40].encode())[2].count(b"\n")
    offset, line_number = evidence.size_bytes - TAIL_BYTES, evidence.line_count + 1 - lines_after
    return [LogMatch(signature, signature.role, Line("", text), offset, line_number, text, chain=(raised,))]


def _refusal(tail: bytes, source: str) -> Iterator[Finding]:
    """grpo-launch's own verdict."""
    if verdict := next((line for line in lines_of(tail) if line.startswith("refused: ")), None):
        yield UNKNOWN_FAILURE.found(
            "grpo-launch refused this run before it started",
            help="Its errors are in the log, each with its fix.",
            place=Place(source, text=quotable(verdict)),
        )


def _finding(log_match: LogMatch, evidence: Evidence) -> Finding:
    signature = log_match.signature
    if signature.describe:
        finding = signature.describe(log_match, evidence.clues)
    elif signature is UNKNOWN:
        finding = describe_by_place(log_match)
    else:
        figures = re.search(signature.figures, log_match.text)
        message = signature.says.format(**figures.groupdict()) if signature.says and figures else log_match.text
        finding = signature.rule.found(quotable(message), help=signature.help, keys=signature.keys)
    if log_match.role is not Role.ECHO and (frame := users_frame(log_match.chain)):
        finding = replace(finding, notes=(quotable(f"your code: {frame}"), *finding.notes))
    if log_match.is_a_servers(evidence.clues):
        finding = _for_a_server(finding)
    # A check may rest on an estimate, and be overruled. This happened.
    return replace(finding, rule=replace(finding.rule, estimated=False), message=redact(finding.message))


def _for_a_server(finding: Finding) -> Finding:
    """The recipe's vllm_* keys do not reach one."""
    help, keys = finding.help, finding.keys
    for key, argument in SERVER_ARGUMENTS.items():
        flag = f"--{argument.replace('_', '-')}"
        help = re.sub(rf"\b{key}\b", f"the server's {flag} (launch.server.{argument})", help)
        keys = tuple(f"launch.server.{argument}" if each == key else each for each in keys)
    return replace(finding, help=help, keys=keys)
