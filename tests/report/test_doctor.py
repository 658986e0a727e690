import io
import json
import os
from dataclasses import replace

import pytest

from grpo_launch.checks.doctor import machine_findings
from grpo_launch.facts.machine import Builds, Driver, Toolchain
from grpo_launch.report.doctor import doctor_json, print_doctor
from grpo_launch.system.machine import read_machine_file
from grpo_launch.units import MIB
from tests.fake_nvml import FakeGpu, fake_nvml_environment
from tests.machines import HOST, facts_on
from tests.planning import run_cli


def test_a_sound_machine_is_shown_and_passed():
    screen = io.StringIO()
    print_doctor(facts_on("8xH100").machine, screen)
    assert "0-7: H100, 79.1 GiB of 79.1 GiB free, capability 9.0" in screen.getvalue()
    assert "Nothing that is known" in screen.getvalue()


@pytest.mark.parametrize(
    ("gpus", "fields", "code"),
    [
        ((), {"driver": Driver(problem="NVML reports: Driver Not Loaded")}, "not-enough-gpus"),
        ("1xT4", {}, "gpu-too-old"),
        ("1xH100", {"builds": Builds("cpu")}, "cpu-build"),
        ("1xH100", {"driver": Driver("535.1", (12, 2))}, "driver-too-old"),
        ("1xH100", {"packages": {}}, "missing-package"),
        ("2xH100", {"host": replace(HOST, shm_bytes=64 * MIB)}, "shm-too-small"),
        ("1xH100", {"host": replace(HOST, toolchain=Toolchain())}, "offload-compiler"),
    ],
)
def test_faults_are_found_without_a_recipe(gpus, fields, code):
    assert [finding.code for finding in machine_findings(facts_on(gpus, **fields).machine)] == [code]


def test_its_json_is_a_machine_file_that_loses_nothing(tmp_path):
    machine = facts_on("2xL4", env={"NCCL_P2P_DISABLE": "1"}, host=replace(HOST, listening_ports=None)).machine
    (tmp_path / "machine.json").write_text(json.dumps(doctor_json(machine)))
    assert read_machine_file(tmp_path / "machine.json") == machine


def test_the_command_writes_this_machine(tmp_path):
    env = {**os.environ, **fake_nvml_environment(tmp_path, [FakeGpu(), FakeGpu()]), "CUDA_VISIBLE_DEVICES": "1"}
    (tmp_path / "machine.json").write_text(run_cli(tmp_path, "doctor", "--json", env=env).stdout)
    machine = read_machine_file(tmp_path / "machine.json")
    assert [(gpu.index, gpu.name) for gpu in machine.gpus] == [(1, "NVIDIA H100 80GB HBM3")]
    assert machine.host.memory_bytes > 0
