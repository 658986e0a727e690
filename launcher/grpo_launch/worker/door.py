"""The trainer's door: the moment when a script constructs `GRPOTrainer`, and vLLM has not yet started.

The first rank plans, and every rank follows its decision, so that they cannot come to differ.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from grpo_launch.worker.environment import PATCHES_VARIABLE
from grpo_launch.worker.hooks import Harmless, after_import, warn
from grpo_launch.worker.inspection import INSPECT_VARIABLE

if TYPE_CHECKING:
    from grpo_launch.planner.plan import Plan
    from grpo_launch.run.door import DoorRequest

_REFUSED_STATUS = 3
_PASSED = "_grpo_launch_passed_the_door"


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

    _before_init(module.GRPOTrainer, functools.partial(_enter, folder, is_a_fork=False))

    # A fork of the trainer may do all that `GRPOTrainer.__init__` does by itself, and call only its base.
    def enter_late(trainer: Any, arguments: dict[str, Any]) -> None:
        if isinstance(trainer, module.GRPOTrainer):
            _enter(folder, trainer, arguments, is_a_fork=True)

    _before_init(Trainer, enter_late)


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


def _enter(folder: Path, trainer: Any, arguments: dict[str, Any], *, is_a_fork: bool) -> None:
    config = arguments.get("args")
    if vars(trainer).get(_PASSED) or config is None:  # without a config there is nothing of the script's to check
        return
    setattr(trainer, _PASSED, True)
    if INSPECT_VARIABLE in os.environ:
        _inspect(folder, arguments, is_a_fork)
    decision = _Decision()
    if config.process_index == 0:
        with Harmless("the check at the trainer's door"):  # the other ranks are waiting for an answer either way
            decision = _decide(folder, arguments, is_a_fork)
    decision = _from_the_first_rank(decision)
    if decision.is_refused:
        raise SystemExit(_REFUSED_STATUS)
    _follow(decision, config)


def _look(folder: Path, arguments: dict[str, Any], is_a_fork: bool) -> tuple["Plan", "DoorRequest"]:
    from grpo_launch.probe.live.arguments import TrainerArguments
    from grpo_launch.run.door import read_request
    from grpo_launch.worker.second_look import plan_at_the_door

    request = read_request(folder)
    names = {field.name for field in dataclasses.fields(TrainerArguments)}
    given = TrainerArguments(**{name: value for name, value in arguments.items() if name in names})
    return plan_at_the_door(given, request, is_a_fork=is_a_fork), request


def _inspect(folder: Path, arguments: dict[str, Any], is_a_fork: bool) -> NoReturn:
    """Ends the process, whatever happens. Not by an exception: a script's `finally` might save or upload a model."""
    from grpo_launch.run.inspection import hand_back

    status = 1
    try:
        hand_back(folder, _look(folder, arguments, is_a_fork)[0])
        status = 0
    except Exception as error:
        warn(f"the check at the trainer's door failed ({type(error).__name__}: {error})")
    finally:
        sys.stdout.flush()
        os._exit(status)


def _decide(folder: Path, arguments: dict[str, Any], is_a_fork: bool) -> _Decision:
    from grpo_launch.planner.plan import Verdict
    from grpo_launch.worker.reconfigure import config_values

    plan, request = _look(folder, arguments, is_a_fork)
    with Harmless("reporting from the trainer's door"):
        _report(folder, plan, request)
    return _Decision(
        is_refused=plan.verdict is Verdict.REFUSED,
        values=config_values(plan),
        env={name: value for workaround in plan.workarounds for name, value in workaround.env.items()},
        patches=tuple(workaround.patch for workaround in plan.workarounds if workaround.patch),
    )


def _report(folder: Path, plan: "Plan", request: "DoorRequest") -> None:
    from grpo_launch.planner.circumstances import footprint_of
    from grpo_launch.planner.plan import Verdict
    from grpo_launch.report.json import plan_json
    from grpo_launch.report.terminal import print_plan
    from grpo_launch.run.door import DOOR_NAME, DoorAnswer
    from grpo_launch.run.folders import write_atomically

    has_news = plan.verdict is not Verdict.READY or any(each.code not in request.shown_codes for each in plan.findings)
    if has_news or not request.has_shown_a_budget:
        print("grpo-launch: the plan at the trainer's door\n", file=sys.stderr)
        print_plan(plan, None, sys.stderr)
    else:
        print("grpo-launch: the plan holds at the trainer's door", file=sys.stderr, flush=True)
    write_atomically(folder / DOOR_NAME, DoorAnswer(plan.verdict.value, plan_json(plan), footprint_of(plan)).as_json())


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
