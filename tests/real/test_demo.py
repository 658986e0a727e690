"""What `make demo` runs once it has installed, on the real model and without stand-ins."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.cpu_stack.workspace import TIMEOUT_SECONDS, Run
from tests.planning import cli_json

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.stack
@pytest.mark.network
def test_the_demo_plans_then_trains_on_the_cpu_and_saves(tmp_path):
    shutil.copytree(CHECKOUT / "recipes", tmp_path / "recipes")

    done = subprocess.run(
        [CHECKOUT / "scripts/demo.sh", sysconfig.get_path("scripts")],
        cwd=tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )

    run = Run(done.returncode, done.stdout, done.stderr).check()
    plan, _, training = run.stdout.partition("they run on the CPU")
    assert "vllm_gpu_memory_utilization" in plan
    assert "warning[" not in training
    assert [step["grad_norm"] > 0 for step in run.steps] == [True] * 3
    assert (tmp_path / "outputs/demo/model.safetensors").is_file()
    assert cli_json(tmp_path, "recipes/demo.yaml", "--use_cpu", "true", "--dry-run")["verdict"] == "ready"  # once more
