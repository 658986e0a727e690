"""Gives chosen rows and written completions to the trainer's own code, which calls the user's as a real step would.

The model is left out, so a probe takes little more than the rewards do.
"""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from grpo_launch.protocol.rehearsal import Input, Limit, Phase, Problem, Request
from grpo_launch.units import plural
from grpo_launch.worker.rehearsal import attribution, rows, sweep, tools
from grpo_launch.worker.rehearsal.attribution import MadeUp
from grpo_launch.worker.rehearsal.completions import Completion, Writer, written_for
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.rehearsal.rewards import Call, Rewards
from grpo_launch.worker.rehearsal.rows import Row, Selection
from grpo_launch.worker.rehearsal.scores import ScoreTable

Batch = list[dict[str, Any]]
SHOWN_CHARACTERS = 300


class Probes:
    def __init__(self, trainer: Any, request: Request, reporter: Reporter, writer: Writer, rewards: Rewards) -> None:
        self._trainer, self._request, self._reporter = trainer, request, reporter
        self._writer, self._rewards = writer, rewards
        self._table = ScoreTable()

    def run(self, generate_and_score: Callable[[Batch], object], first_batch: Batch) -> Row:
        """Returns the longest row."""
        self._generate_and_score = generate_and_score
        selection = self._select(first_batch)
        self._tool_calls = tools.written_calls(self._trainer, self._reporter)
        self._reporter.say(f"calling the rewards on {plural(len(selection.rows), 'chosen row')}")
        deadline = time.monotonic() + self._request.probe_seconds
        with mock.patch.object(self._rewards, "on_call"):
            for done, row in enumerate(selection.rows):
                if done and time.monotonic() > deadline:
                    self._reporter.skip(f"{len(selection.rows) - done} of the chosen rows", "the time for them ran out")
                    break
                self._probe_row(row, first_batch)
            if selection.can_be_read_again:
                for row in sweep.suspects(self._trainer.train_dataset, self._table.healthy_calls()):
                    self._probe_row(row, first_batch)
            self._try_as_it_comes(first_batch)
        for problem in self._table.silent_problems():
            self._reporter.add(problem)
        return selection.longest

    def _select(self, first_batch: Batch) -> Selection:
        trainer = self._trainer
        makers = (trainer.get_train_dataloader, trainer._prepare_inputs, trainer.data_collator)
        if all(place and attribution.is_in("trl", place.file) for place in map(attribution.definition_of, makers)):
            with suppress(Exception):  # a dataset may be any object
                selection = rows.select(trainer.train_dataset)
                if all(set(first_batch[0]) <= set(row.values) for row in selection.rows):
                    if not selection.is_whole:
                        self._reporter.skip(f"the rows after the first {selection.scanned:,}", "they were not read")
                    return selection
        why = "the trainer or its dataset makes batches in a way of its own"
        self._reporter.skip("the rows beyond the first batch", why, changes_memory=True)
        first = Row(None, "the first batch", first_batch[0])
        return Selection([first], first, scanned=1, is_whole=False)

    def _probe_row(self, row: Row, first_batch: Batch) -> None:
        for completion in (*self._written_for(row.values), *self._tool_calls):
            self._probe(row, completion, first_batch)

    def _written_for(self, row: dict[str, Any]) -> list[Completion]:
        return written_for(row, self._request.completions, self._writer.fits)

    def _probe(self, row: Row, completion: Completion, first_batch: Batch) -> None:
        self._reporter.report.input = describe(row, completion)
        group = first_batch[: self._trainer.num_generations]
        calls, failures = self._try(filled_with(row, group), [completion])
        if len(group) < len(first_batch) and not all(map(self._reporter.knows, failures)):
            # The user's code may count on a batch of the real size.
            calls, failures = self._try(filled_with(row, first_batch), [completion])
        self._note(calls, failures, completion.kind)

    def _try_as_it_comes(self, batch: Batch) -> None:
        """Different rows and completions side by side, which a reward may compare."""
        self._reporter.report.input = Input(chosen_for="the first batch")
        kinds = [self._written_for(row) for row in batch]
        self._note(*self._try(copy.deepcopy(batch), [each[i % len(each)] for i, each in enumerate(kinds)]), None)

    def _try(self, batch: Batch, completions: Sequence[Completion]) -> tuple[list[Call], list[Problem | Limit]]:
        calls: list[Call] = []
        self._rewards.on_call = calls.append
        self._writer.prepare(completions)
        self._reporter.enter(Phase.GENERATE)
        made_up_before, failures = self._reporter.made_up_values, []
        try:
            self._generate_and_score(batch)
        except Exception as error:
            has_model_run = self._reporter.made_up_values > made_up_before
            failures.append(
                self._reporter.classify(error, MadeUp.TENSOR_VALUES if has_model_run else MadeUp.NOTHING, "some probes")
            )
        return calls, [*failures, *(call.failure for call in calls if call.failure)]

    def _note(self, calls: list[Call], failures: list[Problem | Limit], completion_kind: str | None) -> None:
        for call in calls:
            self._table.add(call, completion_kind)
        self._reporter.report.scores = self._table.scores()
        for failure in failures:
            self._reporter.add(failure)


def filled_with(row: Row, batch: Batch) -> Batch:
    """With only the columns that the trainer lets through. Rewards and trainers change rows in place."""
    return [copy.deepcopy({column: row.values[column] for column in batch[0]}) for _ in batch]


def describe(row: Row, completion: Completion) -> Input:
    shown = {column: repr(value)[:SHOWN_CHARACTERS] for column, value in row.values.items()}
    return Input(row.index, row.chosen_for, shown, completion.kind, completion.text[:SHOWN_CHARACTERS])
