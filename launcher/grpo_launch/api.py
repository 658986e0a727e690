"""The planner from Python: `plan` and `rehearse` for recipes and scripts, `preflight` for a notebook's own objects."""

import copy
import importlib
import inspect
import io
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar, get_args

from grpo_launch.catalog import require_known_codes
from grpo_launch.config.draft import Draft, document_of
from grpo_launch.config.launchers import Launcher, parse_launcher
from grpo_launch.config.request import Request
from grpo_launch.errors import ExitStatus, InputError, LaunchError
from grpo_launch.facts.machine import Machine
from grpo_launch.gather import Target
from grpo_launch.launch import Launch
from grpo_launch.outputs import Outputs
from grpo_launch.planner import plan as planner
from grpo_launch.planner.basis import Basis as Basis  # `grpo_launch.Basis` is looked up here
from grpo_launch.planner.plan import Fix, Verdict
from grpo_launch.report.html import plan_fragment
from grpo_launch.report.json import plan_json
from grpo_launch.report.terminal import print_plan
from grpo_launch.run.commands.command import Invocation
from grpo_launch.run.trainer_check import CheckRequest
from grpo_launch.secrets import without_secrets
from grpo_launch.stop_points.rehearsal import Rehearse
from grpo_launch.system.machine import this_machine
from grpo_launch.system.nvml import used_bytes_by_process
from grpo_launch.upstream.trainers import Trainer, trainer_of_config
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.observe import observe
from grpo_launch.worker.trainer_check.reconfigure import config_values, reconfigure

Config = TypeVar("Config")
FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Plan(planner.Plan):
    """Look at `verdict`, `basis`, `findings`, `corrections` and `budget`, or print it."""

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe that would run."""
        return dict(without_secrets(self.job.recipe))

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it, without the commands."""
        return plan_json(self)

    def __repr__(self) -> str:
        text = io.StringIO()
        print_plan(self, None, text)
        return text.getvalue()

    def _repr_html_(self) -> str:
        return plan_fragment(self)


@dataclass(frozen=True)
class Preflight(Plan, Generic[Config]):
    config: Config  # a corrected copy of the one given


class RefusedError(LaunchError):
    """The run would crash, hang or train something else, and no safe correction prevents it."""

    exit_status = ExitStatus.REFUSED

    def __init__(self, plan: Plan) -> None:
        errors = [finding for finding in plan.findings if finding.blocks]
        super().__init__(errors[0])
        self.args = ("\n".join(f"[{error.code}] {error.message}\n    {error.help}" for error in errors),)
        self.plan = plan


def plan(
    recipe: FilePath | Mapping[str, Any],
    *,
    gpus: str | None = None,
    machine: FilePath | None = None,
    stack: Mapping[str, str] | None = None,
    fix: Fix = "safe",
    ignore: Collection[str] = (),
) -> Plan:
    """Plan a recipe, given as a file or a mapping, as `--dry-run` does. The arguments are the flags of the same names.

    A refusal is a plan like any other, so that a sweep goes on. Input that cannot be read raises `LaunchError`.
    """
    target = Target(gpus, None if machine is None else os.fspath(machine), stack or {})
    return Plan(**_fields(Launch(Request(recipe), target, _checked(fix), _codes(ignore)).plan()))


def rehearse(
    recipe_or_script: FilePath | Mapping[str, Any],
    arguments: Sequence[str] = (),
    *,
    completions: Sequence[str] = (),
    gpus: str | None = None,
    machine: FilePath | None = None,
    fix: Fix = "safe",
    ignore: Collection[str] = (),
) -> Plan:
    """Take two steps of a recipe, or of a `.py` script with its `arguments`, as `--rehearse` does.

    It runs in a process of its own. The rewards also get your `completions`. A refusal is a plan like any other.
    """
    if isinstance(arguments, str) or isinstance(completions, str):
        raise TypeError("arguments and completions are lists of strings")
    if not isinstance(recipe_or_script, Mapping) and os.fspath(recipe_or_script).endswith(".py"):
        request = Request(None, (), parse_launcher(Launcher.ACCELERATE, (), [os.fspath(recipe_or_script), *arguments]))
    elif arguments:
        raise InputError("arguments are for a script", help="Write a recipe's keys into it, or give it as a mapping.")
    else:
        request = Request(recipe_or_script)
    target = Target(gpus, None if machine is None else os.fspath(machine), is_dry_run=True)
    launch = Launch(request, target, _checked(fix), _codes(ignore))
    outputs = _KeptPlan(launch.job, request, as_json=False, page=None, recipe=None, machine_file=None)
    launch.run(outputs, resume=False, stop_point=Rehearse(completions))
    if outputs.plan is None:  # the supervisor took the signal, to pass it on
        raise KeyboardInterrupt
    return Plan(**_fields(outputs.plan))


