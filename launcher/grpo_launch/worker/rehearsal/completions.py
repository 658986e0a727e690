"""The completions that are written in place of generated ones."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_launch.worker.rehearsal.reporter import Reporter

_PROSE = "Let me think about this. First, I read the question again, and then I work through it step by step. "
_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution", "target", "label", "reference", "output")
_FORMATS = {
    "boxed answer": "<think>\n{prose}\n</think>\nThe answer is $\\boxed{{{answer}}}$.",
    "answer in tags": "<think>{prose}</think> <answer>{answer}</answer>",
    "answer in tags, on lines": "<think>\n{prose}\n</think>\n<answer>\n{answer}\n</answer>",
    "answer after <reasoning>": "<reasoning>\n{prose}\n</reasoning>\n<answer>\n{answer}\n</answer>\n",
    "answer after ####": "{prose}\n#### {answer}",
}
_REASONING = re.compile(r"<(think|reasoning)>.*</\1>\s*", re.DOTALL)
_TAGS = re.compile(r"</?answer>")
_WRONG = "<think>\n{prose}\n</think>\n<answer>\nIt is \\boxed{{unclear}}\n</answer>"


@dataclass(frozen=True)
class Completion:
    kind: str
    text: str
    tokens_short: int | None = None  # if set, the text is repeated until it is this many tokens below the limit
    is_tool_call: bool = False


EMPTY = Completion("empty", "")
PROSE = Completion("prose", _PROSE.strip())
FULL_LENGTH = Completion("full length", _PROSE, tokens_short=0)
_NEARLY_FULL = Completion(FULL_LENGTH.kind, _PROSE, tokens_short=2)  # it ends by itself, and is not masked as truncated


def written_for(row: Mapping[str, Any], users: Sequence[str], fits: Callable[[str], bool]) -> list[Completion]:
    whole = _answer_in(row)
    answer = _TAGS.sub("", _REASONING.sub("", whole)).rpartition("####")[2].strip().strip("$")

    def filled(form: str) -> str:
        """With less reasoning where the limit would cut the answer off."""
        long, short = (form.format(prose=prose, answer=answer) for prose in (PROSE.text, "So."))
        return next(filter(fits, (long, short)), _REASONING.sub("", short))

    return [
        PROSE,
        EMPTY,
        FULL_LENGTH,
        Completion("answer", whole),
        *(Completion(kind, filled(form)) for kind, form in _FORMATS.items()),
        Completion("wrong answer", filled(_WRONG)),
        *(Completion(f"yours, {number}", text) for number, text in enumerate(users, 1)),
    ]


def _answer_in(row: Mapping[str, Any]) -> str:
    nested = [item for value in row.values() if isinstance(value, dict) for item in value.items()]
    values = {str(key).lower(): value for key, value in [*nested, *row.items()] if value is not None}
    named = [values[name] for name in _ANSWER_COLUMNS if name in values]
    alike = [value for key, value in values.items() if any(name in key for name in _ANSWER_COLUMNS)]
    answer = next(iter(named + alike), 42)
    return str(answer[0] if isinstance(answer, list) and answer else answer)


class Writer:
    """What every stand-in for generation answers with."""

    def __init__(self, reporter: Reporter) -> None:
        self.processor: Any = None
        self.max_tokens = 1
        self.is_for_the_policy = False  # otherwise a judge is asked, or the script is trying its model out
        self._reporter = reporter
        self.prepare_the_longest_batch()

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def prepare(self, completions: Iterable[Completion]) -> None:
        self._begin(itertools.cycle(completions))

    def prepare_the_longest_batch(self) -> None:
        """Only one is of full length. The others end by themselves, and so are never masked as truncated."""
        self._begin(itertools.chain([FULL_LENGTH], itertools.repeat(_NEARLY_FULL)))

    def _begin(self, upcoming: Iterator[Completion]) -> None:
        self._upcoming, self._is_first_turn = upcoming, True

    def write(self, count: int, max_tokens: int | None) -> list[list[int]]:
        if not self.is_for_the_policy:
            self._reporter.note_made_up_values()
            return [[0] for _ in range(count)]
        completions = list(itertools.islice(self._upcoming, count))
        if not self._is_first_turn:  # or it would call its tool for ever
            completions = [PROSE if each.is_tool_call else each for each in completions]
        self._is_first_turn = False
        return [self._tokens(each, max_tokens or self.max_tokens) for each in completions]

    def encode(self, text: str, images: Any = None) -> list[int]:
        if self.tokenizer is None:
            return [0]
        if images:
            return list(self.processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def fits(self, text: str) -> bool:
        return len(self.encode(text)) < self.max_tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)) if self.tokenizer else ""

    def _tokens(self, completion: Completion, max_tokens: int) -> list[int]:
        tokens, end = self.encode(completion.text), self.tokenizer.eos_token_id
        if completion.tokens_short is not None:
            tokens = list(itertools.islice(itertools.cycle(tokens), max(max_tokens - completion.tokens_short, 0)))
        tokens = tokens[: tokens.index(end)] if end in tokens else tokens
        return [*tokens, end][:max_tokens]
