"""Keeps the report on disk up to date, and ends the process."""

import atexit
import dataclasses
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from grpo_launch.disk import write_to_cache
from grpo_launch.protocol.rehearsal import EARLY_EXIT, REPORT_NAME, THE_REST, Limit, Outcome, Phase, Problem, Report
from grpo_launch.secrets import redact, secrets_in
from grpo_launch.worker.hooks import after_import, exit_at_once
from grpo_launch.worker.rehearsal import attribution
from grpo_launch.worker.rehearsal.attribution import MadeUp, summary


class Reporter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()  # a script may change directory
        self.report = Report()
        self.made_up_values = 0  # how often code was handed something that the real run would not have handed it
        self.counts_memory = True
        self.output_dirs: list[Path] = []  # the real run would have made and filled them
        self._pid = os.getpid()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.save()
        atexit.register(self._note_an_early_end)

    def patch(self, module: str, patch: Callable[[Any], object]) -> None:
        """If it fails, the rehearsal ends: without it the script might download weights, train, or reach a server."""

        def apply(loaded: Any) -> None:
            try:
                patch(loaded)
            except Exception as error:
                why = f"this release of {module} is not as expected ({summary(error)})"
                self.end_with(Limit(THE_REST, why, traceback=traceback.format_exc()))

        after_import(module, apply)

    def note_made_up_values(self) -> None:
        self.made_up_values += 1

    def enter(self, phase: Phase, function: str | None = None) -> None:
        self.report.phase, self.report.function, self.report.entered_at = phase, function, time.time()
        self.save()

    @staticmethod
    def say(progress: str) -> None:
        print(f"grpo-launch: rehearsal: {progress}", file=sys.__stderr__, flush=True)

    def skip(self, what: str, why: str, *, changes_memory: bool = False) -> None:
        self.counts_memory &= not changes_memory
        self.add(Limit(what, why))

    def knows(self, entry: Problem | Limit) -> bool:
        return _identity(entry) in [*map(_identity, self.report.problems), *map(_identity, self.report.limits)]

    def add(self, entry: Problem | Limit) -> None:
        if self.knows(entry):
            return
        if isinstance(entry, Problem):
            self.report.problems.append(entry)
        else:
            self.report.limits.append(entry)
        self.save()

    def classify(self, error: BaseException, made_up: MadeUp, what: str = THE_REST) -> Problem | Limit:
        file = Path(str(getattr(error, "filename", None))).absolute()
        if isinstance(error, OSError) and any(map(file.is_relative_to, self.output_dirs)):
            made_up = MadeUp.ANYTHING
        entry = attribution.classify(error, made_up, what, self.report.phase, self.report.input)
        # A step may meet again what a probe met, where less was made up.
        same = (each for each in self.report.problems if (each.place, each.message) == (entry.place, summary(error)))
        return next(same, entry)

    def end_with(self, entry: Problem | Limit) -> NoReturn:
        self.add(entry)
        self.end(_outcome_of(entry))

    def end(self, outcome: Outcome) -> NoReturn:
        self.report.outcome = outcome
        try:
            self.save()
        finally:
            exit_at_once(0)

    def save(self) -> None:
        if os.getpid() != self._pid:  # a fork of the script's
            return
        self.report.cpu_seconds = time.process_time()
        self.report.peak_resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        secrets = secrets_in(os.environ)
        text = json.dumps(_redacted(dataclasses.asdict(self.report), secrets))
        write_to_cache(self.folder / REPORT_NAME, text.encode())  # whole, but not synced: it is rewritten often

    def _note_an_early_end(self) -> None:
        error = getattr(sys, "last_value", None)  # set whichever excepthook the script installed
        entry: Problem | Limit = EARLY_EXIT
        if isinstance(error, Exception):
            entry = self.classify(error, MadeUp.ANYTHING if self.made_up_values else MadeUp.NOTHING)
        self.add(entry)
        self.report.outcome = _outcome_of(entry)
        self.save()


def _redacted(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, secrets) for item in value]
    return redact(value, secrets) if isinstance(value, str) else value


def _outcome_of(last: Problem | Limit) -> Outcome:
    return Outcome.FAILED if isinstance(last, Problem) else Outcome.CUT_SHORT


def _identity(entry: Problem | Limit) -> object:
    """One mistake is reported once, with the first input that showed it."""
    if isinstance(entry, Limit):
        return entry.what, entry.place or entry.why
    return entry.kind, entry.function, entry.place or entry.message, entry.is_fatal
