"""Watches each call of a reward function. One that fails gives zeros instead, so that the rehearsal goes on."""

import dataclasses
import functools
import inspect
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from grpo_launch.protocol.rehearsal import Limit, Phase, Problem, ProblemKind
from grpo_launch.worker.rehearsal import attribution, places
from grpo_launch.worker.rehearsal.attribution import MadeUp
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors
from grpo_launch.worker.rehearsal.reporter import Reporter


@dataclass
class Call:
    reward: "Reward"
    arguments: dict[str, Any]
    returned: Any = None
    values: list[float | None] = field(default_factory=list)  # none if it failed, or if they mean nothing
    failure: Problem | Limit | None = None
    seconds: float = 0.0

    @property
    def seconds_per_completion(self) -> float:
        return self.seconds / len(self.arguments["prompts"])


@dataclass(frozen=True, eq=False)
class Reward:
    name: str
    function: Any

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def problem(self, kind: ProblemKind, message: str, *, is_fatal: bool = True) -> Problem:
        place = attribution.definition_of(self.function)
        if kind in (ProblemKind.NOT_NUMBERS, ProblemKind.NOT_FINITE, ProblemKind.WRONG_COUNT):
            place = places.only_return_of(place)
        return Problem(kind, message, is_fatal, Phase.REWARD, self.name, place)


class _Proxy:
    """A subclass of the trainer may read a reward's attributes."""

    def __init__(self, function: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = function, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_trls = attribution.is_in("trl", sys._getframe(1).f_code.co_filename)  # another caller has rules of its own
        return self._call(**kwargs) if is_trls else self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class Rewards:
    def __init__(self, trainer: Any, reporter: Reporter, tensors: HollowTensors, writer: Writer) -> None:
        self.on_call: Callable[[Call], None] = self._note_in_a_step
        self._rollout = getattr(trainer, "rollout_func", None)
        self._latest: dict[Reward, Call] = {}
        self._reporter, self._tensors, self._writer = reporter, tensors, writer
        settings = {**vars(trainer.args), **(getattr(trainer.args, "generation_kwargs", None) or {})}
        constraints = re.compile("guided_decoding|structured_outputs|min_(new_)?tokens")
        self._are_completions_possible = not any(constraints.search(key) and settings[key] for key in settings)
        functions = trainer.reward_funcs = list(trainer.reward_funcs)
        for index, (name, function) in enumerate(zip(trainer.reward_func_names, functions, strict=False)):
            if isinstance(function, torch.nn.Module):
                reporter.skip(f"the scores of {name}", "it is a model, and has no weights here")
            else:
                functions[index] = self._watched(Reward(name, function))

    @property
    def seconds_per_completion(self) -> float | None:
        """On a whole batch of full length. None unless every reward ran, and asynchronous ones run side by side."""
        calls = self._latest.values()
        if not calls or any(call.failure for call in calls):
            return None
        together = max((call.seconds_per_completion for call in calls if call.reward.is_async), default=0.0)
        return together + sum(call.seconds_per_completion for call in calls if not call.reward.is_async)

    def _note_in_a_step(self, call: Call) -> None:
        self._latest[call.reward] = call
        if call.failure:
            self._reporter.add(call.failure)

    def _watched(self, reward: Reward) -> Any:
        def call_and_watch(**arguments: Any) -> Any:
            was_for_the_policy, self._writer.is_for_the_policy = self._writer.is_for_the_policy, False
            with self._tensors.hollowing(everything=False), self._watching(reward, arguments) as call:
                call.returned = _listed(reward.function(**arguments))
            self._writer.is_for_the_policy = was_for_the_policy
            return call.values or [0.0] * len(arguments["prompts"])

        async def await_and_watch(**arguments: Any) -> Any:
            with self._watching(reward, arguments) as call:
                call.returned = _listed(await reward.function(**arguments))
            return call.values or [0.0] * len(arguments["prompts"])

        if reward.is_async:
            return functools.wraps(reward.function)(await_and_watch)
        return _Proxy(reward.function, call_and_watch)

    @contextmanager
    def _watching(self, reward: Reward, arguments: dict[str, Any]) -> Iterator[Call]:
        reporter, call = self._reporter, Call(reward, arguments)
        phase, made_up_before = reporter.report.phase, reporter.made_up_values
        reporter.enter(Phase.REWARD, reward.name)
        began, error = time.perf_counter(), None
        try:
            yield call
        except Exception as raised:
            error = raised
        call.seconds = time.perf_counter() - began
        if reporter.made_up_values > made_up_before:
            call.failure = Limit(f"the scores of {reward.name}", "it runs a model, which has no weights here")
        elif error:
            call.failure = self._classify(call, error)
        else:
            call.values, call.failure = checked(reward, call.returned, len(arguments["prompts"]))
        if isinstance(call.failure, Problem) and len(arguments["completions"]) != len(arguments["prompts"]):
            reporter.end_with(self._miscounted(arguments))  # no reward could have done it right
        if isinstance(call.failure, Problem):
            call.failure = dataclasses.replace(call.failure, input=reporter.report.input)
        self.on_call(call)
        reporter.report.function = None
        reporter.report.phase = Phase.SCORE if phase is Phase.REWARD else phase

    def _miscounted(self, arguments: dict[str, Any]) -> Problem:
        message = f"gave {len(arguments['completions'])} completions for {len(arguments['prompts'])} prompts"
        maker, place = (
            ("rollout_func", attribution.definition_of(self._rollout)) if self._rollout else ("the trainer", None)
        )
        return Problem(ProblemKind.WRONG_ROLLOUT_COUNT, message, True, Phase.GENERATE, maker, place)

    def _classify(self, call: Call, error: Exception) -> Problem | Limit:
        reward = call.reward
        made_up = MadeUp.NOTHING if self._are_completions_possible else MadeUp.ANYTHING
        failure = self._reporter.classify(error, made_up, what=f"the reward {reward.name}")
        if isinstance(failure, Limit):
            return failure
        has_messages = isinstance(call.arguments["completions"][0], list)
        return dataclasses.replace(
            failure,
            kind=attribution.mistake_in_reward(str(error), has_messages),
            phase=Phase.REWARD,
            function=reward.name,
            place=failure.place or attribution.definition_of(reward.function),
        )


def _listed(returned: Any) -> Any:
    return list(returned) if isinstance(returned, Iterator) else returned


def checked(reward: Reward, returned: Any, expected: int) -> tuple[list[float | None], Problem | None]:
    """By the conversion that TRL makes."""
    try:
        numbers = torch.tensor([math.nan if each is None else each for each in returned], dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        numbers = None
    if numbers is None or numbers.ndim != 1:
        return [], reward.problem(ProblemKind.NOT_NUMBERS, f"it returned {returned!r:.100}, not a list of numbers")
    if len(numbers) != expected:
        return [], reward.problem(ProblemKind.WRONG_COUNT, f"it returned {len(numbers)} for {expected} completions")
    values = [None if each is None else number for each, number in zip(returned, numbers.tolist(), strict=True)]
    odd = [value for value in values if value is not None and not math.isfinite(value)]
    if not odd or (all(map(math.isnan, odd)) and _means_nan(reward.function)):
        return [None if value in odd else value for value in values], None
    return [], reward.problem(ProblemKind.NOT_FINITE, f"it returned {odd[0]}")


def _means_nan(function: Any) -> bool:
    """TRL takes NaN for None: this reward does not apply."""
    with suppress(OSError):
        place = attribution.definition_of(function)
        return place is None or bool(re.search(r"\bnan\b", Path(place.file).read_text(), re.IGNORECASE))
    return True
