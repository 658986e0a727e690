from dataclasses import replace

import pytest

from grpo_launch.facts.machine import Builds, Driver, Toolchain
from grpo_launch.findings import Severity
from tests.machines import facts_on, found, with_host
from tests.planning import make_facts, stack_of

OFFLOAD = {"strategy": "zero2", "offload": "optimizer"}
OLD_DEEPSPEED = stack_of(deepspeed="0.18.6")


def test_a_cpu_build_of_torch_is_refused_unless_the_cpu_is_meant():
    facts = facts_on(builds=Builds("cpu"))
    assert found("cpu-build", facts).blocks
    assert not found("cpu-build", facts, use_cpu=True, use_vllm=False)


@pytest.mark.parametrize(
    "fields", [{"builds": Builds("cuda", (13, 0), vllm_is_cpu=True)}, {"env": {"VLLM_TARGET_DEVICE": "cpu"}}]
)
def test_vllm_on_the_cpu_is_refused_where_it_generates(fields):
    assert found("cpu-build", facts_on(**fields)).blocks
    assert not found("cpu-build", facts_on(**fields), use_vllm=False)


def test_the_driver_must_run_torchs_major_release_of_cuda():
    driver = Driver("550.54.15", (12, 4))
    assert found("driver-too-old", facts_on(driver=driver)).blocks
    assert not found("driver-too-old", facts_on(driver=driver, builds=Builds("cuda", (12, 8))))
    assert not found("driver-too-old", facts_on(driver=replace(driver, has_compatibility_package=True))).blocks


@pytest.mark.parametrize(
    ("gpu", "cuda", "runs"),
    [("B200", (12, 6), False), ("RTX5090", (12, 8), True), ("V100-32GB", (13, 0), False), ("V100-32GB", (12, 6), True)],
)
def test_the_build_must_hold_kernels_for_the_gpu(gpu, cuda, runs):
    assert (found("gpu-not-in-build", facts_on(f"1x{gpu}", builds=Builds("cuda", cuda))) is None) == runs


def test_releases_from_before_blackwell_warn_on_a_described_one():
    finding = found("gpu-not-in-build", make_facts(gpus="1xB200"), stack_of(trl="0.18.2", vllm="0.8.5"))
    assert finding.severity is Severity.WARNING
    assert not found("gpu-not-in-build", make_facts(gpus="1xB200"))


def test_offload_needs_a_compiler_unless_its_optimizer_was_built():
    assert found("offload-compiler", with_host(toolchain=Toolchain()), launch=OFFLOAD).blocks
    assert not found("offload-compiler", with_host(toolchain=Toolchain()), launch={"strategy": "zero2"})
    assert not found("offload-compiler", with_host(toolchain=Toolchain(has_prebuilt_cpu_adam=True)), launch=OFFLOAD)


def test_older_deepspeed_needs_the_cuda_toolkit_of_torchs_major_release():
    missing, other = (with_host(toolchain=Toolchain("c++", *nvcc)) for nvcc in ((), ("nvcc", (12, 4))))
    assert found("offload-compiler", missing, OLD_DEEPSPEED, launch={"strategy": "zero2"}).blocks
    assert found("offload-compiler", other, OLD_DEEPSPEED, launch=OFFLOAD).blocks
    assert not found("offload-compiler", other, OLD_DEEPSPEED, launch=OFFLOAD, env={"DS_SKIP_CUDA_CHECK": 1})
    assert not found("offload-compiler", missing, launch=OFFLOAD)
