"""A launch command taken apart: the launcher, its flags, the script and the script's arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import PurePath

from grpo_launch.config.flags import COMMAND_LINE, Flag, is_flag, name_of, split_flags, take_flag
from grpo_launch.errors import InputError
from grpo_launch.upstream.trainers import TRAINERS


class Launcher(str, Enum):
    ACCELERATE = "accelerate"
    TORCHRUN = "torchrun"
    DEEPSPEED = "deepspeed"
    PYTHON = "python"
    TRL = "trl"
    OPAQUE = "opaque"  # a shell script, say: it is run as it stands


@dataclass(frozen=True)
class Grammar:
    switches: frozenset[str]  # flags without a value
    options: frozenset[str]  # flags with one
    families: tuple[str, ...] = ()  # beginnings of further options

    def knows(self, name: str) -> bool:
        return name in self.switches or name in self.options or name.startswith(self.families)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Sources: accelerate's commands/launch.py, torch's distributed/run.py, DeepSpeed's launcher/runner.py.
ACCELERATE = Grammar(
    _names("""
        quiet q cpu multi_gpu tpu ipex use_xpu enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic
        dynamo_use_regional_compilation use_deepspeed use_fsdp use_tp use_parallelism_config use_megatron_lm
        same_network m module no_python tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16
        fp8_use_autocast_during_eval debug"""),
    _names("""
        config_file mixed_precision num_processes num_machines num_cpu_threads_per_process gpu_ids machine_rank
        main_process_ip main_process_port t tee log_dir role rdzv_backend rdzv_conf max_restarts monitor_interval vm env
        main_training_function zero_stage offload_optimizer_device offload_param_device offload_optimizer_nvme_path
        offload_param_nvme_path gradient_accumulation_steps gradient_clipping zero3_init_flag zero3_save_16bit_model
        tp_size"""),
    ("deepspeed_", "dynamo_", "fsdp_", "megatron_lm_", "fp8_", "aws_", "mpirun_", "parallelism_config_"),
)
TORCHRUN = Grammar(
    _names("standalone m module no_python run_path virtual_local_rank use_env"),
    _names("""
        nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts monitor_interval start_method
        event_log_handler role log_dir r redirects t tee local_ranks_filter duplicate_stdout_filters
        duplicate_stderr_filters node_rank master_addr master_port local_addr logs_specs numa_binding signals_to_handle
        shutdown_timeout"""),
)
DEEPSPEED = Grammar(
    _names("module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank q quiet"),
    _names("""
        H hostfile i include e exclude num_nodes min_elastic_nodes max_elastic_nodes num_gpus num_accelerators
        master_port master_addr node_rank launcher launcher_args enable_each_rank_log autotuning bind_core_list ssh_port
        venv_script log_level"""),
)
_GRAMMARS = {Launcher.ACCELERATE: ACCELERATE, Launcher.TORCHRUN: TORCHRUN, Launcher.DEEPSPEED: DEEPSPEED}

TRL_SCRIPTS = {trainer.name.lower(): trainer.script_module for trainer in TRAINERS}  # by the subcommand of `trl`
_PROGRAMS: Mapping[tuple[str, ...], Launcher] = {
    ("accelerate", "launch"): Launcher.ACCELERATE,
    ("accelerate-launch",): Launcher.ACCELERATE,
    ("torchrun",): Launcher.TORCHRUN,
    ("deepspeed",): Launcher.DEEPSPEED,
    ("ds",): Launcher.DEEPSPEED,
    **{("trl", subcommand): Launcher.TRL for subcommand in TRL_SCRIPTS},
}
_MODULES = {
    ("accelerate.commands.launch",): Launcher.ACCELERATE,
    ("accelerate.commands.accelerate_cli", "launch"): Launcher.ACCELERATE,
    ("torch.distributed.run",): Launcher.TORCHRUN,
    ("torch.distributed.launch",): Launcher.TORCHRUN,
    ("deepspeed.launcher.runner",): Launcher.DEEPSPEED,
}
_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Programs that run the rest of their arguments in this directory, with the environment that they were given.
_RUNNERS = (("uv", "run"), ("poetry", "run"), ("pdm", "run"), ("pixi", "run"), ("env",), ("nohup",), ("time",))
_RUNNER_OPTIONS = _names("""
    u unset p python with with_editable with_requirements extra group no_group only_group package project env_file
    index default_index index_url extra_index_url cache_dir e environment""")
_RUNNER_ESCAPES = _names("i ignore_environment C chdir directory S split_string")  # after these, that is untrue


@dataclass(frozen=True)
class LaunchCommand:
    """The default is the first form's: this interpreter's accelerate, with the script left to the recipe."""

    launcher: Launcher = Launcher.ACCELERATE
    program: tuple[str, ...] = ()  # the user's arguments up to the launcher's flags; none if the launcher is ours
    env: Mapping[str, str] = field(default_factory=dict)  # from `env NAME=VALUE`
    flags: tuple[Flag, ...] = ()  # the launcher's
    target: str | None = None
    is_module: bool = False
    arguments: tuple[Flag, ...] = ()  # the script's


def parse_command(argv: Sequence[str]) -> LaunchCommand:
    """What follows `--`."""
    runners, env, rest = _without_runners(argv)
    command = _recognise(rest, under_uv=any(PurePath(argument).name == "uv" for argument in runners)) if rest else None
    if command is None:
        program, *arguments = rest or argv
        return LaunchCommand(Launcher.OPAQUE, (*runners, program), env, arguments=split_flags(arguments))
    return replace(command, program=(*runners, *command.program), env=env)


def parse_launcher(launcher: Launcher, program: Sequence[str], argv: Sequence[str]) -> LaunchCommand:
    """A launcher's flags, then its script, then the script's arguments."""
    grammar = _GRAMMARS[launcher]
    flags = []
    while argv and is_flag(argv[0]):
        flags.append(take_flag(argv, is_switch=name_of(argv[0]) in grammar.switches))
        argv = argv[len(flags[-1].argv) :]
    if not argv:
        help = "Name the training script after the launcher's flags."
        raise InputError(f"the {launcher.value} command names no script", help=help, place=COMMAND_LINE)
    is_module = any(flag.name in ("m", "module") for flag in flags)
    return LaunchCommand(launcher, tuple(program), {}, tuple(flags), argv[0], is_module, split_flags(argv[1:]))


def _without_runners(argv: Sequence[str]) -> tuple[list[str], dict[str, str], Sequence[str]]:
    runners: list[str] = []
    env = {}
    while argv:
        if assignment := _ASSIGNMENT.fullmatch(argv[0]):
            env[assignment[1]] = assignment[2]
            argv = argv[1:]
        elif length := _runner_length(argv):
            if length > 1 or PurePath(argv[0]).name != "env":  # its variables are set along with ours
                runners += argv[:length]
            argv = argv[length:]
        else:
            return runners, env, argv
    raise InputError("no command follows --", help="Write it as in: -- torchrun train.py", place=COMMAND_LINE)


def _runner_length(argv: Sequence[str]) -> int:
    named = (PurePath(argv[0]).name, *argv[1:2])
    length = next((len(runner) for runner in _RUNNERS if named[: len(runner)] == runner), 0)
    while 0 < length < len(argv) and argv[length].startswith("-") and argv[length] not in ("-m", "--module"):
        name = name_of(argv[length])
        if name in _RUNNER_ESCAPES:
            return 0
        length += 2 if name in _RUNNER_OPTIONS and "=" not in argv[length] else 1
    return length


def _recognise(argv: Sequence[str], *, under_uv: bool) -> LaunchCommand | None:
    name = PurePath(argv[0]).name
    if _PYTHON.fullmatch(name):
        return _python(argv, 1)
    if name.endswith(".py") or (under_uv and name in ("-m", "--module")):
        return _python(argv, 0)
    return _known_launcher(_PROGRAMS, (name, *argv[1:2]), argv, 0)


def _python(argv: Sequence[str], start: int) -> LaunchCommand | None:
    while start < len(argv) and argv[start].startswith("-") and argv[start] not in ("-m", "--module"):
        if argv[start] in ("-c", "-"):
            return None
        start += 2 if argv[start] in ("-X", "-W") else 1
    is_module = start < len(argv) and argv[start] in ("-m", "--module")
    start += is_module
    if start >= len(argv):
        return None
    if is_module and (command := _known_launcher(_MODULES, tuple(argv[start : start + 2]), argv, start)):
        return command
    arguments = split_flags(argv[start + 1 :])
    return LaunchCommand(Launcher.PYTHON, tuple(argv[:start]), {}, (), argv[start], is_module, arguments)


def _known_launcher(
    table: Mapping[tuple[str, ...], Launcher], named: tuple[str, ...], argv: Sequence[str], start: int
) -> LaunchCommand | None:
    for name, launcher in table.items():
        if named[: len(name)] == name:
            program, rest = argv[: start + len(name)], argv[start + len(name) :]
            if launcher is Launcher.TRL:  # it mixes both kinds of flag, and only the script's keys tell them apart
                return LaunchCommand(launcher, tuple(program), arguments=split_flags(rest))
            return parse_launcher(launcher, program, rest)
    return None
