"""The Makefile's handling of what users type, with environments that are already set up and only echo."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
AWKWARD = """my "best" run's $HOME $(shell touch made) `touch made`; #1 *.yaml"""


@pytest.fixture
def make(tmp_path):
    def write_program(path, script):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    for name in ("Makefile", "pyproject.toml", "tests/requirements/stack.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(CHECKOUT / name, tmp_path / name)
    for name, stamp in [("plain", ".dev"), ("stack", ".train"), ("gpu", ".gpu")]:
        write_program(tmp_path / ".venvs" / name / "bin/grpo-launch", f'printf "%s\\n" {name} "$@"')
        for each in (".created", stamp):
            (tmp_path / ".venvs" / name / each).touch()

    def make(*arguments, gpus=""):
        write_program(tmp_path / "bin/nvidia-smi", f"echo '{gpus}'")
        env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}  # nothing of an outer make
        return subprocess.run(["make", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    return make


@pytest.mark.parametrize("target", ["plan", "launch"])
def test_a_recipe_s_path_stays_text(make, tmp_path, target):
    assert make(target, f"RECIPE={AWKWARD}").stdout.splitlines()[1] == AWKWARD
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("target", ["plan", "launch"])
def test_no_recipe_gets_an_example(make, target):
    done = make(target)
    assert done.returncode != 0
    assert "RECIPE=recipes/" in done.stderr


@pytest.mark.parametrize("target", ["plan", "launch"])
@pytest.mark.parametrize(("gpus", "environment"), [("No devices were found", "stack"), ("GPU 0: NVIDIA L4", "gpu")])
def test_plan_and_launch_use_the_environment_for_this_machine(make, target, gpus, environment):
    assert make(target, "RECIPE=r.yaml", gpus=gpus).stdout.splitlines()[0] == environment


def test_a_plan_needs_no_training_stack(make, tmp_path):
    shutil.rmtree(tmp_path / ".venvs/stack")
    done = make("plan", "RECIPE=r.yaml", "GPUS=2xL4", "ARGS=--fix none")
    assert done.stdout.split() == ["plain", "r.yaml", "--dry-run", "--gpus", "2xL4", "--fix", "none"]


def test_only_ci_and_an_explicit_target_install_a_browser():
    def commands(*targets):
        dry_run = ["make", "--dry-run", "--always-make", *targets]
        return subprocess.run(dry_run, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout

    assert "pytest" in commands("test")
    assert "get-browser" not in commands("test")
    of_ci = (CHECKOUT / ".ci/run").read_text().partition("exec make")[2].split()
    assert commands(*of_ci).index("get-browser") < commands(*of_ci).index("bin/pytest")
