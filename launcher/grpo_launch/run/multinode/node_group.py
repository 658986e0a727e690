"""The launchers of one job, once they have met. Machine 0 has a link to each of the others, and passes messages on."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pydantic import BaseModel

from grpo_launch.errors import ExitStatus, LaunchError
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.run.multinode.link import Abort, Link, LinkLostError, Reports, wait_for_any
from grpo_launch.secrets import redact

OTHER_MACHINE_ENDED = Rule(
    "other-machine-ended",
    Severity.ERROR,
    cause="The launcher on another machine of the job refused, failed or was stopped, and no rank can go on alone.",
    fix="The cause is in that machine's output.",
)

TICK_SECONDS = 0.2
_PLANNING_SECONDS = 3600  # a machine that has to measure a large dataset is much later than one that has it cached
_OWN_FAILURE_SECONDS = 5.0  # ranks that are failing here too get the time to say why
_KEEPALIVE_SECONDS = 30.0  # a proxy would close an idle connection
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 2.0, 60.0

Report = TypeVar("Report", bound=BaseModel)
Say = Callable[[str], None]


class StoppedError(LaunchError):
    """The job cannot go on, through nothing that this machine was given."""

    def __init__(self, finding: Finding, exit_status: ExitStatus = ExitStatus.STOPPED) -> None:
        super().__init__(finding)
        self.exit_status = exit_status


def ended_by(abort: Abort) -> StoppedError:
    was_refused = abort.exit_status in (ExitStatus.REFUSED, ExitStatus.INVALID)
    message = f"{abort.name} {'refused the run' if was_refused else 'has ended'}: {abort.reason}"
    return StoppedError(OTHER_MACHINE_ENDED.found(message), ExitStatus.REFUSED if was_refused else ExitStatus.STOPPED)


class Deadline:
    """A wait that ends, and is never silent for long."""

    def __init__(self, seconds: float, say: Say) -> None:
        self._say = say
        self._deadline = time.monotonic() + seconds
        self._next_notice = time.monotonic() + _FIRST_NOTICE_SECONDS

    def lasts(self, waiting_for: str) -> bool:
        now = time.monotonic()
        if self._next_notice <= now < self._deadline:
            self._say(f"waiting up to {self._deadline - now:,.0f} s for {waiting_for}")
            self._next_notice = now + _NOTICE_SECONDS
        return now < self._deadline


class NodeGroup:
    def __init__(self, names: Sequence[str], rank: int, links: Mapping[int, Link], say: Say) -> None:
        self.names = [f"machine {number} ({name})" for number, name in enumerate(names)]
        self.rank = rank
        self._links, self._say = dict(links), say
        self._failure: Abort | None = None
        self._failed_at = self._kept_alive_at = time.monotonic()

    def __enter__(self) -> "NodeGroup":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, LaunchError):
            self.leave(error.exit_status, error.finding.message)
        else:
            self.leave(ExitStatus.STOPPED, "its launcher was interrupted")

    def exchange(self, report: Report) -> list[Report]:
        """Every machine's report, by rank. Raises if one of them ends instead."""
        own = report.model_dump(mode="json")
        if self.rank:
            self._tell(Reports(reports=[own]))
            reports = self._collect()[0].reports
        else:
            reports = [own, *(each for _, sent in sorted(self._collect().items()) for each in sent.reports)]
            self._tell(Reports(reports=reports))
        try:
            return [type(report).model_validate(each) for _, each in zip(self.names, reports, strict=True)]
        except ValueError as error:
            help = "Install the same release of grpo-launch on every machine."
            raise StoppedError(OTHER_MACHINE_ENDED.found("a machine's report cannot be read", help=help)) from error

    def failure(self) -> StoppedError | None:
        """To be asked again and again during the run. It never waits."""
        if time.monotonic() - self._kept_alive_at > _KEEPALIVE_SECONDS:
            self._kept_alive_at = time.monotonic()
            self._tell(None)
        for rank in list(self._links):
            self._receive(rank)
        is_due = time.monotonic() - self._failed_at > _OWN_FAILURE_SECONDS
        return ended_by(self._failure) if self._failure and is_due else None

    def leave(self, exit_status: int, reason: str) -> None:
        """Only the first call is heard."""
        self._tell(Abort(name=self.names[self.rank], exit_status=exit_status, reason=redact(reason)))
        while self._links:
            self._links.popitem()[1].close()

    def _collect(self) -> dict[int, Reports]:
        deadline, expected = Deadline(_PLANNING_SECONDS, self._say), list(self._links)
        collected: dict[int, Reports] = {}
        while True:
            for rank in list(self._links):
                if sent := self._receive(rank):
                    collected[rank] = sent
            if self._failure:
                raise ended_by(self._failure)
            if not (late := [self.names[rank] for rank in expected if rank not in collected]):
                return collected
            whom = "the other machines" if self.rank else ", ".join(late)
            if not deadline.lasts(f"{whom} to finish planning"):
                raise StoppedError(OTHER_MACHINE_ENDED.found(f"{whom} did not finish planning in an hour"))
            wait_for_any(self._links.values(), TICK_SECONDS)

    def _receive(self, rank: int) -> Reports | None:
        try:
            message = self._links[rank].receive()
        except LinkLostError:
            reason = "its launcher was killed, or the connection to it is lost"
            message = Abort(name=self.names[rank], exit_status=ExitStatus.STOPPED, reason=reason)
        if isinstance(message, Abort):
            self._links.pop(rank).close()
            if message.exit_status and not self._failure:
                self._failure, self._failed_at = message, time.monotonic()
                self._tell(message)
        return message if isinstance(message, Reports) else None

    def _tell(self, message: Reports | Abort | None) -> None:
        for link in self._links.values():
            link.send(message)
