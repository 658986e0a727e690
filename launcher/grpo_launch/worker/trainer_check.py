"""The trainer's door: the moment when a script constructs `GRPOTrainer`, and vLLM has not yet started.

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
from typing import TYPE_CHECKING, Any, NoReturn

from grpo_launch.errors import ExitStatus
from grpo_launch.findings import Dependency, Severity
from grpo_launch.protocol.environment import INSPECT_VARIABLE, PATCHES_VARIABLE
from grpo_launch.worker.hooks import Harmless, after_import, warn

if TYPE_CHECKING:
    from grpo_launch.planner.plan import Plan
    from grpo_launch.run.trainer_check import CheckRequest

_PASSED = "_grpo_launch_passed_the_door"
_WAITING = "_grpo_launch_waits_for_a_config"
_IS_A_FORK = "the trainer does not run TRL's constructor"
# A subclass that replaces one of these may make its prompts, or call its rewards, in a way of its own.
_READS_THE_DATA = ("get_train_dataloader", "_prepare_inputs", "_generate_and_score_completions", "_calculate_rewards")

Overrides = Mapping[Dependency, str]


@dataclasses.dataclass(frozen=True)
class _Decision:
    """The default lets the run go on as it is."""

    is_refused: bool = False
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    patches: tuple[str, ...] = ()


def install(folder: Path) -> None:
    after_import("trl.trainer.grpo_trainer", functools.partial(_guard, folder))


def _guard(folder: Path, module: ModuleType) -> None:
    from transformers import Trainer

    def enter(trainer: Any, arguments: dict[str, Any]) -> None:
        if arguments.get("args") is None:  # TRL is about to make a config, and hands it to its base
            setattr(trainer, _WAITING, arguments)
        else:
            _enter(folder, trainer, arguments, _overrides_of(type(trainer), module.GRPOTrainer))

    def enter_late(trainer: Any, arguments: dict[str, Any]) -> None:
        if not isinstance(trainer, module.GRPOTrainer) or arguments.get("args") is None:
            return
        if given := vars(trainer).pop(_WAITING, None):
            overrides = _overrides_of(type(trainer), module.GRPOTrainer)
            _enter(folder, trainer, {**given, "args": arguments["args"]}, overrides)
        else:  # a fork, which does all that `GRPOTrainer.__init__` does by itself
            _enter(folder, trainer, arguments, dict.fromkeys((Dependency.SETTINGS, Dependency.DATA), _IS_A_FORK))

    _before_init(module.GRPOTrainer, enter)
    _before_init(Trainer, enter_late)


def _overrides_of(subclass: type, base: type) -> Overrides:
    replaced = [name for name in _READS_THE_DATA if getattr(subclass, name, None) is not getattr(base, name, None)]
    return {Dependency.DATA: f"{subclass.__name__} has its own {replaced[0]}"} if replaced else {}


def _before_init(cls: Any, callback: Callable[[Any, dict[str, Any]], None]) -> None:
    construct = cls.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def construct_after_callback(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            arguments = signature.bind(self, *args, **kwargs).arguments
        except TypeError:  # the constructor's own message is the one to show
            pass
        else:
            with Harmless("the check at the trainer's door"):
                callback(self, arguments)
        construct(self, *args, **kwargs)

    cls.__init__ = construct_after_callback


def _enter(folder: Path, trainer: Any, arguments: dict[str, Any], overrides: Overrides) -> None:
    config = arguments["args"]
    if vars(trainer).get(_PASSED):
        return
    setattr(trainer, _PASSED, True)
    if INSPECT_VARIABLE in os.environ:
        _inspect(folder, arguments, overrides)
    decision = _Decision()
    if config.process_index == 0:
        with Harmless("the check at the trainer's door"):  # the other ranks are waiting for an answer either way
            decision = _decide(folder, arguments, overrides)
    decision = _from_the_first_rank(decision)
    if config.local_process_index == 0 and config.process_index != 0:
        with Harmless("reporting from the trainer's door"):
            _tell_this_machines_launcher(folder, decision)
    if decision.is_refused:
        raise SystemExit(ExitStatus.REFUSED.value)
    _follow(decision, config)


def _look(folder: Path, arguments: dict[str, Any], overrides: Overrides) -> tuple["Plan", "CheckRequest"]:
    from grpo_launch.run.trainer_check import read_request
    from grpo_launch.script.live.arguments import TrainerArguments
    from grpo_launch.worker.live_plan import plan_for_live_objects

    request = read_request(folder)
    return plan_for_live_objects(TrainerArguments.among(arguments), request, overrides), request


def _inspect(folder: Path, arguments: dict[str, Any], overrides: Overrides) -> NoReturn:
    """Ends the process, whatever happens. Not by an exception: a script's `finally` might save or upload a model."""
    from grpo_launch.run.inspection import hand_back

    status = 1
    try:
        hand_back(folder, _look(folder, arguments, overrides)[0])
        status = 0
    except Exception as error:
        warn(f"the check at the trainer's door failed ({type(error).__name__}: {error})")
    finally:
        sys.stdout.flush()
        os._exit(status)


