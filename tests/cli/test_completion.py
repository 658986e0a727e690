"""Each script in its own shell."""

import os
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.planning import run_cli

# As bash calls it: with the words so far, then the command, the current word and the one before.
BASH = """source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
_grpo_launch "$1" "${@: -1}" "${@: -2:1}"; printf '%s\\n' "${COMPREPLY[@]}" """
# zsh completes only on a terminal, so it is given one. The line is printed once Tab has completed it.
ZSH = """zmodload zsh/zpty; zpty shell zsh -fi
zpty -w shell 'autoload compinit; compinit -uD; source ./script; grpo-launch() { print -l -- $@ > completed; exit }'
zpty -w shell "$*"$'\\t'; while zpty -r shell line; do :; done; cat completed"""


@cache
def script(shell):
    return run_cli(Path.cwd(), "completion", shell, "--stack", "trl=1.20.0").stdout


@pytest.fixture(params=["bash", "zsh", "fish"])
def complete(request, tmp_path):
    shell = request.param
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "script").write_text(script(shell))
    (tmp_path / "my recipe.yaml").touch()

    def complete(line):
        argv = ["grpo-launch", *line.split()]
        argv = {
            "bash": [BASH, "bash", *argv],
            "zsh": [ZSH, "zsh", *argv],
            "fish": [f"source ./script; complete -C {shlex.quote(' '.join(argv))}"],
        }[shell]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "xterm"}
        done = subprocess.run([shell, "-c", *argv], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
        assert not done.stderr
        offered = [each.partition("\t")[0] for each in done.stdout.splitlines()]
        return offered[-1:] if shell == "zsh" else offered

    return complete


def test_subcommands_files_flags_and_values_are_completed(complete):
    expected = {
        "doc": "doctor",
        "my": "my recipe.yaml",
        "completion z": "zsh",
        "r.yaml --dry": "--dry-run",
        "r.yaml --fix sa": "safe",
        "r.yaml --gpus 8xH10": "8xH100",
        "r.yaml --ignore out-of-m": "out-of-memory",
        "r.yaml --max_completion_l": "--max_completion_length",
        "r.yaml --vllm_mode c": "colocate",
        "r.yaml --launch.strategy f": "fsdp2",
    }
    for line, word in expected.items():
        assert word in complete(line), line
