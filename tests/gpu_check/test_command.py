"""`make gpu-check` as a user runs it, on the stand-ins."""

import getpass
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.gpu_check.cases import PLANNER
from scripts.gpu_check.shapes import TINY
from tests.fake_nvml import FakeGpu, fake_nvml_environment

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


def test_measuring_nothing_is_no_success(tmp_path):
    assert check(tmp_path, [FakeGpu()], "--seconds", "0").returncode == 1
    report = json.loads((tmp_path / "outputs/gpu-check.json").read_text())
    assert {case["status"] for case in report["cases"]} == {"skipped"}


def test_it_starts_without_the_launcher_s_dependencies():
    code = f"import sys; sys.modules.update(dict.fromkeys({PLANNER})); from scripts.gpu_check.__main__ import *\n"
    code += "gpus, machine = survey(); print(machine, all_cases(gpus, machine)[0].prepare(None).argv[-1])"
    done = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.stdout == "None training\n", done.stderr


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


@pytest.fixture(scope="module")
def colocated(make_workspace):
    """One real run stands for the training cases: they differ only in their recipes' keys."""
    workspace = make_workspace(gpus=1, vllm=True)
    output = workspace.folder / "report.json"
    arguments = f"--tiny --ignore cpu-build --only nccl colocate --case-seconds 450 --output {output}"
    run = workspace.run(*MAKE, f"PYTHON={sys.executable}", f"ARGS={arguments}").check()
    return run, output.read_text()


def test_the_real_trainer_and_engine_run_at_full_length_and_are_set_beside_the_plan(colocated):
    run, text = colocated
    skipped, case = json.loads(text)["cases"]
    assert (skipped["reason"], case["status"]) == ("needs 2 GPUs", "measured")
    figures = {figure["name"]: figure for figure in case["figures"]}
    assert figures["completion"]["measured"] == TINY.completion_tokens
    token_bytes = TINY.layers * 2 * TINY.hidden * 2  # keys and values, in bfloat16
    assert figures["vLLM KV pool"]["measured"] == 2**30 // token_bytes  # the stand-ins' pool is 1 GiB
    assert figures["vLLM weights"]["measured"] is not None
    assert figures["GPU peak"]["planned"] == max(
        sum(use.values()) for use in case["setting"]["planned_phases"].values()
    )
    assert re.search(r"GPU peak +[\d.]+ GiB +not measured", run.stdout)  # the stand-in GPU stays idle


def test_the_report_does_not_tell_whose_machine_it_is(colocated):
    _, text = colocated
    assert json.loads(text)["machine"]["gpus"][0]["name"] == FakeGpu().name
    for private in ('"/', "GPU-", f'"{socket.gethostname()}"', f'"{getpass.getuser()}"'):
        assert private not in text
