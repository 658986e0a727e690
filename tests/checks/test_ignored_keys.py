from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.findings import Dependency
from tests.checks.judging import corrected, findings_for, job_on, only_finding
from tests.planning import plan_of, stack_of


@pytest.mark.parametrize(("release", "name"), [("0.22", "torch_dtype"), ("0.23", "dtype")])
def test_a_dtype_that_the_script_drops_is_restored(release, name):
    result = corrected(job_on(release, torch_dtype="bfloat16"), "ignored-key")
    assert result["model_init_kwargs"] == {name: "bfloat16"}


def test_without_a_way_to_restore_it_the_key_is_only_named():
    finding = only_finding(job_on("0.18", torch_dtype="bfloat16", model_revision="main"), "ignored-key")
    assert (finding.blocks, finding.correction) == (False, None)
    assert only_finding(job_on("0.18", model_revision="step-100"), "ignored-key").blocks


@pytest.mark.parametrize(("transformers", "dtype"), [("4.52.4", "float32"), ("5.0.0", "bfloat16")])
def test_it_names_the_dtype_that_is_loaded_instead(transformers, dtype):
    plan = plan_of(stack=stack_of(trl="0.18.2", transformers=transformers), torch_dtype="float16")
    (finding,) = [each for each in plan.findings if each.code == "ignored-key" and "torch_dtype" in each.keys]
    assert finding.notes == (f"the model is loaded in {dtype}",)


def test_model_init_kwargs_follows_the_release():
    written = {"model_init_kwargs": {"dtype": "bfloat16"}}
    assert only_finding(job_on("0.18", **written), "ignored-key").blocks
    assert corrected(job_on("1.6", **written), "ignored-key") == {"dtype": "bfloat16"}
    assert findings_for(job_on("0.23", **written)) == findings_for(job_on("1.20", **written)) == []


def test_a_prompt_limit_without_effect_is_dropped():
    assert corrected(job_on("0.26", max_prompt_length=256), "ignored-key") == {}
    assert findings_for(job_on("0.23", max_prompt_length=256)) == []


def test_a_server_is_not_given_the_keys_of_a_colocated_engine():
    job = job_on(use_vllm=True, vllm_mode="server", vllm_gpu_memory_utilization=0.7)
    assert "launch.server.gpu_memory_utilization" in only_finding(job, "ignored-key").help
    assert findings_for(replace(job, script=Script("a.py", False, overrides={Dependency.ENGINE: "its own"}))) == []


def test_a_key_that_a_script_of_the_user_s_never_uses():
    script = Script("a.py", False, ignores=frozenset({"use_peft"}))
    assert only_finding(replace(job_on(use_peft=True), script=script), "ignored-key").keys == ("use_peft",)
    assert findings_for(replace(job_on(use_peft=False), script=script)) == []


def test_checkpointing_under_both_its_names():
    only_finding(job_on(gradient_checkpointing=True, activation_checkpointing=False), "ignored-key")
    assert findings_for(job_on(gradient_checkpointing=True, activation_checkpointing=True)) == []


def test_lora_settings_without_the_switch():
    assert "use_peft" in only_finding(job_on(lora_r=32), "ignored-key").keys
    assert findings_for(job_on(lora_r=32, use_peft=False)) == []


def test_engine_settings_that_no_engine_reads():
    assert "use_vllm" in only_finding(job_on(vllm_gpu_memory_utilization=0.5), "ignored-key").keys
    assert findings_for(job_on(vllm_gpu_memory_utilization=0.5, use_vllm=False)) == []
    server = {"use_vllm": True, "launch": {"server": {"tensor_parallel_size": 2}}}
    assert "launch.server" in only_finding(job_on(**server), "ignored-key").keys
    assert findings_for(job_on(**server, vllm_mode="server")) == []
