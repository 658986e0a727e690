from dataclasses import replace

import pytest

from grpo_launch.checks.hardware import broken_peer_to_peer
from grpo_launch.facts.machine import Driver
from grpo_launch.findings import Severity
from grpo_launch.system.machine import described_machine
from tests.machines import facts_on, found, skipped
from tests.planning import plan_of, stack_of

FP16 = {"bf16": False, "fp16": True}
SERVER = {"vllm_mode": "server", **FP16}


def gpus_named(*names):
    return tuple(replace(described_machine(f"1x{name}").gpus[0], index=index) for index, name in enumerate(names))


def mig_slice(**fields):
    return (replace(gpus_named("H100")[0], is_mig=True, uuid="MIG-1", **fields),)


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"attn_implementation": "flash_attention_2"}, "attn_implementation"),
        ({"model_init_kwargs": {"attn_implementation": "flash_attention_2"}}, "model_init_kwargs.attn_implementation"),
        ({"tf32": True}, "tf32"),
    ],
)
def test_what_needs_ampere_is_refused_on_turing(keys, key):
    finding = found("gpu-too-old", facts_on("1xT4"), **FP16, **keys)
    assert (finding.blocks, finding.keys) == (True, (key,))
    assert not found("gpu-too-old", facts_on("1xA10G"), **FP16, **keys)


def test_emulated_bf16_is_a_warning_and_fp16_is_fine():
    assert found("gpu-too-old", facts_on("1xT4")).severity is Severity.WARNING
    assert not found("gpu-too-old", facts_on("1xT4"), **FP16)


def test_only_older_vllm_keeps_a_checkpoints_bf16_on_turing():
    assert found("gpu-too-old", facts_on("2xT4"), stack_of(trl="0.18.2", vllm="0.8.5"), **SERVER).blocks
    assert not found("gpu-too-old", facts_on("2xT4"), **SERVER)
    assert found("gpu-too-old", facts_on("2xT4"), launch={"server": {"dtype": "bfloat16"}}, **SERVER).blocks


def test_float16_is_a_warning_for_the_trainer_and_an_error_for_vllm_where_the_family_overflows():
    gemma, half = facts_on("2xT4", "gemma-3-1b"), {"server": {"dtype": "half"}}
    assert found("float16-overflows", gemma, **FP16).severity is Severity.WARNING
    assert not found("float16-overflows", gemma, bf16=False, dtype="float32")
    assert found("float16-overflows", gemma, vllm_mode="server", bf16=False, launch=half).blocks
    assert not found("float16-overflows", facts_on("2xT4"), launch=half, **SERVER)


def test_without_bf16_vllm_loads_such_a_family_in_float32():
    t4, l4 = (plan_of(facts_on(gpu, "gemma-3-1b"), fix="none").budget.engine for gpu in ("1xT4", "1xL4"))
    assert t4.weights_bytes == pytest.approx(2 * l4.weights_bytes, rel=0.02)


def test_fp8_needs_turing():
    launch = {"server": {"quantization": "fp8"}}
    assert "fp8" in found("gpu-too-old", facts_on("2xV100-32GB"), launch=launch, **SERVER).message
    assert not found("gpu-too-old", facts_on("2xT4"), launch=launch, **SERVER)


def test_the_generation_of_an_unknown_gpu_is_skipped():
    assert "GPU generation" in skipped(facts_on("1xNovel:80"))


def test_unlike_gpus_warn_unless_the_odd_one_only_serves():
    assert found("mixed-gpus", facts_on(gpus_named("H100", "RTX4090")))
    assert not found("mixed-gpus", facts_on(gpus_named("H100", "H800")))
    assert not found("mixed-gpus", facts_on(gpus_named("H100", "H100", "RTX4090")), vllm_mode="server")


def test_a_mig_slice_serves_one_process():
    assert not found("mig-slice", facts_on(mig_slice(needs_uuid=True)))
    assert found("mig-slice", facts_on(mig_slice()), launch={"num_processes": 2}).blocks


def test_older_vllm_cannot_be_given_a_slice_by_its_uuid():
    old = stack_of(trl="1.9.2", vllm="0.23.0")
    assert found("mig-slice", facts_on(mig_slice(needs_uuid=True)), old).blocks
    assert not found("mig-slice", facts_on(mig_slice()), old)


@pytest.mark.parametrize(
    ("gpus", "driver", "is_broken"),
    [
        ("2xRTX4090", "535.183.01", True),
        ("2xRTX4090", "550.54", False),
        ("1xRTX4090", "535.1", False),
        ("2xL4", "535.1", False),
    ],
)
def test_consumer_gpus_on_an_old_driver_go_without_direct_links(gpus, driver, is_broken):
    findings = list(broken_peer_to_peer(facts_on(gpus, driver=Driver(driver)).machine))
    assert [finding.workaround.env["NCCL_P2P_DISABLE"] for finding in findings] == ["1"] * is_broken
    assert [finding.code for finding in findings] == ["peer-to-peer-broken"] * is_broken
