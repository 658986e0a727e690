"""A rehearsal's problems as findings, and its limits as what was not rehearsed."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from grpo_launch.checks.trainable import NOTHING_TO_TRAIN
from grpo_launch.disk import shown_path
from grpo_launch.explain import explain_log
from grpo_launch.explain.places import help_for_a_reward
from grpo_launch.explain.rules import (
    BAD_REWARDS,
    COMPLETIONS_MISCOUNTED,
    NO_FAILURE_SHOWN,
    REWARD_FAILED,
    TRAINER_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.findings import Finding, Place, Rule, Severity, Skipped
from grpo_launch.protocol import rehearsal as protocol
from grpo_launch.protocol.rehearsal import Input, Limit, Phase, Problem, ProblemKind
from grpo_launch.units import shortened

SCRIPT_FAILED = Rule(
    "script-failed",
    Severity.ERROR,
    cause="The script raised an exception in a rehearsal, at a point where the real run would raise it too.",
    fix="Fix what the exception names. If only this machine lacks a file, rehearse where the run will be.",
)
REWARD_NEEDS_TEXT = Rule(
    "reward-needs-text",
    Severity.ERROR,
    cause="A reward function reads a completion as text, but with chat prompts it is a list of messages.",
    fix='The prompts are chats, so a completion is a list of messages. Its text is completion[0]["content"].',
)
CONSTANT_REWARD = Rule(
    "constant-reward",
    Severity.WARNING,
    cause="A reward function gave every completion of a rehearsal the same value. If it does so in the run, it "
    "teaches nothing.",
    fix="Pass a completion that should score differently with `--completions FILE`.",
)
TOOL_FAILED = Rule(
    "tool-failed",
    Severity.WARNING,
    cause="A tool raised an exception on made-up arguments. TRL gives the model the message as the tool's answer.",
    fix="If it fails whatever the arguments are, the run goes on and the model never gets a result.",
)
REWARD_HANGS = Rule(
    "reward-hangs",
    Severity.WARNING,
    cause="One call of a reward function or a tool took most of a rehearsal's time limit.",
    fix="Give it a timeout. Look for a loop, a regular expression that backtracks, or a service that does not answer.",
)

_WHEN = {
    Phase.SETUP: "before the first step",
    Phase.GENERATE: "while generating",
    Phase.REWARD: "while taking the rewards",
    Phase.SCORE: "while scoring",
    Phase.BACKWARD: "in a training pass",
    Phase.OPTIMIZER_STEP: "in the optimizer step",
    Phase.LOG: "at the end of a step",
    Phase.EVALUATE: "in the evaluation",
}
_OF_A_FUNCTION: dict[ProblemKind, tuple[Rule, str | None]] = {
    ProblemKind.TEXT_FOR_MESSAGES: (REWARD_NEEDS_TEXT, None),
    ProblemKind.MESSAGES_FOR_TEXT: (REWARD_FAILED, "The prompts are plain text, so a completion is a string."),
    ProblemKind.WRONG_COUNT: (BAD_REWARDS, "Return one reward for each completion, with None for one that it skips."),
    ProblemKind.WRONG_ROLLOUT_COUNT: (
        COMPLETIONS_MISCOUNTED,
        "Return one completion for each prompt that it is given. They are repeated num_generations times already.",
    ),
    ProblemKind.NOT_NUMBERS: (BAD_REWARDS, "Return a list with one number, or None, for each completion."),
    ProblemKind.NOT_FINITE: (BAD_REWARDS, "Return a finite number, or None for a completion that it cannot score."),
    ProblemKind.ALWAYS_NONE: (CONSTANT_REWARD, None),
    ProblemKind.CONSTANT: (CONSTANT_REWARD, None),
    ProblemKind.TOOL_EXCEPTION: (TOOL_FAILED, None),
}
# By a pattern for the message. The first that matches is shown.
_FIXES = {
    r"No module named": "Install it where the run will be. If it is there already, rehearse there.",
    r"cannot import name .* from '(trl|transformers)|module '(trl|transformers)\S*' has no attribute"
    r"|Trainer' object has no attribute '_": "The installed release has renamed or removed it. Update this line, or "
    "install the release that the script was written for.",
    r"\(\) (got an unexpected keyword|missing \d+ required|takes .* positional)": "Make the arguments match those of "
    "the installed release. A function that TRL gives a row's columns to needs **kwargs.",
    r"(Docstring|TypeHint)ParsingException": "A tool needs a type hint for each argument, and a docstring that "
    "describes each under `Args:`.",
    r"metric_for_best_model": "Set metric_for_best_model to one of the metrics that are listed.",
    r"returned \[<coroutine": "Await each coroutine, as `await asyncio.gather(*calls)` does.",
    r"returned None,": "End it with `return rewards`.",
}
_SHOWN_CHARACTERS = 70
_FRAME = re.compile(r'^  File "(?P<file>[^"]+)", line (?P<line>\d+),? in ', re.MULTILINE)


def finding_of(problem: Problem) -> Finding:
    notes = list(_notes_on(problem.input))
    if problem.kind is ProblemKind.NO_GRADIENT:
        found = NOTHING_TO_TRAIN.found(problem.message)
    elif problem.function:
        rule, help = _OF_A_FUNCTION.get(problem.kind, (REWARD_FAILED, _fix_for_a_reward(problem)))
        message = f"raised {problem.message}" if problem.traceback else problem.message.removeprefix("it ")
        found = rule.found(f"{problem.function} {message}", help=_fix_for(problem) or help)
    else:
        found = _explained(problem)
        notes += _raised_at(problem)
    severity = Severity.ERROR if problem.is_fatal else Severity.WARNING
    return replace(found, severity=severity, place=_place(problem.place), notes=tuple(notes))


def hang_of(report: protocol.Report, seconds: float, place: protocol.Place | None) -> Finding:
    message = f"{report.function} had not returned after {seconds:,.0f} s"
    return REWARD_HANGS.found(message, place=_place(place), notes=_notes_on(report.input))


def foreseen_in(limit: Limit, planned: Iterable[Finding]) -> list[Finding]:
    """A library's failure is put down to the stand-ins, unless it is one that the plan warned of."""
    warned = {each.code for each in planned}
    known = _cause_in(limit.traceback) if limit.traceback else None
    return [_as_it_happened(known, known.message)] if known and known.code in warned else []


