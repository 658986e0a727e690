"""What each subcommand does. Each imports what it needs, as start-up time is most of a plan's cost."""

import os
import sys
from typing import TYPE_CHECKING

from grpo_launch.cli.arguments import Arguments
from grpo_launch.errors import ExitStatus, InputError

if TYPE_CHECKING:
    from grpo_launch.cli.outputs import Outputs
    from grpo_launch.config.job import Job
    from grpo_launch.planner.plan import Plan
    from grpo_launch.planning import Planning
    from grpo_launch.run.commands.command import Invocation


def run(arguments: Arguments) -> int:
    subcommands = {subcommand.__name__: subcommand for subcommand in (launch, fit, explain, doctor, schema, completion)}
    return subcommands[arguments.subcommand](arguments)


def launch(arguments: Arguments) -> int:
    from grpo_launch import launch
    from grpo_launch.cli.outputs import Outputs
    from grpo_launch.planner.plan import Verdict

    planning = _planning(arguments, is_dry_run=arguments.dry_run)
    outputs = Outputs(arguments, planning.job)
    present = _Presenter(arguments, outputs)
    if not arguments.dry_run:
        output = sys.stderr if arguments.json else sys.stdout
        status = launch.launch(
            planning.job, planning.plan, present, resume=arguments.resume, output=output, ignored=arguments.ignore
        )
        outputs.add_measurements()
        return status
    plan = launch.plan_to_run(planning.plan, resume=arguments.resume)
    invocation = None if plan.verdict is Verdict.REFUSED else launch.preview(plan)
    if arguments.inspect and invocation:
        from grpo_launch.explain import explain_log
        from grpo_launch.run.inspection import inspect_script

        plan = inspect_script(plan, lambda log: explain_log(str(log)))
    is_refused = plan.verdict is Verdict.REFUSED
    present(plan, None if is_refused else invocation)
    return ExitStatus.REFUSED if is_refused else ExitStatus.OK


def fit(arguments: Arguments) -> int:
    from grpo_launch.facts.machine import Gpu
    from grpo_launch.planner import fit
    from grpo_launch.report.json import dumps, fit_json
    from grpo_launch.system.gpu_catalog import COMMON_GPU_MODELS

    plan = _planning(arguments, is_dry_run=True).plan()
    if plan.budget is None:
        raise InputError(
            "the model is not known, so nothing can be sized", help="Set model_name_or_path in the recipe."
        )
    cards = (
        Gpu(0, card.name, card.total_bytes, card.total_bytes, None, card.compute_capability)
        for card in COMMON_GPU_MODELS
    )
    answer = fit.fit(plan, cards)
    if arguments.json:
        print(dumps(fit_json(answer)))
    else:
        from grpo_launch.report.terminal import print_fit

        print_fit(answer, sys.stdout)
    return ExitStatus.OK


def explain(arguments: Arguments) -> int:
    from grpo_launch.explain import explain_log
    from grpo_launch.report.json import dumps, findings_json
    from grpo_launch.report.terminal import print_findings

    assert arguments.log is not None
    findings = explain_log(sys.stdin.buffer if arguments.log == "-" else arguments.log)
    if arguments.json:
        print(dumps(findings_json(findings)))
    elif findings:
        print_findings(findings, sys.stdout)
    else:
        print("This log shows no failure.")
    return ExitStatus.OK


def doctor(arguments: Arguments) -> int:
    from pathlib import Path

    from grpo_launch.gather import Target
    from grpo_launch.report.doctor import doctor_json, print_doctor
    from grpo_launch.report.json import dumps
    from grpo_launch.system.machine import this_machine

    machine = Target(arguments.gpus, arguments.machine).described() or this_machine(Path.cwd())
    if arguments.json:
        print(dumps(doctor_json(machine)))
    else:
        print_doctor(machine, sys.stdout)
    return ExitStatus.OK


def schema(arguments: Arguments) -> int:
    from grpo_launch.report.json import dumps
    from grpo_launch.report.schema import recipe_schema

    job = _empty_job(arguments)
    print(dumps(recipe_schema(job.keys, job.stack)))
    return ExitStatus.OK


def completion(arguments: Arguments) -> int:
    from grpo_launch.cli.completion import completion_script

    assert arguments.shell is not None
    print(completion_script(arguments.shell, _empty_job(arguments).keys), end="")
    return ExitStatus.OK


def _empty_job(arguments: Arguments) -> "Job":
    """It knows the releases that a plan would be made for, and their keys."""
    from grpo_launch.config.request import Request
    from grpo_launch.gather import Target, gather_job

    return gather_job(Request({}), Target(arguments.gpus, arguments.machine, arguments.stack))


def _planning(arguments: Arguments, *, is_dry_run: bool) -> "Planning":
    from grpo_launch.cli.progress import Progress
    from grpo_launch.gather import Target
    from grpo_launch.planning import Planning
    from grpo_launch.system.slurm import current_step

    step = None if arguments.gpus or arguments.machine else current_step(os.environ)
    target = Target(arguments.gpus, arguments.machine, arguments.stack, is_dry_run, step)
    return Planning(arguments.request, target, arguments.fix, arguments.ignore, Progress(sys.stderr))


class _Presenter:
    """Shows each attempt's plan. Standard output gets one JSON object, so a later attempt's plan goes with the log."""

    def __init__(self, arguments: Arguments, outputs: "Outputs") -> None:
        self._arguments = arguments
        self._outputs = outputs
        self._has_shown = False

    def __call__(self, plan: "Plan", invocation: "Invocation | None") -> None:
        self._outputs.write(plan, invocation)  # first, so that a failure is the only JSON object
        if self._arguments.json and not self._has_shown:
            from grpo_launch.report.json import dumps, plan_json

            print(dumps(plan_json(plan, invocation)), flush=True)
        else:
            from grpo_launch.report.terminal import print_plan

            print_plan(plan, invocation, sys.stderr if self._arguments.json else sys.stdout)
        self._has_shown = True
