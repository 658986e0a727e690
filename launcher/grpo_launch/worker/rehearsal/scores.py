"""The table of each reward on each kind of completion, and the silent mistakes that it shows."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

from grpo_launch.protocol.rehearsal import Problem, ProblemKind, Score
from grpo_launch.worker.rehearsal.rewards import Call, Reward


class ScoreTable:
    def __init__(self) -> None:
        self._calls: dict[Reward, dict[str | None, list[Call]]] = defaultdict(lambda: defaultdict(list))

    def add(self, call: Call, completion_kind: str | None) -> None:
        """A batch of several kinds has no line of its own."""
        self._calls[call.reward][completion_kind].append(call)

    def scores(self) -> list[Score]:
        return [
            Score(
                reward.name,
                kind,
                values=tuple(call.values[0] for call in calls if call.values),
                failures=sum(isinstance(call.failure, Problem) for call in calls),
                seconds_per_completion=fmean(call.seconds_per_completion for call in calls),
            )
            for reward, by_kind in self._calls.items()
            for kind, calls in by_kind.items()
            if kind
        ]

    def healthy_calls(self) -> list[Call]:
        """Of each reward that has never failed, its call with the best score: that has run the most of its code."""
        by_reward = ([call for calls in by_kind.values() for call in calls] for by_kind in self._calls.values())
        return [
            max(calls, key=lambda call: call.values[0] or 0)
            for calls in by_reward
            if not any(call.failure for call in calls)
        ]

    def silent_problems(self) -> Iterator[Problem]:
        for reward, by_kind in self._calls.items():
            calls = [call for each in by_kind.values() for call in each]
            values = {value for call in calls for value in call.values}
            if any(call.failure for call in calls) or len(values - {None}) > 1:
                continue
            if values == {None}:
                yield reward.problem(ProblemKind.ALWAYS_NONE, "it gave None for every completion", is_fatal=False)
            elif text := _text_sought_in_messages(calls[0]):
                message = f"it looks for {text!r:.60} in a list of messages, where it is never found"
                yield reward.problem(ProblemKind.TEXT_FOR_MESSAGES, message)
            elif "environments" not in calls[0].arguments:  # made-up actions solve none, so there it means nothing
                message = f"it gave {(values - {None}).pop():g} for every completion"
                yield reward.problem(ProblemKind.CONSTANT, message, is_fatal=False)


def _text_sought_in_messages(call: Call) -> str | None:
    """Calls it once more, with lists that notice being taken for strings. They could trip a healthy reward."""
    sought: list[str] = []
    is_read_as_messages = False

    class Messages(list[Any]):
        def __contains__(self, item: object) -> bool:
            return self == item

        def __eq__(self, other: object) -> bool:
            sought.extend([other] if isinstance(other, str) else [])
            return False

        def __getitem__(self, index: Any) -> Any:
            nonlocal is_read_as_messages
            is_read_as_messages = True
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[Any]:
            return (self[index] for index in range(len(self)))

    completions = call.arguments["completions"]
    if isinstance(completions[0], list) and not call.reward.is_async:
        with suppress(Exception):
            call.reward.function(**call.arguments | {"completions": list(map(Messages, completions))})
    return sought[0] if sought and not is_read_as_messages else None
