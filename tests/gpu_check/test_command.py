"""`make gpu-check` as a user runs it, on the stand-ins."""

import os
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest

import grpo_launch
from grpo_launch.models import model_from_config
from scripts.gpu_check.__main__ import CASES, recipe_for
from scripts.gpu_check.shapes import SHAPES, write_description
from tests.fake_nvml import FakeGpu, fake_nvml_environment
from tests.model_configs import make_model

CHECKOUT = Path(__file__).parents[2]
MAKE = ("make", "--no-print-directory", "--directory", str(CHECKOUT), "gpu-check")


def check(folder, gpus, *arguments):
    env = {**os.environ, **fake_nvml_environment(folder, gpus), "PYTHONPATH": str(CHECKOUT / "scripts")}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    argv = [sys.executable, "-m", "gpu_check", *arguments]
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)


def test_no_gpu_is_said_plainly(tmp_path):
    done = check(tmp_path, [])
    assert (done.returncode, done.stderr) == (2, "No NVIDIA GPU was found, so nothing was measured.\n")
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "tiny"])
def test_a_shape_has_the_published_model_s_parameters(name):
    written = sum(map(prod, SHAPES[name].tensors.values()))
    assert written == model_from_config(name, SHAPES[name].config).parameters == make_model(name).parameters


def test_every_case_is_planned_as_it_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shape = SHAPES["qwen2.5-0.5b"]
    write_description(shape, Path(shape.name))
    Path("rewards.py").write_text("def by_position(completions, **columns): ...")
    for case in CASES:
        plan = grpo_launch.plan(recipe_for(case, shape), gpus="2xH100", stack={"trl": "1.20.0"}, fix="none")
        assert plan.verdict == "ready", plan


@pytest.mark.parametrize("has_torch", [True, False])
def test_make_installs_only_if_no_python_has_torch(tmp_path, has_torch):
    pythons = dict.fromkeys(["python3", "python3.11", "python3.12", "python3.13"], f"exit {int(not has_torch)}")
    for name, script in {**pythons, "nvidia-smi": "echo GPU 0: L4"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*MAKE, "--dry-run", f"GPU={tmp_path}/gpu"], env=env, capture_output=True, text=True)
    assert ("pip install" in done.stdout) != has_torch
    assert f'"{"python3" if has_torch else tmp_path / "gpu/bin/python"}" -m gpu_check' in done.stdout


def test_a_case_that_is_refused_is_named_and_fails_the_check(tmp_path):
    done = check(tmp_path, [FakeGpu()], "--model", "tiny", "--only", "server")
    assert (done.returncode, "error[no-gpu-for-engine]" in done.stdout) == (1, True)
    assert "Refused or failed: server." in done.stdout
