"""Plans taken through `Rehearse` as a launch takes them, but in forks of one process and not under a supervisor."""

import contextlib
import os
import pickle

from grpo_launch.gather import Target
from grpo_launch.launch import Launch
from grpo_launch.run.commands.command import Ports
from grpo_launch.run.outcome import Report
from grpo_launch.run.trainer_check import read_check_report
from grpo_launch.stop_points.rehearsal import Rehearse
from tests.rehearsal.scenes import run_in_forks


def plans_after_rehearsing(folder, launches):
    """`launches` maps the name of a project in `folder` to its request and its GPUs."""
    plans = {}
    for name, (request, gpus) in launches.items():
        with _inside(folder / name):
            plans[name] = Launch(request, Target(gpus, is_dry_run=True)).plan()
            invocation = Rehearse().invocation(plans[name], folder / name / "attempt", Ports())
        invocation.folder.mkdir()
        for file, text in invocation.files.items():
            (invocation.folder / file).write_text(text)
        (command,) = invocation.commands
        (folder / name / "request.pickle").write_bytes(pickle.dumps((command.real_env, list(command.real_argv[1:]))))
    run_in_forks(folder, launches)
    for name, plan in plans.items():
        attempt = folder / name / "attempt"
        with _inside(folder / name):
            report = Report(attempt, exit_status=0, record=None, findings=(), check=read_check_report(attempt))
            plans[name] = Rehearse().plan_after(plan, report)
    return plans


@contextlib.contextmanager
def _inside(folder):
    before = os.getcwd()  # noqa: PTH109
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
