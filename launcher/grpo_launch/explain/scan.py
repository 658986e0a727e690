"""One pass over a log, keeping a bounded amount: the first match of each signature since training last moved."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from grpo_launch.explain.keywords import KeywordFilter
from grpo_launch.explain.lines import Line
from grpo_launch.explain.reading import CONTEXT_BYTES, Block
from grpo_launch.explain.signature import Clue, ClueLine, LogMatch, Role, Signature
from grpo_launch.explain.signatures import SIGNATURES, signature_of
from grpo_launch.explain.steps import LoggedSteps
from grpo_launch.explain.tracebacks import HEADER, traceback_at

TAIL_BYTES = 4096
_BEFORE_BYTES = 48 * 1024
# Of a phrase that fills a stretch of log, only the first and the last few are read. A fatal one is among the last.
_TRIES_AT_EACH_END = 6
_RANK_HEADER = b"]: " + HEADER

LogMatches = dict[tuple[Signature, Role], LogMatch]


@dataclass
class Evidence:
    recent: LogMatches = field(default_factory=dict)  # since the last training step
    earlier: LogMatches = field(default_factory=dict)  # a step came after these, though buffers may reorder a log
    overcome: LogMatches = field(default_factory=dict)  # training finished after these
    risks: dict[Signature, LogMatch] = field(default_factory=dict)
    clues: dict[Clue, ClueLine] = field(default_factory=dict)
    steps: LoggedSteps = field(default_factory=LoggedSteps)
    tail: bytes = b""
    size_bytes: int = 0
    line_count: int = 0


def scan(blocks: Iterable[Block]) -> Evidence:
    searched = [signature for signature in SIGNATURES if not signature.only_raised]
    phrases = [keyword for signature in searched for keyword in signature.keywords]
    phrases += [keyword for clue in Clue for keyword in clue.value]
    keywords = KeywordFilter([HEADER, _RANK_HEADER, *(phrase.encode() for phrase in phrases)])
    evidence = Evidence()
    for block in blocks:
        _BlockScan(block, keywords.possible_in(block.data), evidence).run(searched)
        evidence.tail, evidence.size_bytes = block.data[-TAIL_BYTES:], block.offset + block.end
    return evidence


class _BlockScan:
    def __init__(self, block: Block, possible: set[bytes], evidence: Evidence) -> None:
        self._block, self._data, self._possible, self._evidence = block, block.data, possible, evidence
        self._start = self._end = block.start  # of the stretch in hand

    def run(self, signatures: Sequence[Signature]) -> None:
        evidence = self._evidence
        last = {clue: self._note(clue) for clue in Clue}
        if last[Clue.STEP] >= 0:
            evidence.steps.read(self._block)
        if last[Clue.FINISH] >= 0:
            self._scan_to(last[Clue.FINISH], signatures)
            evidence.overcome |= evidence.earlier | evidence.recent
            evidence.earlier, evidence.recent = {}, {}
        if last[Clue.STEP] > last[Clue.FINISH]:
            self._scan_to(last[Clue.STEP], signatures)
            evidence.earlier |= evidence.recent
            evidence.recent = {}
        self._scan_to(self._block.end, signatures)

    def _note(self, clue: Clue) -> int:
        block = self._block
        found = (self._data.rfind(each, block.start, block.end + len(each) - 1) for each in self._keywords(clue.value))
        position = max(found, default=-1)
        if position >= 0:
            self._evidence.clues[clue] = ClueLine(Line.at(self._data, position).whole, block.offset + position)
        return position

    def _scan_to(self, end: int, signatures: Sequence[Signature]) -> None:
        self._start, self._end = self._end, end
        for signature in signatures:
            if signature.role is Role.RISK:
                self._count(signature)
            elif (signature, signature.role) not in self._evidence.recent:
                self._look_for(signature)
        self._read_tracebacks()
        self._evidence.line_count += self._data.count(b"\n", self._start, end)

    def _look_for(self, signature: Signature) -> None:
        for position in self._positions(self._keywords(signature.keywords)):
            line = Line.at(self._data, position)
            if not line.only_mentions and signature.fits(line.whole):
                self._evidence.recent[signature, signature.role] = self._log_match(signature, position, line)
                return

    def _count(self, signature: Signature) -> None:
        keywords, risks = self._keywords(signature.keywords), self._evidence.risks
        if signature not in risks:
            lines = ((position, Line.at(self._data, position)) for position in self._positions(keywords))
            first = next(((position, line) for position, line in lines if signature.fits(line.whole)), None)
            if first is None:
                return
            risks[signature] = replace(self._log_match(signature, *first), count=0)
        count = sum(self._data.count(keyword, self._start, self._end + len(keyword) - 1) for keyword in keywords)
        risks[signature] = replace(risks[signature], count=risks[signature].count + count)

    def _read_tracebacks(self) -> None:
        recent = self._evidence.recent
        headers = set(self._positions(self._possible & {HEADER}))
        headers |= {position + 3 for position in self._positions(self._possible & {_RANK_HEADER})}
        for position in sorted(headers):
            if any(each.role <= Role.ENDING and each.chain and each.is_the_runs_own for each in recent.values()):
                return  # every later one follows from it
            if traceback := traceback_at(self._data, position):
                signature, text = signature_of(traceback.chain)
                role = signature.role if traceback.was_fatal else max(signature.role, Role.CAUGHT)
                if not traceback.was_fatal and role is not Role.CAUGHT:
                    continue
                raised_at = self._data.find(text[:40].encode(), position, position + CONTEXT_BYTES)
                new = self._log_match(signature, max(position, raised_at), Line.at(self._data, position))
                new = replace(new, role=role, text=text, chain=traceback.chain)
                old = recent.get((signature, role))
                if old is None or role is Role.CAUGHT or (new.is_the_runs_own and not old.is_the_runs_own):
                    recent[signature, role] = new
                elif not old.chain:
                    recent[signature, role] = replace(old, chain=traceback.chain)

    def _log_match(self, signature: Signature, position: int, line: Line) -> LogMatch:
        number = self._evidence.line_count + self._data.count(b"\n", self._start, position) + 1
        before = self._data[max(0, position - _BEFORE_BYTES) : position] if signature.describe else b""
        return LogMatch(signature, signature.role, line, self._block.offset + position, number, line.message, before)

    def _keywords(self, phrases: Iterable[str]) -> list[bytes]:
        return [keyword for phrase in phrases if (keyword := phrase.encode()) in self._possible]

    def _positions(self, keywords: Iterable[bytes]) -> list[int]:
        return sorted({position for keyword in keywords for position in self._ends_of(keyword)})

    def _ends_of(self, keyword: bytes) -> Iterator[int]:
        start, end = self._start, self._end + len(keyword) - 1
        for _ in range(_TRIES_AT_EACH_END):
            if (position := self._data.find(keyword, start, end)) < 0:
                return
            yield position
            start = position + len(keyword)
        for _ in range(_TRIES_AT_EACH_END):
            if (end := self._data.rfind(keyword, start, end)) < 0:
                return
            yield end
