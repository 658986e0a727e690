from dataclasses import replace

import pytest

from grpo_launch.facts.text import Data, Split
from grpo_launch.findings import Severity
from grpo_launch.planner.plan import Verdict
from grpo_launch.units import GIB, MIB
from tests.machines import facts_on, found, skipped, with_host
from tests.planning import corrections, make_facts, plan_of, problems

OFFLOAD = {"strategy": "zero3", "offload": "all"}
CHECKPOINT_BYTES = plan_of().budget.trainer.checkpoint_bytes
TEN_SAVES = {"max_steps": 100, "save_steps": 10}


def test_a_sound_machine_gets_no_warning_and_nothing_of_it_is_skipped():
    plan = plan_of(facts_on("2xH100"), launch=OFFLOAD, **TEN_SAVES)
    assert not problems(plan)
    assert {each.check for each in plan.skipped} <= skipped(make_facts()) - {"host memory", "disk space"}


def test_what_a_described_machine_does_not_state_is_skipped():
    unstated = {"host memory", "/dev/shm", "disk space", "installed packages", "driver and CUDA build"}
    assert skipped(make_facts(gpus="2xH100"), launch=OFFLOAD) >= unstated | {"compiler for offload"}
    assert not skipped(facts_on("2xH100"), launch=OFFLOAD, **TEN_SAVES) & unstated


def test_offload_beyond_a_cgroup_limit_is_refused():
    facts = with_host("2xH100", "qwen2.5-7b", memory_bytes=64 * GIB, memory_is_limited=True)
    finding = found("host-memory", facts, launch=OFFLOAD)
    assert finding.blocks
    assert "its cgroup allows 64.0 GiB" in finding.message
    assert finding.keys == ("launch.offload",)


def test_offload_that_the_host_cannot_hold_is_dropped_where_the_gpus_can():
    plan = plan_of(with_host("8xH100", "qwen2.5-7b", memory_bytes=64 * GIB), launch=OFFLOAD)
    assert (plan.verdict, corrections(plan)["launch.offload"]) == (Verdict.CORRECTED, "none")


def test_nearly_all_of_the_ram_is_a_warning():
    needed_bytes = sum(plan_of(facts_on(), launch=OFFLOAD).budget.host.values())
    assert found("host-memory", with_host(memory_bytes=needed_bytes + 1), launch=OFFLOAD).severity is Severity.WARNING
    assert not found("host-memory", with_host(memory_bytes=2 * needed_bytes), launch=OFFLOAD)


def test_dockers_shared_memory_matters_only_between_gpus():
    assert "64 MiB" in found("shm-too-small", with_host("2xH100", shm_bytes=64 * MIB)).message
    assert not found("shm-too-small", with_host("1xH100", shm_bytes=64 * MIB))
    assert not found("shm-too-small", with_host("2xH100", shm_bytes=1000 * MIB))


def test_a_tensor_parallel_server_does_not_start_in_dockers_shared_memory():
    keys = {"vllm_mode": "server", "launch": {"server": {"tensor_parallel_size": 2}}}
    assert found("shm-too-small", with_host("4xH100", shm_bytes=64 * MIB), **keys).blocks


@pytest.mark.parametrize(
    ("room", "keys", "fits"),
    [
        (11, TEN_SAVES, True),
        (9.5, TEN_SAVES, False),
        (3.1, {**TEN_SAVES, "save_total_limit": 2}, True),
        (2.9, {**TEN_SAVES, "save_total_limit": 2}, False),  # the oldest goes only after the next is written
        (4.5, {"max_steps": 100, "save_steps": 0.25}, True),
        (3.5, {"max_steps": 100, "save_steps": 0.25}, False),
        (0.9, {**TEN_SAVES, "save_strategy": "no"}, True),
        (0.1, {**TEN_SAVES, "save_strategy": "no"}, False),
        (0.9, {}, False),
    ],
)
def test_the_disk_must_hold_the_checkpoints_that_are_kept(room, keys, fits):
    finding = found("disk-too-small", with_host(disk_free_bytes=int(room * CHECKPOINT_BYTES)), **keys)
    assert (finding is None) == fits


def test_the_number_of_checkpoints_follows_from_the_data():
    facts = with_host(disk_free_bytes=5 * CHECKPOINT_BYTES)
    data = Data("data", "dataset_name", ("train",), Split("train", 200, ("prompt",)))  # 100 steps of 2 prompts
    facts = replace(facts, text=replace(facts.text, data=data))
    assert "10 checkpoints" in found("disk-too-small", facts, num_train_epochs=1, save_steps=10).message
    assert not found("disk-too-small", facts, num_train_epochs=3, save_strategy="epoch")


def test_fewer_checkpoints_are_only_ever_a_suggestion():
    facts = with_host(disk_free_bytes=int(5.5 * CHECKPOINT_BYTES))
    assert plan_of(facts, **TEN_SAVES).verdict is Verdict.REFUSED
    assert corrections(plan_of(facts, fix="all", **TEN_SAVES))["save_total_limit"] == 4


def test_an_output_folder_that_cannot_be_written_is_refused():
    assert found("output-not-writable", with_host(output_problem="out is not a folder")).blocks
