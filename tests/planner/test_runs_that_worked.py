"""Settings like those of runs that others published as working."""

from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.findings import Severity
from grpo_launch.planner.planning import make_plan
from grpo_launch.units import GIB
from tests.builders import make_job
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

IN_RANK_ZERO = {"vllm_mode": None, "vllm_max_model_length": None, "dtype": None, "vllm_gpu_memory_utilization": 0.3}


@pytest.mark.parametrize(("trl", "shares"), [("0.14.0", False), ("0.15.0", True), ("0.15.2", True)])
def test_vllm_shares_a_lone_gpu_from_trl_0_15(trl, shares):
    plan = plan_of(stack=stack_of(trl=trl, vllm="0.7.2"), fix="none", **IN_RANK_ZERO)
    assert ("no-gpu-for-engine" not in problems(plan)) == shares


def test_an_old_engine_in_rank_zero_profiles_a_long_context_unchunked():
    """A published log of these settings has an activation peak of 7.51 GiB and a pool of 13.89."""
    keys = {**IN_RANK_ZERO, "vllm_gpu_memory_utilization": 0.6}
    facts = make_facts("llama-3.2-1b", "1xA100-40GB")
    engine = plan_of(facts, stack_of(trl="0.15.2", vllm="0.7.3"), fix="none", **keys).budget.engine
    assert engine.generating["engine_activations"] / GIB == pytest.approx(7.51, rel=0.01)
    assert engine.kv_cache_bytes / GIB == pytest.approx(13.89, rel=0.02)


def test_checkpointing_in_the_scripts_model_is_budgeted_like_the_configs():
    def peak_bytes(in_config, in_model):
        script = Script("train.py", is_module=False, checkpoints_its_model=in_model)
        job = replace(make_job(gradient_checkpointing=in_config), script=script)
        return make_plan(job, make_facts(), fix="none").budget.trainer.peak_bytes

    assert peak_bytes(False, True) == peak_bytes(True, False) < peak_bytes(False, False)


def test_a_pool_that_only_a_cold_compile_cache_takes_is_a_warning():
    def plan(share, fix="none"):
        facts, stack = make_facts(gpus="1xA100-40GB"), stack_of(trl="0.26.2", vllm="0.11.2")
        return plan_of(facts, stack, fix=fix, vllm_gpu_memory_utilization=share)

    findings = {share / 1000: problems(plan(share / 1000)).get("kv-cache-too-small") for share in range(32, 48, 2)}
    severities = [finding and finding.severity for finding in findings.values()]
    assert list(dict.fromkeys(severities)) == [Severity.ERROR, Severity.WARNING, None]
    assert corrections(plan(list(findings)[severities.index(Severity.WARNING)], fix="safe")) == {}


@pytest.mark.parametrize(("setting", "strands"), [("expandable_segments:True", False), ("max_split_size_mb:64", True)])
def test_expandable_segments_strand_no_blocks(setting, strands):
    [gpus] = plan_of(env={"PYTORCH_CUDA_ALLOC_CONF": setting}).budget.gpus
    assert any("allocator_slack" in usage for usage in gpus.phases.values()) == strands