def skipped_of(limit: Limit) -> Skipped:
    return Skipped(limit.what, f"{limit.why}, at {_place(limit.place)}" if limit.place else limit.why)


def where_it_was(report: protocol.Report) -> str:
    return f"in {report.function}" if report.function else _WHEN[report.phase]


def _explained(problem: Problem) -> Finding:
    """With the cause and the fix that `explain` knows for this traceback."""
    message = f"{_WHEN[problem.phase]}: {problem.message}"
    fix = _fix_for(problem)
    known = None if fix else _cause_in(problem.traceback)
    if known is None or known.rule in (UNKNOWN_FAILURE, NO_FAILURE_SHOWN, TRAINER_FAILED):
        return SCRIPT_FAILED.found(message, help=fix)
    return _as_it_happened(known, message)


def _cause_in(traceback: str) -> Finding | None:
    return next(iter(explain_log(io.BytesIO(traceback.encode(errors="replace")))), None)


def _as_it_happened(known: Finding, message: str) -> Finding:
    """So that nothing which the script might still override softens it."""
    return replace(known.rule, depends_on=()).found(message, help=known.help, keys=known.keys)


def _fix_for(problem: Problem) -> str | None:
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, problem.message)), None)


def _fix_for_a_reward(problem: Problem) -> str | None:
    if problem.input and problem.input.row_index:  # the first row was tried first
        return "It got past this line on the first row. Make it handle rows like this one, or filter them out."
    return help_for_a_reward(problem.message)


def _raised_at(problem: Problem) -> list[str]:
    """Where that is in a library."""
    frames = [each for each in _FRAME.finditer(problem.traceback) if "/grpo_launch/" not in each["file"]]
    if not frames or "-packages/" not in frames[-1]["file"]:
        return []
    return [f"raised at {frames[-1]['file'].rpartition('-packages/')[2]}:{frames[-1]['line']}"]


def _notes_on(cause: Input | None) -> Iterator[str]:
    if cause is None:
        return
    if cause.completion is not None:
        yield f"completion ({cause.completion_kind}): {shortened(repr(cause.completion), _SHOWN_CHARACTERS)}"
    row = ", ".join(f"{column}={shortened(value, _SHOWN_CHARACTERS)}" for column, value in cause.row.items())
    if cause.row_index is not None:
        yield f"row {cause.row_index} ({cause.chosen_for}): {row}"
    elif cause.chosen_for:
        yield f"on {cause.chosen_for}"


def _place(place: protocol.Place | None) -> Place | None:
    return Place(shown_path(place.file), place.line, place.code) if place else None
