import json
import os
import subprocess
import sys

import pytest

from grpo_launch.errors import InputError
from grpo_launch.facts.machine import Gpu
from grpo_launch.gather import Target, gather_machine
from grpo_launch.system.gpu_catalog import GPU_MODELS, find_gpu_model
from grpo_launch.system.machine import described_machine, read_machine_file
from grpo_launch.system.nvml import Device
from grpo_launch.system.visible_devices import visible_gpus
from grpo_launch.units import GIB, MIB
from tests.builders import make_job
from tests.fake_nvml import GPU_IS_LOST, LIBRARY_VERSION_MISMATCH, FakeGpu, fake_nvml_environment, gpu_uuid

PROBE = """
import dataclasses, json, sys
from grpo_launch.system import machine, nvml
with nvml.held_open():
    use = {"by_gpu": nvml.used_bytes_by_gpu(), "by_process": nvml.used_bytes_by_process()}
found = dataclasses.asdict(machine.this_machine())
print(json.dumps({**found, **use, "modules": list(sys.modules)}, default=sorted))
"""


def probed(folder, gpus, env=None, **driver):
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env = {**inherited, **fake_nvml_environment(folder, gpus, **driver), **(env or {})}
    return json.loads(subprocess.run([sys.executable, "-c", PROBE], env=env, capture_output=True, check=True).stdout)


def test_gpus_are_measured_as_torch_would_without_importing_it(tmp_path):
    gpus = [FakeGpu(), FakeGpu(status=GPU_IS_LOST), FakeGpu(used_mib=3000, pid=77)]
    env = {"CUDA_VISIBLE_DEVICES": f"{gpu_uuid(tmp_path, 2)[:12]},0", "HF_TOKEN": "hf_secret"}
    machine = probed(tmp_path, gpus, env)
    busy, idle = machine["gpus"]
    assert (busy["index"], idle["index"], idle["compute_capability"]) == (2, 0, [9, 0])
    assert idle["total_bytes"] / GIB == pytest.approx(79.19, abs=0.01)
    assert busy["total_bytes"] - busy["free_bytes"] == 3000 * MIB
    assert machine["by_gpu"] == {"0": 0, "2": 3000 * MIB}
    assert machine["by_process"]["2"] == {"77": 3000 * MIB}
    assert (machine["driver"]["cuda"], machine["driver"]["problem"][:5]) == ([13, 0], "GPU 1")
    assert "HF_TOKEN" not in machine["env"]
    assert not {"torch", "vllm", "trl", "deepspeed"} & set(machine["modules"])


def test_a_driver_that_does_not_start_means_no_gpus_and_says_why(tmp_path):
    machine = probed(tmp_path, [FakeGpu()], status=LIBRARY_VERSION_MISMATCH)
    assert (machine["gpus"], machine["by_gpu"]) == ([], {})
    assert "mismatch" in machine["driver"]["problem"]


def test_an_old_driver_and_a_gpu_that_shares_the_hosts_memory(tmp_path):
    machine = probed(tmp_path, [FakeGpu(), FakeGpu("NVIDIA GB10", total_mib=0)], driver="470.82", cuda=(11, 4))
    assert [gpu["total_bytes"] for gpu in machine["gpus"]] == [81559 * MIB, machine["host"]["memory_bytes"]]


def test_a_mig_slice_has_its_own_size(tmp_path):
    slices = (FakeGpu("H100 MIG 3g.40gb", 40192, 0), FakeGpu("H100 MIG 1g.10gb", 9984, 0))
    [gpu] = probed(tmp_path, [FakeGpu(slices=slices)], {"CUDA_VISIBLE_DEVICES": gpu_uuid(tmp_path, 0, 1)})["gpus"]
    assert (gpu["total_bytes"], gpu["is_mig"], gpu["needs_uuid"]) == (9984 * MIB, True, True)


def gpu(index, uuid, **fields):
    return Gpu(index, "H100", GIB, GIB, uuid, **fields)


DEVICES = [
    Device(gpu(0, "GPU-aa11")),
    Device(gpu(1, "GPU-aa22")),
    Device(gpu(2, "GPU-bb33")),
    Device(gpu(3, "GPU-cc44"), (gpu(3, "MIG-d1", is_mig=True), gpu(3, "MIG-d2", is_mig=True))),
]


