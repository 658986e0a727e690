import socket
import subprocess
import sys

import pytest

from grpo_launch.system.builds import installed_builds
from grpo_launch.system.host import cgroup_limit_bytes, this_host
from grpo_launch.system.packages import installed_packages
from grpo_launch.system.ports import LOOPBACK, is_free, listening_ports
from tests.ports import free_port


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "64\n", "slurm/job/step/memory.max": "max\n"}, 64),
        ("0::/", {"memory.max": "max\n"}, None),
        ("5:cpu:/x\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "32\n"}, 32),
        ("", {}, None),
    ],
)
def test_the_lowest_cgroup_limit_above_the_process_counts(tmp_path, membership, files, limit):
    for name, text in files.items():
        write(tmp_path / "mount" / name, text)
    assert cgroup_limit_bytes(write(tmp_path / "cgroup", membership), tmp_path / "mount") == limit


def test_the_output_folder_is_judged_without_creating_it(tmp_path):
    host = this_host(tmp_path / "runs" / "first")
    assert (host.output_problem, list(tmp_path.iterdir())) == (None, [])
    assert host.disk_free_bytes > 0
    assert "is not a folder" in this_host(write(tmp_path / "file") / "run").output_problem


def test_the_toolkit_is_the_one_that_cuda_home_names(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert (this_host(None).toolchain.cxx, this_host(None).toolchain.nvcc) == (None, None)
    write(tmp_path / "bin/nvcc").chmod(0o755)
    write(tmp_path / "targets/x86_64-linux/include/cuda.h", "#define CUDA_VERSION 12040\n")
    assert this_host(None).toolchain.nvcc_cuda == (12, 4)


def test_a_port_with_a_listener_is_not_free():
    with socket.create_server((LOOPBACK, port := free_port())):
        assert port in listening_ports()
        assert not is_free(port)
    assert is_free(port)
    assert not is_free(2**16)


def test_the_copy_that_python_would_import_counts(tmp_path, monkeypatch):
    write(tmp_path / "first/trl.egg-info/PKG-INFO", "Name: trl\nVersion: 0.16.0.dev0\n")
    for name, version in (("trl", "1.20.0"), ("Flash_Attn", "2.8.3")):
        write(tmp_path / f"second/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "second/~orch-2.1.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / name) for name in ("absent", "first", "second")])
    assert installed_packages() == {"trl": "0.16.0.dev0", "flash-attn": "2.8.3"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Holds a torch that must not be imported."""
    write(tmp_path / "torch/__init__.py", "raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("source", "device", "cuda"),
    [
        ("cuda: Optional[str] = '12.8'\nhip: Optional[str] = None", "cuda", (12, 8)),
        ("cuda: Optional[str] = None\nhip: Optional[str] = None", "cpu", None),
        ("cuda = None\nhip = '6.4.4'", "rocm", None),
    ],
)
def test_torchs_build_is_read_from_its_files(site, source, device, cuda):
    write(site / "torch/version.py", source)
    builds = installed_builds({"torch": "2.8.0", "vllm": "0.10.2+cpu"})
    assert (builds.torch_device, builds.torch_cuda, builds.vllm_is_cpu) == (device, cuda, True)


@pytest.mark.parametrize(
    ("defined", "missing"), [("_ZN3c105ErrorC2Ev", None), ("_ZN3c105ErrorC2Ei", "_ZN3c105ErrorC2Ev")]
)
def test_flash_attns_symbols_are_looked_up_in_torch(site, defined, missing):
    uses = "int puts(const char *); void _ZN3c105ErrorC2Ev(void); void f(void) { puts(0); _ZN3c105ErrorC2Ev(); }"
    for name, source in {"torch/lib/libc10.so": f"void {defined}(void) {{}}", "flash_attn_2_cuda.so": uses}.items():
        command = ["cc", "-shared", "-fPIC", "-w", "-x", "c", "-", "-o", write(site / name)]
        subprocess.run(command, input=source, text=True, check=True)
    assert installed_builds({"flash-attn": "2.8.3"}).flash_attn_missing_symbol == missing