def _decide(folder: Path, arguments: dict[str, Any], overrides: Overrides) -> _Decision:
    from grpo_launch.config.experiment import experiment_of
    from grpo_launch.planner.plan import Verdict
    from grpo_launch.worker.output_folder import trainer_experiment
    from grpo_launch.worker.reconfigure import config_values

    plan, request = _look(folder, arguments, overrides)
    trainer_experiment.update(experiment_of(plan.job))
    with Harmless("reporting from the trainer's door"):
        _report(folder, plan, request)
    return _Decision(
        is_refused=plan.verdict is Verdict.REFUSED,
        values=config_values(plan),
        env={name: value for workaround in plan.workarounds for name, value in workaround.env.items()},
        patches=tuple(workaround.patch for workaround in plan.workarounds if workaround.patch),
    )


def _report(folder: Path, plan: "Plan", request: "CheckRequest") -> None:
    from grpo_launch.disk import write_atomically
    from grpo_launch.planner.options import footprint_of
    from grpo_launch.report.json import plan_json
    from grpo_launch.report.terminal import print_plan
    from grpo_launch.run.trainer_check import CHECK_REPORT_NAME, CheckReport

    news = tuple(
        each
        for each in plan.findings
        if each.code not in request.shown_codes or each.severity is Severity.ERROR or each.fixed_by
    )
    if news or not request.has_shown_a_budget:
        print("grpo-launch: the plan at the trainer's door\n", file=sys.stderr)
        print_plan(dataclasses.replace(plan, findings=news), None, sys.stderr)
    else:
        print("grpo-launch: the plan holds at the trainer's door", file=sys.stderr, flush=True)
    errors = tuple(each for each in plan.findings if each.blocks)
    answer = CheckReport(plan.verdict.value, plan_json(plan), footprint_of(plan), errors)
    write_atomically(folder / CHECK_REPORT_NAME, answer.as_json())


def _tell_this_machines_launcher(folder: Path, decision: _Decision) -> None:
    from grpo_launch.disk import write_atomically
    from grpo_launch.planner.plan import Verdict
    from grpo_launch.run.trainer_check import CHECK_REPORT_NAME, CheckReport

    verdict = Verdict.REFUSED if decision.is_refused else Verdict.CORRECTED if decision.values else Verdict.READY
    write_atomically(folder / CHECK_REPORT_NAME, CheckReport(verdict.value).as_json())


def _from_the_first_rank(decision: _Decision) -> _Decision:
    from torch import distributed

    shared = [decision]
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        distributed.broadcast_object_list(shared, src=0)
    return shared[0]


def _follow(decision: _Decision, config: Any) -> None:
    from grpo_launch.worker.workarounds import WORKAROUNDS

    if decision.values:
        from grpo_launch.worker.reconfigure import reconfigure

        reconfigure(config, decision.values)
    os.environ.update(decision.env)
    for patch in set(decision.patches).difference(os.environ.get(PATCHES_VARIABLE, "").split(",")):
        WORKAROUNDS[patch]()
