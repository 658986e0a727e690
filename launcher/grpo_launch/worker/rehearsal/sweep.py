"""Looks through the rows that were not chosen for one that breaks a reward.

It calls the rewards directly, which is far quicker than through the trainer. So a row that it finds is only a suspect,
until a probe has shown the same.
"""

import io
import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from typing import Any

from grpo_launch.worker.rehearsal.rewards import Call, checked
from grpo_launch.worker.rehearsal.rows import Row

MOST_ROWS = 10_000
MOST_SECONDS = 3
SLOWEST_SECONDS_PER_COMPLETION = 0.001  # a slower reward may ask a service, which may charge for it


def suspects(dataset: Iterable[dict[str, Any]], healthy_calls: Iterable[Call]) -> list[Row]:
    """At most one for each reward."""
    calls = [
        call
        for call in healthy_calls
        if call.seconds_per_completion < SLOWEST_SECONDS_PER_COMPLETION and not call.reward.is_async
    ]
    with redirect_stdout(io.StringIO()):
        return list(_first_failures(dataset, calls))


def _first_failures(dataset: Iterable[dict[str, Any]], calls: list[Call]) -> Iterator[Row]:
    deadline = time.monotonic() + MOST_SECONDS
    for index, row in enumerate(itertools.islice(dataset, MOST_ROWS)):
        if not calls or time.monotonic() > deadline:
            return
        if failing := [call for call in calls if _fails(call, row)]:
            calls = [call for call in calls if call.reward not in [each.reward for each in failing]]
            yield Row(index, f"the first that {failing[0].reward.name} fails on", row)


def _fails(call: Call, row: dict[str, Any]) -> bool:
    size = len(call.arguments["prompts"])
    columns = {("prompts" if name == "prompt" else name): [value] * size for name, value in row.items()}
    given = {name: values for name, values in columns.items() if name in call.arguments}
    try:
        return checked(call.reward, list(call.reward.function(**call.arguments | given)), size)[1] is not None
    except Exception:
        return True
