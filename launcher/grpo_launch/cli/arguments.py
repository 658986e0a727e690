"""The command line: which form it has, which arguments are ours, and which are the recipe's or another program's."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Literal, NoReturn

from grpo_launch.config.flags import COMMAND_LINE, Flag, is_flag, name_of, take_flag
from grpo_launch.config.launchers import ACCELERATE, LaunchCommand, Launcher, parse_command, parse_launcher
from grpo_launch.config.request import Request
from grpo_launch.errors import InputError
from grpo_launch.spelling import did_you_mean

Subcommand = Literal["launch", "init", "fit", "status", "explain", "doctor", "schema", "completion"]
SUBCOMMANDS: tuple[Subcommand, ...] = ("init", "fit", "status", "explain", "doctor", "schema", "completion")
SHELLS = ("bash", "zsh", "fish")

_RECIPE_SUFFIXES = (".yaml", ".yml")
# accelerate's flags that also serve beside a recipe. Its others share their names with recipe keys, or could.
_BESIDE_A_RECIPE = frozenset(
    """config_file num_processes num_machines machine_rank main_process_ip main_process_port rdzv_backend rdzv_conf
    same_network gpu_ids mixed_precision max_restarts monitor_interval num_cpu_threads_per_process multi_gpu
    use_deepspeed use_fsdp zero_stage deepspeed_config_file""".split()  # noqa: SIM905
)
# Those of our flags that each subcommand honours. A launch honours them all.
_FLAGS_OF: dict[Subcommand, tuple[str, ...]] = {
    "init": ("-v", "--verbose", "--gpus", "--machine", "--stack"),
    "fit": ("--json", "-v", "--verbose", "--dry-run", "--fix", "--ignore", "--gpus", "--machine", "--stack"),
    "status": ("--json", "--html"),
    "explain": ("--json",),
    "doctor": ("--json", "--gpus", "--machine"),
    "schema": ("--json", "--machine", "--stack"),
    "completion": ("--machine", "--stack"),
}
_SEE_HELP = "See grpo-launch --help."

_USAGE = """\
grpo-launch RECIPE.yaml [options] [--KEY VALUE ...]
       grpo-launch [options] [accelerate's flags] SCRIPT [the script's arguments]
       grpo-launch [options] -- COMMAND ...
       grpo-launch init MODEL DATASET [--KEY VALUE ...]
       grpo-launch fit RECIPE.yaml | status [FOLDER] | explain LOG | doctor | schema | completion SHELL"""

_DESCRIPTION = """\
Plan a GRPO run, correct what is safe to correct, then launch it and stay with it.

  grpo-launch recipe.yaml                           train from a TRL recipe
  grpo-launch recipe.yaml --gpus 8xH100             see whether it fits GPUs that are not here
  grpo-launch --rehearse train.py                   run your rewards and two steps, with no GPU
  grpo-launch recipe.yaml --launch.strategy zero3   override any key; nested ones are dotted
  grpo-launch --config_file zero3.yaml train.py --config recipe.yaml
                                                    in place of `accelerate launch`
  grpo-launch -- torchrun --nproc_per_node 4 train.py
                                                    in front of torchrun, deepspeed, python or trl grpo

  init MODEL DATA   write a recipe for these GPUs, or for --gpus
  fit RECIPE        what else would fit these GPUs
  status [FOLDER]   how a run is doing, or how it ended; with --html, its curves
  explain LOG       why a run failed, or learned nothing
  doctor            the GPUs, host and packages here; with --json, a file for --machine
  schema            the JSON schema of a recipe, for editors
  completion SHELL  tab completion for bash, zsh or fish"""

_EPILOG = """\
These options go before a script or `--`: whatever follows a script is the script's, --dry-run included.
--config_file, --num_processes and accelerate's flags for several machines also work beside a recipe.
A flag overrides the recipe's `launch:` key, which overrides the accelerate file. The planner fills in the rest.

exit status: 0 planned or trained, 1 a run that was stopped, 2 unreadable input, 3 refused,
128+N ended by signal N, otherwise the run's own."""


