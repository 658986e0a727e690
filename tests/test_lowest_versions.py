"""The oldest Python and the oldest dependencies that we declare."""

import json
import os
import shutil
import subprocess
import sys
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from tests.builders import make_recipe

pytestmark = pytest.mark.network

CHECKOUT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_3_10():
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for python in filter(None, [shutil.which("python3.10"), *pyenv.glob("versions/3.10.*/bin/python")]):
        if subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:  # a shim may lead nowhere
            return python
    pytest.skip("needs python3.10 on PATH or in pyenv")


def floors(wheel):
    with ZipFile(wheel) as archive:
        metadata = message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))
    required = [Requirement(line) for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    return [f"{each.name}=={bound.version}" for each in required for bound in each.specifier if bound.operator == ">="]


def test_the_wheel_upgrades_nothing_and_plans_with_a_real_tokenizer(tmp_path):
    run(python_3_10(), "-m", "venv", "--without-pip", tmp_path / "environment")
    programs = tmp_path / "environment/bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT)
    [wheel] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-compile", *floors(wheel))
    run(*pip, "install", "--no-compile", "--no-index", wheel)  # with no index, it cannot upgrade anything

    recipe = make_recipe(model_name_or_path=MODEL, dataset_name=str(CHECKOUT / "recipes/data/sums"))
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    files = ["--html", "plan.html", "--save-recipe", "saved.yaml"]
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hub")}
    shown = run(programs / "grpo-launch", "recipe.yaml", "--gpus", "2xL4", *files, cwd=tmp_path, env=env)
    assert "up to 43 + 256 tokens" in shown  # the longest prompt, under the model's chat template
    assert "ready: " in shown
    assert ">ready<" in (tmp_path / "plan.html").read_text()
    assert "num_processes: 2" in (tmp_path / "saved.yaml").read_text()
    assert "launch" in json.loads(run(programs / "grpo-launch", "schema"))["properties"]
    assert "packages" in json.loads(run(programs / "grpo-launch", "doctor", "--json"))
