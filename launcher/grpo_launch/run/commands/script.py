"""How the settings reach the script: in a recipe file, as flags, or both."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_launch.config.flags import COMMAND_LINE, Flag, flag_for, key_of, last_flag, value_of
from grpo_launch.config.job import Job
from grpo_launch.planner.plan import Plan
from grpo_launch.secrets import PLACEHOLDER

RECIPE_FILE = "recipe.yaml"


@dataclass(frozen=True)
class Delivery:
    arguments: tuple[str, ...]
    recipe: Mapping[str, Any] | None  # for RECIPE_FILE; None if the script is given no file


def delivery_of(plan: Plan, recipe: Mapping[str, Any], folder: Path) -> Delivery:
    """The user's own arguments stay, in their order; one that repeats a corrected key is rewritten with it."""
    job, script = plan.job, plan.job.script
    written = job.launcher_config.command.arguments
    names_script = job.launcher_config.command.target is not None
    has_file = script.takes_config and (not names_script or last_flag(written, "config") is not None)
    config = Flag(("--config", str(folder / RECIPE_FILE)))

    flags = [config] if has_file and not last_flag(written, "config") else []
    for flag in written:
        if flag.name == "config" and has_file:
            flags += [Flag((*config.argv, *flag.values[1:]))] if flag is last_flag(written, "config") else []
        elif flag.name and flag.name != "config" and script.takes_flags:
            flags += _rewritten(flag, plan, recipe)
        else:
            flags.append(flag)

    given = {_key_of(flag, job).partition(".")[0] for flag in flags}
    file = {}
    for name, value in recipe.items():
        is_declared = name in job.keys
        from_a_flag = name in job.places and job.places[name].source == COMMAND_LINE.source
        if not is_declared and (script.keys_are_complete or name in given):
            continue
        is_secret = holds_a_secret(job, value)
        if has_file and not (is_secret and script.takes_flags) and (is_declared or not from_a_flag):
            file[name] = value
        elif script.takes_flags and name not in given and value not in (None, []):
            flag = flag_for(name, value)
            flags.append(Flag(("=".join(flag.argv),)) if _hides_a_dash(job, flag) else flag)
    return Delivery(tuple(argument for flag in flags for argument in flag.argv), file if has_file else None)


def _rewritten(flag: Flag, plan: Plan, recipe: Mapping[str, Any]) -> list[Flag]:
    name = _key_of(flag, plan.job)
    if "." in name and name.partition(".")[0] in plan.job.keys:  # our spelling of a nested key: the whole is passed
        return []
    if name not in plan.written.recipe:  # a token or a launcher's key, which has been taken to where it belongs
        return [] if "." not in name or name.startswith(("launch.", "env.")) else [flag]
    if name not in recipe or recipe[name] in (None, []):
        return [] if name in plan.job.keys or name not in recipe else [flag]
    return [flag] if recipe[name] == value_of(flag, plan.job.keys.get(name)) else [flag_for(name, recipe[name])]


def _key_of(flag: Flag, job: Job) -> str:
    return key_of(flag, job.keys, are_complete=job.script.keys_are_complete)


def _hides_a_dash(job: Job, flag: Flag) -> bool:
    """argparse would take such a secret for a flag, unless it is attached."""
    named = PLACEHOLDER.fullmatch(flag.argv[-1]) if len(flag.argv) == 2 else None
    return bool(named and job.launcher_config.secret_env.get(named[1], "").startswith("-"))


def holds_a_secret(job: Job, value: Any) -> bool:
    return any(variable in job.launcher_config.secret_env for variable in PLACEHOLDER.findall(json.dumps(value)))
