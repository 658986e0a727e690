"""The launcher as users get it: installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cpu_stack import tiny
from tests.cpu_stack.workspace import ON_STAND_INS

pytestmark = pytest.mark.network

CHECKOUT = Path(__file__).parents[2]
PACKAGED = ("launcher", "configs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that changes not yet committed are tested."""
    folder = tmp_path_factory.mktemp("repository")
    for source in filter(Path.exists, map(CHECKOUT.joinpath, PACKAGED)):
        if source.is_dir():  # without bytecode, which the tests that run beside this one are writing
            shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], check=True)
    return folder


def install(workspace, *requirement):
    """Install into a new environment in the workspace, and return its bin folder."""
    venv.create(workspace.folder / "environment", symlinks=True)
    programs = workspace.folder / "environment/bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirement], check=True)
    return programs


def lend_the_training_stack(workspace, programs):
    # As a plain path, which leaves out the link by which that environment finds the checkout.
    workspace.env["PYTHONPATH"] += os.pathsep + sysconfig.get_path("purelib")
    found = workspace.run(programs / "python", "-c", "import grpo_launch; print(grpo_launch.__file__)").check()
    assert Path(found.stdout.strip()).is_relative_to(programs.parent)


def plan_for_eight_gpus(workspace, programs):
    workspace.write_recipe("large.yaml", use_vllm=True, vllm_mode="colocate", launch={"strategy": "zero3"})
    return json.loads(
        workspace.run(programs / "grpo-launch", "large.yaml", "--gpus", "8xH100", "--json").check().stdout
    )


def test_a_wheel_plans_without_torch_and_trains_with_it(repository, workspace):
    subprocess.run([sys.executable, "-m", "build", "--outdir", workspace.folder / "dist", repository], check=True)
    programs = install(workspace, *workspace.folder.glob("dist/*.whl"))

    assert "No module named 'torch'" in workspace.run(programs / "python", "-c", "import torch").stderr
    assert len(plan_for_eight_gpus(workspace, programs)["gpus"]) == 8
    (configs,) = programs.parent.glob("lib/*/site-packages/grpo_launch/configs")
    assert {path.name for path in configs.iterdir()} == {path.name for path in CHECKOUT.glob("configs/*")}

    lend_the_training_stack(workspace, programs)
    workspace.write_recipe(launch={"num_processes": 1})
    workspace.run(programs / "grpo-launch", *ON_STAND_INS, "recipe.yaml").check()
    assert workspace.weight_change() > 1e-3


@pytest.mark.slow
def test_a_git_url_plans_and_trains_two_ranks_on_a_machine_without_gpus(repository, make_workspace):
    workspace = make_workspace(gpus=0)
    programs = install(workspace, "--no-deps", f"git+{repository.as_uri()}")
    lend_the_training_stack(workspace, programs)

    assert len(plan_for_eight_gpus(workspace, programs)["gpus"]) == 8

    workspace.write_recipe(use_cpu=True, launch={"num_processes": 2})
    run = workspace.run(programs / "grpo-launch", "recipe.yaml").check()
    assert run.steps[0]["num_tokens"] > 4 * (tiny.PROMPT_TOKENS + 8)  # more than one rank's batch
    assert workspace.weight_change() > 1e-3
