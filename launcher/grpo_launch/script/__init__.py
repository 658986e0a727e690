"""What the training script accepts and what it decides for itself, learned without running it."""

import ast
from dataclasses import replace
from pathlib import Path

from grpo_launch.config.script import LOSS_METHODS, OPTIMIZER_METHODS, UNNAMED, Script
from grpo_launch.errors import InputError
from grpo_launch.facts.checkpoint import RESUME_KEY
from grpo_launch.findings import Dependency
from grpo_launch.script.checkpointing import surely_checkpoints
from grpo_launch.script.code import Call, Code
from grpo_launch.script.imports import missing_imports
from grpo_launch.script.installed_keys import installed_classes, packages_to_read
from grpo_launch.script.keys import interface_of
from grpo_launch.script.overrides import engine_constructions, overrides_of
from grpo_launch.script.rollouts import rollouts_of
from grpo_launch.script.settings import keys_assigned, keys_ignored, values_fixed
from grpo_launch.script.source import Project, UnreadableSourceError, find_module, search_roots
from grpo_launch.upstream.argument_classes import Classes
from grpo_launch.upstream.compatibility import is_newer_than_tables
from grpo_launch.upstream.declarations import literal
from grpo_launch.upstream.keys import KEYED_PACKAGES, classes_for, keys_of_trls_script
from grpo_launch.upstream.releases import Stack


def examine_script(script: Script, stack: Stack, *, installed: bool) -> Script:
    """`installed` says that the stack is the one in this environment, so that its source can be read."""
    read = installed_classes(stack) if installed and packages_to_read(stack) else None
    knows_upstream = read is not None or not any(
        is_newer_than_tables(name, stack.versions[name]) for name in KEYED_PACKAGES
    )
    if script.is_trls_own and read is None:
        return replace(script, keys_are_complete=knows_upstream)
    classes = read or classes_for(stack)
    if script.is_trls_own:
        return replace(script, keys=keys_of_trls_script(classes, script.trainer), keys_are_complete=knows_upstream)
    try:
        code = Code(Project(_source_file(script)), stack)
        examined = replace(
            _read(script, code, classes, stack), missing_imports=missing_imports(code, stack, installed=installed)
        )
    except (UnreadableSourceError, RecursionError) as error:
        reason = error if isinstance(error, UnreadableSourceError) else "it is nested too deeply"
        overrides = dict.fromkeys(Dependency, f"its source could not be read: {reason}")
        return replace(script, keys_are_complete=False, takes_flags=False, overrides=overrides)
    return replace(examined, keys_are_complete=examined.keys_are_complete and knows_upstream)


def _read(script: Script, code: Code, classes: Classes, stack: Stack) -> Script:
    interface = interface_of(code, classes)
    overrides = overrides_of(code, interface)
    sweeps = code.calls_to("iterdir", "listdir", "rmtree", "scandir")
    methods = {name for call in code.trainer_calls for name in code.own_methods(call.callee)}
    return replace(
        script,
        trainer=code.trainer,
        other_trainer=code.other_trainer,
        keys=interface.keys,
        keys_are_complete=interface.is_complete,
        takes_config=interface.takes_config,
        takes_flags=interface.takes_flags,
        overrides=overrides,
        assigns=frozenset(keys_assigned(code, interface)),
        fixed_values={} if Dependency.SETTINGS in overrides else values_fixed(code, interface),
        ignores=keys_ignored(code, interface) - ({"use_peft"} if Dependency.LORA in overrides else set()),
        rollouts=rollouts_of(code, stack),
        builds_engine=bool(engine_constructions(code)),
        own_optimizer=UNNAMED if methods & OPTIMIZER_METHODS or _hands_over_an_optimizer(code) else None,
        has_own_loss=bool(methods & LOSS_METHODS),
        checkpoints_its_model=surely_checkpoints(code),
        may_choose_the_cpu=any(call.argument("use_cpu") for call in code.calls),
        resumes_by_itself=any(map(_resumes, code.calls)),
        may_resume=any(map(_may_resume, code.calls)) or RESUME_KEY in keys_assigned(code, interface),
        minds_its_output_folder=any("output_dir" in ast.unparse(call.node) for call in sweeps),
    )


def _hands_over_an_optimizer(code: Code) -> bool:
    """To the trainer's constructor, or as `trainer.optimizer = ...`."""
    pairs = filter(None, (call.argument("optimizers") for call in code.trainer_calls))
    owners = (ast.unparse(owner) for _, owner, name in code.stores if name in ("optimizer", "optimizer_cls_and_kwargs"))
    return any(not ast.unparse(pair).startswith("(None,") for pair in pairs) or any("trainer" in one for one in owners)


def _resumes(call: Call) -> bool:
    return call.name == "get_last_checkpoint" or literal(call.argument("resume_from_checkpoint")) is True


def _may_resume(call: Call) -> bool:
    """Not if it only hands on the recipe's own key."""
    given = call.argument(RESUME_KEY, 0 if call.name == "train" else None)
    return given is not None and literal(given) is not False and getattr(given, "attr", None) != RESUME_KEY


def _source_file(script: Script) -> Path:
    if script.is_module:
        roots = search_roots(Path.cwd())
        if found := find_module(f"{script.target}.__main__", roots) or find_module(script.target, roots):
            return found
        raise InputError(
            f"there is no module {script.target}", help="Run from the project's folder, or install the project."
        )
    path = Path(script.target)
    try:
        found = next((one for one in (path / "__main__.py", path) if one.is_file()), None)
    except (OSError, ValueError):
        found = None
    if found is None:
        raise InputError(
            f"there is no training script {script.target}",
            help=f"A relative path starts at the working directory, {Path.cwd()}.",
        )
    return found
