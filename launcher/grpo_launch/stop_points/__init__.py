"""Attempts that stop early and keep nothing. Each is supervised as a real run is, in a temporary folder."""

from abc import ABC, abstractmethod
from pathlib import Path

from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.run.commands.command import Invocation, Ports
from grpo_launch.run.console import Console
from grpo_launch.run.outcome import Report


class StopPoint(ABC):
    uses_devices = False  # then it locks GPUs, agrees across nodes and plans again, as a real run does
    tests_estimates = False  # then it also starts a plan that only the estimate of its memory refuses
    retries = 0  # after running out of memory, whatever launch.retries says

    def starts(self, plan: Plan) -> bool:
        return not plan.is_refused_for_certain if self.tests_estimates else plan.verdict is not Verdict.REFUSED

    @abstractmethod
    def invocation(self, plan: Plan, folder: Path, ports: Ports) -> Invocation:
        """What to start. `worker.install` acts on the `stop_point` that it names."""

    def after_attempt(self, plan: Plan, report: Report, console: Console) -> None:  # noqa: B027 - it is optional
        """After each one, those that are tried again included."""

    @abstractmethod
    def plan_after(self, plan: Plan, report: Report) -> Plan:
        """The plan as it stands after the attempt, whose folder is still there."""