@pytest.mark.parametrize(
    ("variable", "ids", "has_problem"),
    [
        (None, "0 1 2", False),
        ("2,0", "2 0", False),
        (" 1, 2,", "1 2", False),
        ("1gpu,2", "1 2", False),
        ("GPU-b,GPU-aa11", "2 0", False),
        ("3", "3", False),
        ("MIG-d2,MIG-d1", "MIG-d2", False),
        ("", "", True),
        ("-1", "", True),
        ("0,9,1", "0", True),
        ("0,-1,1", "0", True),
        ("1,1", "", True),
        ("GPU-aa", "", True),
        ("all", "", True),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(variable, ids, has_problem):
    visible = visible_gpus(DEVICES, variable)
    assert (" ".join(each.cuda_id for each in visible.gpus), bool(visible.problem)) == (ids, has_problem)


def test_every_gpu_is_found_by_its_own_name():
    assert [find_gpu_model(gpu.name) for gpu in GPU_MODELS] == list(GPU_MODELS)


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("2xh100", "H100"),
        ("2 X NVIDIA H100 80GB HBM3", "H100"),
        ("2xNVIDIA H100 NVL", "H100-NVL"),
        ("2xNVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("2xNVIDIA A100 80GB PCIe", "A100-80GB"),
        ("2xa100_80g", "A100-80GB"),
        ("2xNVIDIA GeForce RTX 4090", "RTX4090"),
        ("2x3090", "RTX3090"),
        ("2xNVIDIA RTX A6000", "A6000"),
        ("2xTesla V100-SXM2-32GB", "V100-32GB"),
        ("2xNVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000"),
    ],
)
def test_gpus_are_known_in_any_spelling(flag, name):
    first, second = described_machine(flag).gpus
    assert (first.name, second.index, second.free_bytes) == (name, 1, first.total_bytes)


def test_a_size_sets_the_total_of_any_gpu():
    known, unknown = (described_machine(flag).gpus[0] for flag in ("1xA100:39.5", "1xNovel:48GiB"))
    assert (known.total_bytes, known.compute_capability) == (39.5 * GIB, (8, 0))
    assert known.speed == described_machine("1xA100-40GB").gpus[0].speed
    assert (unknown.total_bytes, unknown.compute_capability) == (48 * GIB, None)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("8xH1000", "Did you mean H100"),
        ("8xA100", "A100-40GB or A100-80GB"),
        ("8xbanana", "Known GPUs include"),
        ("L4", "--gpus 1xL4"),
        ("0xH100", "a count from 1"),
        ("8xH100:", "not the size"),
        ("8xH100:nan", "not the size"),
        ("8xH100:81559", "in GiB"),
    ],
)
def test_a_bad_flag_says_what_to_write(flag, said):
    with pytest.raises(InputError, match=said):
        described_machine(flag)


def machine_file(folder, document, encoding="utf-8"):
    path = folder / "machine.json"
    path.write_text(json.dumps(document, indent=1), encoding=encoding, newline="\r\n")
    return read_machine_file(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_machine_file_needs_only_names(tmp_path, encoding):
    gpus = [{"name": "H100", "free_bytes": 4 * GIB}, {"name": "Novel", "total_bytes": 48 * GIB, "later": 1}]
    machine = machine_file(
        tmp_path, {"gpus": gpus, "packages": {"Flash_Attn": "2.8.3", "torch": "2.8.0+cu128"}}, encoding
    )
    assert [(each.index, each.free_bytes) for each in machine.gpus] == [(0, 4 * GIB), (1, 48 * GIB)]
    assert (machine.packages["flash-attn"], machine.builds.torch_cuda) == ("2.8.3", (12, 8))
    assert (machine.host.memory_bytes, machine.is_here, machine.packages_are_complete) == (None, False, False)


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({}, "gpus: Field required"),
        ({"gpus": ["H100"]}, r"gpus\[0\]: Input should be an object"),
        ({"gpus": [{"name": "H1000"}]}, r"(?s)machine.json:4: .*Did you mean H100"),
        ({"gpus": [{"name": "H100", "total_bytes": 80}]}, "Sizes are in bytes"),
        ({"gpus": [{"name": "H100", "free_bytes": True}]}, "a number is needed"),
        ({"gpus": [{"name": "T4", "free_bytes": 80 * GIB}]}, "more than its total"),
        ({"gpus": [{"name": "T4", "index": 1}, {"name": "T4"}]}, "the index 1"),
        ({"gpus": [], "host": {"memory_bytes": -1}}, "host.memory_bytes"),
        ({"gpus": [], "packages": {"trl": "newest"}}, "is not a version"),
        ({"gpus": [], "format_version": 2}, "Upgrade grpo-launch"),
    ],
)
def test_a_bad_machine_file_names_the_field(tmp_path, document, said):
    with pytest.raises(InputError, match=said):
        machine_file(tmp_path, document)


@pytest.mark.parametrize(("gpus", "is_estimate"), [("2xA40", True), ("2xA40:44.4", False), ("2xH100", False)])
def test_a_total_that_is_an_estimate_is_listed_as_one(gpus, is_estimate):
    assert len(gather_machine(make_job(), Target(gpus=gpus)).skipped) == is_estimate


def test_a_slice_that_a_machine_file_names_by_uuid_is_selected_by_it(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps({"gpus": [{"name": "H100", "uuid": "MIG-1"}]}))
    assert read_machine_file(tmp_path / "m.json").gpus[0].cuda_id == "MIG-1"
