import shlex

import pytest

from grpo_launch.cli.arguments import parse_arguments, wants_json
from grpo_launch.config.launchers import Launcher
from grpo_launch.errors import InputError


def parse(line):
    return parse_arguments(shlex.split(line))


def typed(flags):
    return " ".join(argument for flag in flags for argument in flag.argv)


@pytest.mark.parametrize(
    "line",
    [
        "r.yaml --json --config_file z.yaml --reward_funcs a b --top_k -1 --use_vllm",
        "--config_file z.yaml --reward_funcs a b --json --top_k -1 --use_vllm r.yaml",
        "--reward_funcs a b r.yaml --top_k -1 --config_file z.yaml --use_vllm --json",
    ],
)
def test_flags_stand_anywhere_beside_a_recipe(line):
    arguments = parse(line)
    assert arguments.json
    assert arguments.request.recipe == "r.yaml"
    assert typed(arguments.request.overrides) == "--reward_funcs a b --top_k -1 --use_vllm"
    assert typed(arguments.request.command.flags) == "--config_file z.yaml"


def test_our_flags():
    arguments = parse("r.yml --fix=none --ignore a --ignore b,c --gpus 8xH100 --stack trl=0.18.2,vLLM==0.8.5 --resume")
    assert (arguments.fix, arguments.ignore, arguments.gpus) == ("none", ("a", "b", "c"), "8xH100")
    assert arguments.stack == {"trl": "0.18.2", "vllm": "0.8.5"}
    assert arguments.dry_run
    assert arguments.resume
    assert not parse("r.yml").dry_run


def test_ours_are_never_abbreviated():
    arguments = parse("r.yaml --dry --resume_from_checkpoint x")
    assert not arguments.dry_run
    assert not arguments.resume
    assert typed(arguments.request.overrides) == "--dry --resume_from_checkpoint x"


def test_flags_after_a_script_are_the_scripts():
    arguments = parse("--dry-run --multi_gpu --num-processes 3 train.py --json --config r.yaml -h")
    command = arguments.request.command
    assert arguments.dry_run
    assert not arguments.json
    assert (typed(command.flags), command.target) == ("--multi_gpu --num-processes 3", "train.py")
    assert typed(command.arguments) == "--json --config r.yaml -h"


def test_a_module_is_a_script():
    command = parse("--num_processes=2 -m pkg.train --config r.yaml").request.command
    assert (command.target, command.is_module) == ("pkg.train", True)


@pytest.mark.parametrize(
    ("line", "launcher", "program", "target"),
    [
        ("torchrun --standalone --nproc-per-node=2 t.py -x", Launcher.TORCHRUN, "torchrun", "t.py"),
        (
            "python3.11 -u -m torch.distributed.run t.py",
            Launcher.TORCHRUN,
            "python3.11 -u -m torch.distributed.run",
            "t.py",
        ),
        (
            "uv run --with x /v/bin/deepspeed -i localhost:0 t.py",
            Launcher.DEEPSPEED,
            "uv run --with x /v/bin/deepspeed",
            "t.py",
        ),
        ("env A=1 B=2 accelerate launch -m pkg.t", Launcher.ACCELERATE, "accelerate launch", "pkg.t"),
        ("env -u C python -X dev -m pkg.t", Launcher.PYTHON, "env -u C python -X dev -m", "pkg.t"),
        ("uv run t.py", Launcher.PYTHON, "uv run", "t.py"),
        ("trl grpo --config r.yaml", Launcher.TRL, "trl grpo", None),
        ("bash run.sh torchrun", Launcher.OPAQUE, "bash", None),
        ("python -c 'print(1)'", Launcher.OPAQUE, "python", None),
        ("env -i torchrun t.py", Launcher.OPAQUE, "env", None),
        ("trl sft --config r.yaml", Launcher.OPAQUE, "trl", None),
    ],
)
def test_a_command_is_taken_apart(line, launcher, program, target):
    command = parse(f"--fix none -- {line}").request.command
    assert (command.launcher, " ".join(command.program), command.target) == (launcher, program, target)


def test_subcommands():
    assert parse("explain run.log --json").log == "run.log"
    assert parse("explain -").log == "-"
    assert parse("--json doctor").subcommand == "doctor"
    assert parse("completion zsh").shell == "zsh"
    fit = parse("fit r.yaml --beta 0")
    assert (fit.subcommand, fit.request.recipe) == ("fit", "r.yaml")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "no recipe, script or command"),
        ("r.yaml --fix most", "invalid choice"),
        ("r.yaml --gpus", "--gpus needs a value"),
        ("r.yaml --gpus 1xH100 --machine m.json", "not allowed with"),
        ("r.yaml --stack trl", "trl=0.18.2"),
        ("r.yaml --dryrun", "Did you mean --dry-run"),
        ("r.yaml --inspect", "needs --dry-run"),
        ("r.yaml s.yaml", "Give one recipe"),
        ("--num_proceses 2 train.py", "Did you mean --num_processes"),
        ("--num_processes 2 -- torchrun t.py", "go after --"),
        ("--", "no command follows"),
        ("-- torchrun --nproc_per_node 2", "names no script"),
        ("explain", "explain LOG"),
        ("doctor --jsn", "Did you mean --json"),
        ("completion csh", "bash, zsh, fish"),
    ],
)
def test_a_bad_command_line_names_its_fault(line, says):
    with pytest.raises(InputError, match=says):
        parse(line)


@pytest.mark.parametrize(
    ("flag", "shows"), [("--help", "in place of `accelerate launch`"), ("--version", "grpo-launch ")]
)
def test_help_and_version(flag, shows, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(flag)
    assert shows in capsys.readouterr().out


def test_json_is_wanted_only_before_the_command():
    assert wants_json(["r.yaml", "--json", "--fix"])
    assert not wants_json(["--", "python", "t.py", "--json"])


@pytest.mark.parametrize(
    ("subcommand", "flag"),
    [
        *(("doctor", flag) for flag in ("--stack trl=0.18.2", "--fix safe", "--ignore x", "--resume", "--dry-run")),
        *(("fit r.yaml", flag) for flag in ("--inspect", "--resume", "--html p.html", "--save-recipe s.yaml")),
        ("explain run.log", "--gpus 8xH100"),
        ("schema", "--gpus=8xH100"),
        ("completion bash", "--json"),
    ],
)
def test_a_subcommand_rejects_a_flag_that_it_would_ignore(subcommand, flag):
    name = flag.replace("=", " ").split()[0]
    with pytest.raises(InputError, match=f"{subcommand.split()[0]} does not take {name}\nIt takes --"):
        parse(f"{subcommand} {flag}")
