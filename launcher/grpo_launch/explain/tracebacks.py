"""Python's tracebacks, picked out from among the lines of other processes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from grpo_launch.explain.lines import Line, lines_of
from grpo_launch.explain.reading import CONTEXT_BYTES

HEADER = b"Traceback (most recent call last)"

_USUAL_BYTES = 8192
_MOST_LINES = 600
_FRAMES = tuple(
    map(
        re.compile,
        (
            r'File "(?P<path>[^"]{1,500})", line (?P<line>\d{1,9}), in (?P<function>\S{1,200})',
            # IPython from 8, in a file and in a cell; an older one, as in Colab; and rich.
            r"^File (?P<path>\S{1,500}):(?P<line>\d{1,9})(?:, in (?:\S{1,200}\.)?(?P<function>\w{1,200})\(|$)",
            r"^(?P<path>Cell In ?\[\d{1,9}\]), line (?P<line>\d{1,9})(?:, in (?:\S{1,200}\.)?(?P<function>\w+)\(|$)",
            r"^(?P<path>\S{1,500}\.py|<ipython\S{1,60}>) in (?:(?P<function>\w{1,200})\(|<)",
            r"^\u2502 (?P<path>\S{1,500}):(?P<line>\d{1,9}) in (?P<function>\S{1,200})",
        ),
    )
)
_NOTEBOOKS_SOURCE = re.compile(r"(?:(?P<is_current>-+>)| ) *(?P<line>\d{1,9}) ")
# IPython starts the header's line with the exception's name, and rich with a border. No other line has that.
_DECORATION = re.compile(r"[\w.]{1,200} {2,}|\u256d\u2500* ")
_EXCEPTION = re.compile(r"(?:[A-Za-z_]\w*\.)*_?[A-Z]\w*(?::(?: |$)|$)")
_WELL_NAMED = re.compile(r"(?<![\w.])(?:\w{1,60}\.){0,9}\w{0,60}(?:Error|Exception|Interrupt)(?::(?: |$)|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Python prints these and carries on.
_IGNORED_AFTER = re.compile(r"Exception ignored|failed to import|--- Logging error ---")
_IGNORED_FRAMES = ("_exitfunc", "__del__")
_STACKS_OWN = re.compile(r"/(?:trl|transformers|accelerate|deepspeed|torch|vllm|sglang)/")
# Installed, or checked out. A notebook's cell, `<ipython-input-1>`, is the user's.
_LIBRARY = re.compile(
    r"-packages/|/lib/python3|^<(?!ipython|stdin)|/bin/[\w-]+$|/trl/(?:trainer|generation|extras)/|/src/transformers/"
    r"|/grpo_launch/"
)
_OUR_WRAPPERS = "/grpo_launch/worker/"
# torch's DataLoader quotes its worker's exception after its own.
_FROM_A_WORKER = "Original Traceback (most recent call last)"
# Its message starts on the next line, or, in pydantic's errors, runs until the line that names the error's type.
_UNFINISHED = re.compile(r":$|validation errors? for (?!.*\[type=)")
_OUTERMOST_FRAMES = ("<module>", "_run_module_as_main", "_bootstrap")


@dataclass(frozen=True)
class Frame:
    path: str
    line: int | None
    function: str

    @property
    def is_library(self) -> bool:
        return _LIBRARY.search(self.path) is not None

    def __str__(self) -> str:
        return f"{self.path}{f':{self.line}' if self.line else ''}, in {self.function}"


@dataclass(frozen=True)
class Raised:
    text: str  # "KeyError: 'solution'"
    frames: tuple[Frame, ...]

    @property
    def passed_through_the_stack(self) -> bool:
        return any(_STACKS_OWN.search(frame.path) for frame in self.frames)


@dataclass(frozen=True)
class Traceback:
    chain: tuple[Raised, ...]  # the first that was raised, then what it led to
    was_fatal: bool  # it ended its process, or was logged as an error


def traceback_at(data: bytes, position: int) -> Traceback | None:
    """The one whose header is at `position`. None if it has no exception, or Python or a library went on after it."""
    header = Line.at(data, position)
    if is_decorated := bool(_DECORATION.fullmatch(header.lead)):
        header = replace(header, lead="")
    earlier = lines_of(data[max(0, position - 1024) : position], header.writer)[-2:]
    if _IGNORED_AFTER.search("".join(earlier)) or header.only_mentions:
        return None
    for window_bytes in (_USUAL_BYTES, CONTEXT_BYTES):
        window = data[position : position + window_bytes]
        chain, has_ended = _chain(lines_of(window.partition(b"\n")[2], header.writer)[:_MOST_LINES], header)
        if has_ended or len(window) < window_bytes or not (is_decorated or b'File "' in window):
            break
    if not chain:
        return None
    outermost = chain[-1].frames[0].function if chain[-1].frames else "<module>"
    if outermost in _IGNORED_FRAMES:
        return None
    # A traceback that was caught and printed starts at the frame that caught it. torch marks only uncaught ones.
    was_fatal = outermost in _OUTERMOST_FRAMES or header.rank is not None or "ERROR" in header.lead
    return Traceback(tuple(map(_without_our_wrappers, chain)), was_fatal)


def _without_our_wrappers(raised: Raised) -> Raised:
    """They only pass calls on. One that is innermost stays, unless what failed there is the call that it passed on."""
    frames = [frame for frame in raised.frames if _OUR_WRAPPERS not in frame.path]
    is_a_bad_call = raised.text.startswith("TypeError") and " argument" in raised.text
    if raised.frames and _OUR_WRAPPERS in raised.frames[-1].path and not is_a_bad_call:
        frames.append(raised.frames[-1])
    return Raised(raised.text, tuple(frames))


def stack_of(chain: Sequence[Raised]) -> list[Frame]:
    """From the program's start to where the first exception was raised.

    A caught exception's frames start where it was caught, so those of the exception that it led to supply the rest.
    """
    stack: list[Frame] = []
    for raised in reversed(chain):
        places = [(frame.path, frame.function) for frame in stack]
        caught_in = [
            at for at, place in enumerate(places) if place in [(f.path, f.function) for f in raised.frames[:1]]
        ]
        stack[caught_in[-1] if caught_in else len(stack) :] = raised.frames
    return stack


def last_exception(tail: bytes) -> Raised | None:
    """For an excerpt that has lost its traceback, or the start of it."""
    lines = lines_of(tail)
    for position in reversed(range(len(lines))):
        if text := _well_named_in(lines[position]):
            following = lines[position + 1 : position + 2] if _UNFINISHED.search(text) else []
            above = takewhile(lambda line: not _well_named_in(line), reversed(lines[:position]))
            frames = list(filter(None, map(_frame_in, above)))
            return _without_our_wrappers(Raised(" ".join([text, *following]).strip(), tuple(reversed(frames))))
    return None


def _chain(lines: list[str], header: Line) -> tuple[tuple[Raised, ...], bool]:
    """The exceptions, and whether the lines reached past the last of them."""
    chain: list[Raised] = []
    frames: list[Frame] = []
    lines_since_exception: int | None = None
    is_the_cause = False
    for line in lines:
        if lines_since_exception is not None:
            lines_since_exception += 1
            if any(phrase in line for phrase in (*_CHAINED, _FROM_A_WORKER)):
                frames, lines_since_exception, is_the_cause = [], None, _FROM_A_WORKER in line
            elif lines_since_exception > 3:
                return tuple(chain), True
            elif lines_since_exception <= 2 and _UNFINISHED.search(chain[-1].text) and HEADER.decode() not in line:
                chain[-1] = Raised(f"{chain[-1].text} {line[len(header.lead) :].strip()}", chain[-1].frames)
        elif frame := _frame_in(line):
            frames.append(frame)
        elif frames and not header.lead and (source := _NOTEBOOKS_SOURCE.match(line)):
            if source["is_current"]:
                frames[-1] = replace(frames[-1], line=int(source["line"]))
        elif text := _exception_in(line, header, has_frames=bool(frames)):
            chain.insert(0 if is_the_cause else len(chain), Raised(text.strip(), tuple(frames)))
            lines_since_exception = 0
    return tuple(chain), False


def _frame_in(line: str) -> Frame | None:
    match = next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None)
    if match is None:
        return None
    number = match.groupdict().get("line")
    return Frame(match["path"], int(number) if number else None, match["function"] or "<module>")


def _exception_in(line: str, header: Line, *, has_frames: bool) -> str | None:
    """The exception stands in the header's column, and source code is indented from there."""
    line = line[max(0, line.rfind(header.writer)) :] if header.rank is not None else line
    body = line[len(header.lead) :]
    if has_frames and _EXCEPTION.match(body) and (":" in body or _WELL_NAMED.match(body)) and not _is_log_level(body):
        return body
    # A progress bar or a box before the header puts the column out.
    return _well_named_in(line)


def _well_named_in(line: str) -> str | None:
    match = _WELL_NAMED.search(line[:1024]) if "Error" in line or "Exception" in line or "Interrupt" in line else None
    if match is None:
        return None
    lead = line[: match.start()]
    is_code = lead.endswith(("  ", "except ", "raise "))
    return None if is_code or Line(lead, "").only_mentions else line[match.start() :]


def _is_log_level(text: str) -> bool:
    return text.partition(":")[0].lower() in ("info", "debug", "warning", "error", "note", "hint")