@dataclass(frozen=True)
class Arguments:
    subcommand: Subcommand = "launch"
    request: Request = field(default_factory=Request)
    dry_run: bool = False  # also when --gpus or --machine implies it
    inspect: bool = False
    trial: bool = False
    rehearse: bool = False
    completions: str | None = None
    json: bool = False
    verbose: bool = False
    fix: Literal["none", "safe", "all"] = "safe"
    ignore: tuple[str, ...] = ()
    gpus: str | None = None
    machine: str | None = None
    stack: Mapping[str, str] = field(default_factory=dict)
    html: str | None = None
    save_recipe: str | None = None
    resume: bool = False
    folder: str | None = None  # status's
    log: str | None = None  # explain's
    shell: str | None = None  # completion's


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _bad_usage(message)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"grpo-launch {version('grpo-launch')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """The parser of our own flags. It is given no other arguments."""
    parser = _Parser(
        "grpo-launch", _USAGE, _DESCRIPTION, _EPILOG, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--dry-run", action="store_true", help="show the plan and start nothing")
    add("--inspect", action="store_true", help="with --dry-run: run the script until it builds its trainer")
    add("--rehearse", action="store_true", help="take two steps with no GPU and no weights; implies --dry-run")
    add("--completions", metavar="FILE", help="with --rehearse: more for the rewards, a JSON string on each line")
    add("--trial", action="store_true", help="take two real steps at full length, and keep only their measurements")
    add("--json", action="store_true", help="print one JSON object; a run's own output goes to standard error")
    add("-v", "--verbose", action="store_true", help="say what was read, and each change that was tried")
    fix_help = "none: judge the recipe as written\nsafe: keep what is learned (default)\nall: take suggestions too"
    add("--fix", choices=("none", "safe", "all"), default="safe", help=fix_help)
    add("--ignore", action="append", default=[], metavar="CODE", help="turn this error into a warning; repeatable")
    hardware = parser.add_mutually_exclusive_group().add_argument
    hardware("--gpus", metavar="COUNTxNAME[:GiB]", help="plan for these GPUs, as in 8xH100; implies --dry-run")
    hardware("--machine", metavar="FILE", help="plan for the machine in this file; implies --dry-run")
    add("--stack", action="append", default=[], metavar="NAME=VERSION,...", help="plan for these releases")
    add("--html", metavar="FILE", help="also write the plan as a web page")
    add("--save-recipe", metavar="FILE", help="write the recipe that runs, corrections included")
    add("--resume", action="store_true", help="go on from the last complete checkpoint in output_dir")
    add("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit")
    return parser


def own_flags() -> dict[str, argparse.Action]:
    """Our flags, by their spelling."""
    return dict(build_parser()._option_string_actions)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    """Raises InputError for a bad command line, and SystemExit once it has answered --help or --version."""
    line = _CommandLine(argv)
    options = vars(build_parser().parse_args(line.ours))
    _require_honoured(line.subcommand, line.ours)
    options["ignore"] = tuple(code for codes in options["ignore"] for code in codes.split(",") if code)
    options["stack"] = _parse_stack(options["stack"])
    options["dry_run"] |= options["rehearse"] or options["gpus"] is not None or options["machine"] is not None
    arguments = Arguments(line.subcommand, **options)
    if arguments.trial and (arguments.dry_run or arguments.inspect):
        help = "Leave out --dry-run, --inspect, --rehearse, --gpus and --machine."
        raise _bad_usage("--trial runs on this machine's devices", help)
    if arguments.inspect and not arguments.dry_run:
        raise _bad_usage("--inspect stops before training, so it needs --dry-run", "Write --dry-run --inspect.")
    if arguments.inspect and arguments.rehearse:
        raise _bad_usage("--rehearse does all that --inspect does", "Leave --inspect out.")
    if arguments.completions is not None and not arguments.rehearse:
        raise _bad_usage("--completions is for a rehearsal", "Add --rehearse.")
    if line.subcommand in ("launch", "fit"):
        return replace(arguments, request=replace(line.request(), argv=tuple(argv)))
    if line.subcommand == "init":
        return replace(arguments, request=line.init_request())
    if line.subcommand == "status":
        return replace(arguments, folder=next(iter(line.operands("[FOLDER]")), None))
    if line.subcommand == "explain":
        return replace(arguments, log=line.operands("LOG")[0])
    if line.subcommand == "completion":
        (shell,) = line.operands("SHELL")
        if shell not in SHELLS:
            raise _bad_usage(f"there is no completion for {shell}", f"Choose one of {', '.join(SHELLS)}.")
        return replace(arguments, shell=shell)
    line.operands()
    return arguments


def _require_honoured(subcommand: Subcommand, argv: Sequence[str]) -> None:
    for spelling in (argument.partition("=")[0] for argument in argv):
        if subcommand != "launch" and spelling not in _FLAGS_OF[subcommand]:
            raise _bad_usage(f"{subcommand} does not take {spelling}", f"It takes {', '.join(_FLAGS_OF[subcommand])}.")


def wants_json(argv: Sequence[str]) -> bool:
    """Whether to report as JSON, for a command line that could not be parsed."""
    return "--json" in (argv[: argv.index("--")] if "--" in argv else argv)


class _CommandLine:
    """Sorts the arguments of a command line by whom they are for."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.subcommand: Subcommand = "launch"
        self.ours: list[str] = []
        self._own = {name_of(spelling): (spelling, action.nargs == 0) for spelling, action in own_flags().items()}
        self._others: list[Flag] = []
        self._operands: list[str] = []
        self._script: Sequence[str] = ()  # and its arguments
        self._command: Sequence[str] | None = None
        rest: Sequence[str] = argv
        while rest:
            rest = rest[self._take(rest) :]

    def _take(self, argv: Sequence[str]) -> int:
        """Sort the first argument, and say how many went with it."""
        argument = argv[0]
        if argument == "--":
            self._command = argv[1:]
            return len(argv)
        if is_flag(argument):
            return self._take_ours(argv) if name_of(argument) in self._own else self._take_other(argv)
        if self.subcommand == "launch" and not self._operands and argument in SUBCOMMANDS:
            self.subcommand = SUBCOMMANDS[SUBCOMMANDS.index(argument)]
        elif self.subcommand not in ("launch", "fit") or self._operands or _is_recipe(argument):
            self._operands.append(argument)
        else:
            self._script = argv
            return len(argv)
        return 1

    def _take_ours(self, argv: Sequence[str]) -> int:
        spelling, is_switch = self._own[name_of(argv[0])]
        flag = take_flag(argv, is_switch=is_switch)
        self.ours.append(spelling if flag.value is None else f"{spelling}={flag.value}")
        return len(flag.argv)

    def _take_other(self, argv: Sequence[str]) -> int:
        name = name_of(argv[0])
        for own, (spelling, _) in self._own.items():
            if name.replace("_", "").lower() == own.replace("_", "") and len(own) > 1:  # --dryrun must not launch
                raise _bad_usage(f"unknown flag {argv[0]}", f"Did you mean {spelling}?")
        is_accelerates = name in _BESIDE_A_RECIPE or (not self._operands and ACCELERATE.knows(name))
        if is_accelerates or "=" in argv[0] or "." in name or name == "accelerate_config":
            flag = take_flag(argv, is_switch=name in ACCELERATE.switches)
        else:
            length = 1
            while length < len(argv) and not self._ends_values(argv[length]):
                length += 1
            flag = Flag(tuple(argv[:length]))
        self._others.append(flag)
        return len(flag.argv)

    def _ends_values(self, argument: str) -> bool:
        names_the_job = not self._operands and (_is_recipe(argument) or argument.endswith(".py"))
        return argument == "--" or is_flag(argument) or names_the_job

    def operands(self, *names: str) -> list[str]:
        if self._others:
            raise self._unknown(self._others[0])
        required = [name for name in names if not name.startswith("[")]
        if not len(required) <= len(self._operands) <= len(names) or self._command is not None:
            usage = " ".join(["grpo-launch", self.subcommand, *names])
            raise _bad_usage(f"{self.subcommand} takes {names[0] if names else 'no argument'}", f"Write {usage}.")
        return self._operands

    def request(self) -> Request:
        if self._operands:
            return self._recipe_request()
        overrides = tuple(flag for flag in self._others if flag.name.startswith("launch."))
        flags = [flag for flag in self._others if flag not in overrides]
        for flag in flags:
            if self._command is not None or not ACCELERATE.knows(flag.name):
                raise self._unknown(flag)
        if self._command is not None:
            return Request(None, overrides, parse_command(self._command))
        if not self._script:
            raise _bad_usage(
                "there is no recipe, script or command to launch", f"Try grpo-launch recipe.yaml. {_SEE_HELP}"
            )
        argv = [*(argument for flag in flags for argument in flag.argv), *self._script]
        return Request(None, overrides, parse_launcher(Launcher.ACCELERATE, (), argv))

    def init_request(self) -> Request:
        if len(self._operands) != 2 or self._command is not None:
            raise _bad_usage(
                "init takes a model and a dataset", "Write grpo-launch init MODEL DATASET [--KEY VALUE ...]."
            )
        model, dataset = self._operands
        return Request({"model_name_or_path": model, "dataset_name": dataset}, tuple(self._others))

    def _recipe_request(self) -> Request:
        recipe, *extra = self._operands
        if extra or self._command is not None:
            help = "Give one recipe. A flag's value that ends in .yaml is written --KEY=VALUE before the recipe."
            raise _bad_usage(f"{extra[0] if extra else 'a command after --'} cannot be given beside {recipe}", help)
        flags = tuple(flag for flag in self._others if flag.name in _BESIDE_A_RECIPE)
        # `--config RECIPE`, from habit, names the recipe too.
        overrides = tuple(flag for flag in self._others if flag not in flags and flag.argv != ("--config",))
        return Request(recipe, overrides, LaunchCommand(flags=flags))

    def _unknown(self, flag: Flag) -> InputError:
        spelling = flag.argv[0].partition("=")[0]
        known = [own for own, _ in self._own.values()]
        if self._command is not None:
            otherwise = "The launcher's and the script's flags go after --, inside the command."
        elif self._script:
            known += [f"--{name}" for name in sorted(ACCELERATE.switches | ACCELERATE.options)]
            otherwise = "Flags before the script are ours or accelerate's. The script's own go after it."
        else:
            otherwise = _SEE_HELP
        return _bad_usage(f"unknown flag {spelling}", did_you_mean(spelling, known, otherwise))


def _is_recipe(argument: str) -> bool:
    return argument.lower().endswith(_RECIPE_SUFFIXES)


def _parse_stack(texts: Sequence[str]) -> dict[str, str]:
    versions = {}
    for entry in (entry for text in texts for entry in text.split(",")):
        name, _, version = (part.strip() for part in entry.replace("==", "=").partition("="))
        if not name or not version:
            raise _bad_usage(f"--stack cannot read {entry!r}", "Write it as in --stack trl=0.18.2,vllm=0.8.5.")
        versions[name.lower()] = version
    return versions


def _bad_usage(message: str, help: str = _SEE_HELP) -> InputError:
    return InputError(message, help=help, place=COMMAND_LINE)
