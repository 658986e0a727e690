"""Catching the moment when a script constructs its trainer, and vLLM has not yet started.

The first rank plans, and every rank follows its decision, so that they cannot come to differ.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_launch.config.experiment import experiment_of
from grpo_launch.errors import ExitStatus
from grpo_launch.findings import Dependency, Severity
from grpo_launch.gather import installed_stack
from grpo_launch.planner.options import footprint_of
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.protocol.environment import INSPECT, PATCHES_VARIABLE
from grpo_launch.report.json import plan_json
from grpo_launch.report.terminal import print_plan
from grpo_launch.run.trainer_check import CheckReport, CheckRequest, padding_variables, read_request
from grpo_launch.upstream.trainers import TRAINERS, Trainer
from grpo_launch.worker.hooks import after_import, exit_at_once, harmless
from grpo_launch.worker.output_folder import trainer_experiment
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.observe import observe
from grpo_launch.worker.trainer_check.reconfigure import config_values, reconfigure
from grpo_launch.worker.workarounds import WORKAROUNDS
from grpo_launch.worker.wrapping import Function, around

_CHECKED = "_grpo_launch_checked"
_WAITING = "_grpo_launch_waits_for_a_config"
_OF_A_FORK = dict.fromkeys((Dependency.SETTINGS, Dependency.DATA), "the trainer does not run TRL's constructor")

Overrides = Mapping[Dependency, str]


@dataclasses.dataclass(frozen=True)
class _Decision:
    """The default lets the run go on as it is."""

    is_refused: bool = False
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    patches: tuple[str, ...] = ()


def install(folder: Path, stop_point: str | None = None) -> None:
    for described in TRAINERS:
        after_import(described.module, functools.partial(_guard, folder, stop_point, described))


def _guard(folder: Path, stop_point: str | None, described: Trainer, module: ModuleType) -> None:
    import transformers  # the script has imported it by now, and torch too

    if not installed_stack().has_trainer(described):
        return
    base = getattr(module, described.class_name)

    def enter(trainer: Any, arguments: dict[str, Any]) -> None:
        if arguments.get("args") is None:  # TRL is about to make a config, and hands it to its base
            setattr(trainer, _WAITING, arguments)
        else:
            _enter(folder, stop_point, trainer, arguments, overrides_of_subclass(type(trainer), base, described))

    def enter_late(trainer: Any, arguments: dict[str, Any]) -> None:
        if not isinstance(trainer, base) or arguments.get("args") is None:
            return
        if given := vars(trainer).pop(_WAITING, None):
            overrides = overrides_of_subclass(type(trainer), base, described)
            _enter(folder, stop_point, trainer, {**given, "args": arguments["args"]}, overrides)
        else:  # a fork, which does all that TRL's constructor does by itself
            _enter(folder, stop_point, trainer, arguments, _OF_A_FORK)

    _before_init(base, enter)
    _before_init(transformers.Trainer, enter_late)


def overrides_of_subclass(subclass: type, base: type, described: Trainer) -> Overrides:
    methods = described.data_methods
    replaced = [name for name in methods if getattr(subclass, name, None) is not getattr(base, name, None)]
    return {Dependency.DATA: f"{subclass.__name__} has its own {replaced[0]}"} if replaced else {}


def _before_init(cls: Any, callback: Callable[[Any, dict[str, Any]], None]) -> None:
    signature = inspect.signature(cls.__init__)

    @around(cls, "__init__")
    def _(construct: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            arguments = signature.bind(self, *args, **kwargs).arguments
        except TypeError:  # the constructor's own message is the one to show
            pass
        else:
            with harmless("the trainer check"):
                callback(self, arguments)
        construct(self, *args, **kwargs)


def _enter(folder: Path, stop_point: str | None, trainer: Any, arguments: dict[str, Any], overrides: Overrides) -> None:
    config = arguments["args"]
    if vars(trainer).get(_CHECKED):
        return
    setattr(trainer, _CHECKED, True)
    decision = _Decision()
    if config.process_index == 0:
        with harmless("the trainer check"):  # the other ranks are waiting for an answer either way
            decision = _decide(folder, stop_point, {**arguments, "trainer_class": type(trainer)}, overrides)
    if stop_point == INSPECT:
        exit_at_once(0)
    decision = _from_the_first_rank(decision)
    if config.local_process_index == 0 and config.process_index != 0:
        with harmless("reporting the trainer check"):
            _tell_this_machines_launcher(folder, decision)
    if decision.is_refused:
        raise SystemExit(ExitStatus.REFUSED.value)
    _follow(decision, config)


def _decide(folder: Path, stop_point: str | None, arguments: dict[str, Any], overrides: Overrides) -> _Decision:
    request = read_request(folder)
    observed = observe(TrainerArguments.among(arguments), request, overrides, may_reset=stop_point == INSPECT)
    plan = observed.plan(request.fix, request.ignored_codes)
    trainer_experiment.update(experiment_of(plan.job))
    with harmless("reporting the trainer check"):
        errors = tuple(each for each in plan.findings if each.blocks)
        report = CheckReport(plan.verdict.value, plan_json(plan), footprint_of(plan), errors)
        if stop_point:  # the launcher shows the plan afterwards
            dataclasses.replace(report, observed=observed).write(folder)
        else:
            _print_what_is_new(plan, request)
            report.write(folder)
    env = {name: value for workaround in plan.workarounds for name, value in workaround.env.items()}
    return _Decision(
        # A rehearsal's count, or a trial, may overturn the formulas.
        is_refused=plan.is_refused_for_certain
        if stop_point and not request.overrun
        else plan.verdict is Verdict.REFUSED,
        values=config_values(plan),
        env=env | padding_variables(plan) if stop_point else env,
        patches=tuple(workaround.patch for workaround in plan.workarounds if workaround.patch),
    )


def _print_what_is_new(plan: Plan, request: CheckRequest) -> None:
    news = tuple(
        each
        for each in plan.findings
        if each.code not in request.shown_codes or each.severity is Severity.ERROR or each.fixed_by
    )
    if news or not request.has_shown_a_budget:
        print("grpo-launch: the plan at the trainer check\n", file=sys.stderr)
        print_plan(dataclasses.replace(plan, findings=news), None, sys.stderr)
    else:
        print("grpo-launch: the plan holds at the trainer check", file=sys.stderr, flush=True)


def _tell_this_machines_launcher(folder: Path, decision: _Decision) -> None:
    verdict = Verdict.REFUSED if decision.is_refused else Verdict.CORRECTED if decision.values else Verdict.READY
    CheckReport(verdict.value).write(folder)


def _from_the_first_rank(decision: _Decision) -> _Decision:
    from torch import distributed

    shared = [decision]
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        distributed.broadcast_object_list(shared, src=0)
    return shared[0]


def _follow(decision: _Decision, config: Any) -> None:
    reconfigure(config, decision.values)
    os.environ.update(decision.env)
    for patch in set(decision.patches).difference(os.environ.get(PATCHES_VARIABLE, "").split(",")):
        WORKAROUNDS[patch]()
