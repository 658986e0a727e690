"""`trl grpo`, which hands whatever its script does not know, in flags or in the recipe, to a launcher."""

from collections.abc import Mapping
from dataclasses import replace

from grpo_launch.config.draft import Draft
from grpo_launch.config.files import default_accelerate_file, trls_accelerate_file
from grpo_launch.config.flags import Flag, flag_for
from grpo_launch.config.launchers import ACCELERATE, TORCHRUN, LaunchCommand, Launcher
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.trl import CLI_PREFERS_TORCHRUN, CLI_TAKES_LAUNCHER_FLAGS


def resolve_trl_command(command: LaunchCommand, draft: Draft, keys: Mapping[str, Key], stack: Stack) -> LaunchCommand:
    """The same command as the launcher's that it starts on this release. The launcher's keys leave the draft."""
    has_torchrun = stack.has(CLI_PREFERS_TORCHRUN)

    def is_launchers(name: str) -> bool:
        is_torchruns = has_torchrun and TORCHRUN.knows(name)
        return name not in keys and (name == "accelerate_config" or ACCELERATE.knows(name) or is_torchruns)

    flags = []
    for name in [name for name in draft.values if is_launchers(name)]:
        value = draft.pop(name)
        if value is not None and value is not False:
            flags.append(Flag((f"--{name}",)) if value is True else flag_for(name, value))
    flags += [flag for flag in command.arguments if is_launchers(flag.name)]
    arguments = tuple(flag for flag in command.arguments if not is_launchers(flag.name))
    command = replace(command, flags=tuple(map(_as_accelerates, flags)), arguments=arguments)

    needs_accelerate = any(not TORCHRUN.knows(flag.name) for flag in flags) or (not flags and default_accelerate_file())
    if has_torchrun and not needs_accelerate:
        return replace(command, launcher=Launcher.TORCHRUN)
    # An older `trl grpo` is `accelerate launch` with no way to pass a flag, so that is started in its place.
    program = command.program if stack.has(CLI_TAKES_LAUNCHER_FLAGS) else ()
    return replace(command, launcher=Launcher.ACCELERATE, program=program)


def _as_accelerates(flag: Flag) -> Flag:
    if flag.name != "accelerate_config":
        return flag
    return flag_for("config_file", trls_accelerate_file(str(flag.value), flag.place))