class _KeptPlan(Outputs):
    plan: planner.Plan | None = None

    def show(self, plan: planner.Plan, invocation: Invocation | None, to_save: planner.Plan | None = None) -> None:
        self.plan = plan


def preflight(
    model: Any,
    args: Config,
    *,
    gpus: str | None = None,
    launch: Mapping[str, Any] | None = None,
    fix: Fix = "safe",
    ignore: Collection[str] = (),
    **trainer_arguments: Any,
) -> Preflight[Config]:
    """Check what you are about to give the trainer, under the same names. Train with the result's `config`.

    With `gpus`, the plan is for one rank on each of those instead of for this process. `launch` takes the keys of a
    recipe's `launch:`. Raises `RefusedError` if the run cannot work.
    """
    trainer = trainer_of_config(args)
    _require_the_trainers_names(trainer, trainer_arguments)
    _require_the_trainers_types(trainer, model, args, trainer_arguments.get("train_dataset"))
    described = Target(gpus).described()
    written = Draft(document_of({"launch": launch or {}})).launch()
    request = CheckRequest(
        machine=described or _this_machine_without_us(),
        launch=written.model_dump(exclude_none=True),
        fix=_checked(fix),
        ignored_codes=_codes(ignore),
        ranks=written.num_processes or (len(described.gpus) if described else None),
    )
    seen: Any = copy.copy(args)
    if described:  # where there is no GPU, transformers may build a config only with this set
        seen.use_cpu = False
    given = TrainerArguments.among({**trainer_arguments, "model": model, "args": seen})
    planned = observe(given, request, {}).plan(request.fix, request.ignored_codes)
    require_known_codes(request.ignored_codes, planned.job)
    if planned.verdict is Verdict.REFUSED:
        raise RefusedError(Plan(**_fields(planned)))
    config = copy.copy(args)
    reconfigure(config, config_values(planned))
    return Preflight(**_fields(planned), config=config)


def _require_the_trainers_names(trainer: Trainer, names: Collection[str]) -> None:
    """The installed release says which it takes, beyond those that a plan reads."""
    unread = set(names).difference(field.name for field in fields(TrainerArguments))
    if not unread:
        return
    taken = inspect.signature(getattr(importlib.import_module("trl"), trainer.class_name)).parameters
    if unknown := sorted(unread.difference(taken)):
        raise TypeError(f"neither preflight nor {trainer.class_name} takes the argument {unknown[0]!r}")


def _require_the_trainers_types(trainer: Trainer, model: object, args: object, train_dataset: object) -> None:
    demands = {
        "model must be a loaded model, or its name as a str": isinstance(model, str) or hasattr(model, "config"),
        f"args must be a {trainer.config_name}": hasattr(args, "num_generations"),
        "train_dataset must be one split, as in dataset['train']": not isinstance(train_dataset, Mapping),
    }
    for message, is_met in demands.items():
        if not is_met:
            raise InputError(message, help=f"preflight takes what {trainer.class_name} takes.")


def _this_machine_without_us() -> Machine:
    """A model that the notebook has already loaded is in the budget, so it must not also count as taken."""
    machine, used = this_machine(), used_bytes_by_process()
    gpus = (
        replace(gpu, free_bytes=min(gpu.total_bytes, gpu.free_bytes + used.get(gpu.index, {}).get(os.getpid(), 0)))
        for gpu in machine.gpus
    )
    return replace(machine, gpus=tuple(gpus))


def _fields(plan: planner.Plan) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in fields(plan)}


def _checked(fix: Fix) -> Fix:
    if fix not in get_args(Fix):
        raise InputError(f"fix={fix!r} means nothing", help=f"Choose from {', '.join(get_args(Fix))}.")
    return fix


def _codes(ignore: Collection[str]) -> tuple[str, ...]:
    return (ignore,) if isinstance(ignore, str) else tuple(ignore)
