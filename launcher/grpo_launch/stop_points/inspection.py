"""`--inspect`: the script runs in one process as far as the trainer check."""

from dataclasses import replace
from pathlib import Path

from grpo_launch.checks.registry import all_rules
from grpo_launch.errors import BadValueError, InputError
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import INSPECT
from grpo_launch.run.commands import invocation_in_one_process
from grpo_launch.run.commands.command import Invocation, Ports
from grpo_launch.run.outcome import Report
from grpo_launch.stop_points import StopPoint


class Inspection(StopPoint):
    def invocation(self, plan: Plan, folder: Path, ports: Ports) -> Invocation:
        return invocation_in_one_process(plan, folder, ports, INSPECT)

    def plan_after(self, plan: Plan, report: Report) -> Plan:
        if report.observed:
            return report.observed.plan_after(plan)
        if report.findings and report.findings[0].rule in all_rules():  # such as a batch that TRL's config rejects
            raise BadValueError(replace(report.findings[0], place=None))
        ending = f"failed with status {report.exit_status}" if report.exit_status else "ended"
        trainer = plan.job.script.trainer.class_name
        help = f"Its output is above. --inspect needs TRL installed, and a script that builds a {trainer}."
        raise InputError(f"{plan.job.script.target} {ending} before a {trainer} could be checked", help=help)
