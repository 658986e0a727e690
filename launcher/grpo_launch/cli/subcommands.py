"""What each subcommand does."""

import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path

from grpo_launch.cli.arguments import Arguments
from grpo_launch.cli.completion import completion_script
from grpo_launch.cli.progress import Progress
from grpo_launch.config.job import Job
from grpo_launch.config.request import Request
from grpo_launch.errors import ExitStatus, InputError, LaunchError
from grpo_launch.findings import Severity
from grpo_launch.gather import Target, gather_job
from grpo_launch.init import plan_new_recipe
from grpo_launch.launch import Launch
from grpo_launch.log import log
from grpo_launch.outputs import Outputs, write_status_page
from grpo_launch.planner.fit import fit as what_fits
from grpo_launch.planner.plan import Verdict
from grpo_launch.rehearsal.completions import read_completions
from grpo_launch.report.doctor import doctor_json, print_doctor
from grpo_launch.report.json import dumps, failure_json, findings_json, fit_json
from grpo_launch.report.new_recipe import choices_to_know, new_recipe
from grpo_launch.report.schema import recipe_schema
from grpo_launch.report.status import print_status, print_summary, status_json
from grpo_launch.report.terminal import print_findings, print_fit
from grpo_launch.run.folders import attempt_in, latest_attempt_below
from grpo_launch.run.status import read_status
from grpo_launch.stop_points import StopPoint
from grpo_launch.stop_points.inspection import Inspection
from grpo_launch.stop_points.trial import TrialRun
from grpo_launch.system.gpu_catalog import COMMON_GPU_MODELS
from grpo_launch.system.machine import described_machine, this_machine
from grpo_launch.system.slurm import current_step


def run(arguments: Arguments) -> int:
    if arguments.verbose:
        logging.basicConfig(format="%(module)s: %(message)s")
        log.setLevel(logging.DEBUG)
    subcommands = {
        subcommand.__name__: subcommand
        for subcommand in (launch, init, fit, status, explain, doctor, schema, completion)
    }
    return subcommands[arguments.subcommand](arguments)


def report_error(error: LaunchError, *, as_json: bool) -> int:
    print_findings([error.finding], sys.stderr)
    if as_json:
        verdict = Verdict.REFUSED if error.exit_status is ExitStatus.REFUSED else Verdict.INVALID
        print(dumps(failure_json(verdict, error.finding)))
    return error.exit_status


def launch(arguments: Arguments) -> int:
    stages = _launch(arguments, is_dry_run=arguments.dry_run)
    outputs = Outputs(
        stages.job,
        arguments.request,
        as_json=arguments.json,
        page=arguments.html,
        recipe=arguments.save_recipe,
        machine_file=arguments.machine,
    )
    stop_point = _stop_point(arguments)
    if arguments.dry_run and not stop_point:
        return stages.dry_run(outputs, resume=arguments.resume)
    return stages.run(outputs, resume=arguments.resume, stop_point=stop_point)


def _stop_point(arguments: Arguments) -> StopPoint | None:
    if arguments.inspect:
        return Inspection()
    if arguments.trial:
        return TrialRun()
    if arguments.rehearse:
        from grpo_launch.stop_points.rehearsal import Rehearse  # it brings `explain`, which is slow to import

        return Rehearse(() if arguments.completions is None else read_completions(arguments.completions))
    return None


def init(arguments: Arguments) -> int:
    new = plan_new_recipe(arguments.request, _target(arguments, is_dry_run=True), Progress(sys.stderr))
    problems = (each for each in new.plan.findings if each.severity is not Severity.NOTE and not each.fixed_by)
    print_findings(problems, sys.stderr)
    if not new.has_layout:
        lora = ", even with LoRA" * (new.plan.job.settings.use_peft and not new.plan.is_refused_for_certain)
        print(f"No recipe was written, as none would run{lora}.", file=sys.stderr)
        return ExitStatus.REFUSED
    for choice in choices_to_know(new.plan, new.given):
        print(choice, file=sys.stderr)
    print(new_recipe(new.plan, new.given), end="")
    return ExitStatus.OK


def fit(arguments: Arguments) -> int:
    plan = _launch(arguments, is_dry_run=True).plan()
    if plan.budget is None:
        raise InputError(
            "the model is not known, so nothing can be sized", help="Set model_name_or_path in the recipe."
        )
    gpus = (described_machine(f"1x{model.name}").gpus[0] for model in COMMON_GPU_MODELS)
    answer = what_fits(plan, gpus)
    if arguments.json:
        print(dumps(fit_json(answer)))
    else:
        print_fit(answer, sys.stdout)
    return ExitStatus.OK


def status(arguments: Arguments) -> int:
    folder = latest_attempt_below(Path()) if arguments.folder is None else attempt_in(Path(arguments.folder))
    found = read_status(folder)
    if arguments.html is not None:
        write_status_page(arguments.html, found)
    if arguments.json:
        print(dumps(status_json(found)))
    else:
        print_status(found, sys.stdout)
    return ExitStatus.OK


def explain(arguments: Arguments) -> int:
    from grpo_launch.explain import explanation_of  # its patterns would slow every refusal by a fifth

    assert arguments.log is not None
    found = explanation_of(sys.stdin.buffer if arguments.log == "-" else Path(arguments.log))
    if arguments.json:
        print(dumps({**findings_json(found.findings), "training": asdict(found.training) if found.training else None}))
        return ExitStatus.OK
    print_summary(found.summary, found.findings, sys.stdout)
    if not found.findings:
        print("This log shows no failure.")
    return ExitStatus.OK


def doctor(arguments: Arguments) -> int:
    machine = Target(arguments.gpus, arguments.machine).described() or this_machine(Path.cwd())
    if arguments.json:
        print(dumps(doctor_json(machine)))
    else:
        print_doctor(machine, sys.stdout)
    return ExitStatus.OK


def schema(arguments: Arguments) -> int:
    job = _empty_job(arguments)
    print(dumps(recipe_schema(job.keys, job.stack)))
    return ExitStatus.OK


def completion(arguments: Arguments) -> int:
    assert arguments.shell is not None
    print(completion_script(arguments.shell, _empty_job(arguments).keys), end="")
    return ExitStatus.OK


def _empty_job(arguments: Arguments) -> Job:
    """It knows the releases that a plan would be made for, and their keys."""
    return gather_job(Request({}), Target(arguments.gpus, arguments.machine, arguments.stack))


def _target(arguments: Arguments, *, is_dry_run: bool) -> Target:
    step = None if arguments.gpus or arguments.machine else current_step(os.environ)
    return Target(arguments.gpus, arguments.machine, arguments.stack, is_dry_run, step)


def _launch(arguments: Arguments, *, is_dry_run: bool) -> Launch:
    target = _target(arguments, is_dry_run=is_dry_run)
    return Launch(arguments.request, target, arguments.fix, arguments.ignore, Progress(sys.stderr))
