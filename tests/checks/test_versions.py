import shlex
from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.findings import Severity
from grpo_launch.upstream.compatibility import resolve_stack
from tests.checks.judging import AS_A_RANK, findings_for, job_on, only_finding, outcomes_for
from tests.planning import plan_of, problems


def job_with(named, **recipe):
    return job_on(stack=resolve_stack(named), **{"use_vllm": True, **recipe})


@pytest.mark.parametrize(
    ("named", "pin"),
    [
        ({"trl": "0.25.0", "vllm": "0.12.0"}, "vllm==0.10.2"),
        ({"trl": "1.20.0", "vllm": "0.17.1"}, "vllm==0.35.0"),
        ({"trl": "1.20.0", "vllm": "0.35.0", "transformers": "5.27.1"}, "transformers==5.25.1"),
        ({"trl": "0.19.1", "vllm": "0.9.2", "transformers": "4.55.0"}, "transformers==4.53.3"),
        ({"trl": "0.24.0", "vllm": "0.10.2", "transformers": "5.0.0"}, "transformers==4.57.6"),
        ({"trl": "1.20.0", "vllm": "0.35.0", "torch": "2.9.0+cu128"}, "torch==2.14.0"),
        ({"trl": "1.20.0", "accelerate": "1.3.0"}, "accelerate==1.16.0"),
    ],
)
def test_a_bad_set_is_refused_with_a_line_that_fixes_it(named, pin):
    finding = only_finding(job_with(named), "unsupported-versions")
    pins = shlex.split(finding.help)[2:]
    assert finding.blocks
    assert pin in pins
    assert findings_for(job_with(named | dict(one.split("==") for one in pins))) == []


def test_a_pair_that_is_merely_untested_is_a_warning():
    assert not only_finding(job_with({"trl": "1.9.2", "vllm": "0.26.0"}), "unsupported-versions").blocks


@pytest.mark.parametrize(
    ("named", "recipe"),
    [
        ({"trl": "1.20.0", "vllm": "0.35.0", "transformers": "5.25.1", "torch": "2.13.0+cpu"}, {}),
        ({"trl": "0.18.2"}, {}),  # the vLLM that is assumed would not work
        ({"trl": "1.20.0", "vllm": "0.17.1", "deepspeed": "0.15.4", "peft": "0.1"}, {"use_vllm": False}),
    ],
)
def test_packages_that_are_assumed_or_unused_cause_nothing(named, recipe):
    assert findings_for(job_with(named, **recipe)) == []


def test_a_vllm_that_breaks_the_import_counts_even_when_unused():
    assert only_finding(job_with({"trl": "0.25.0", "vllm": "0.12.0"}, use_vllm=False), "unsupported-versions").blocks


def test_releases_outside_the_tables():
    assert not only_finding(job_with({"trl": "2.0", "vllm": "0.35.0"}), "newer-than-tables").blocks
    assert findings_for(job_with({"trl": "1.20.7"})) == []
    assert "no GRPO" in only_finding(job_with({"trl": "0.13.0"}), "unsupported-versions").message


def test_a_release_without_the_trainer_gets_no_other_finding():
    keys = {"stack": resolve_stack({"trl": "0.9.6"}), "learning_rte": 1}
    assert [finding.code for finding in plan_of(**keys).findings] == ["unsupported-versions"]
    assert problems(plan_of(**keys, ignore=["unsupported-versions"]))["unknown-key"].blocks


def workarounds(job, **facts):
    return [finding.workaround for finding in findings_for(job, **facts) if finding.workaround]


def test_an_engine_inside_a_rank_is_kept_from_hanging():
    named = {"trl": "0.15.2", "vllm": "0.8.5"}
    assert [one.env for one in workarounds(job_with(named))] == [{"VLLM_USE_V1": "0"}]
    assert not any(finding.blocks for finding in findings_for(job_with(named)))
    assert workarounds(job_with(named, env={"VLLM_USE_V1": 0})) == []
    assert workarounds(job_on("0.18", use_vllm=True, vllm_mode="colocate", **AS_A_RANK)) == []
    own_engine = replace(job_on(use_vllm=True), script=Script("a.py", False, builds_engine=True))
    assert [one.env for one in workarounds(own_engine)] == [{"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}]


def test_accumulating_under_no_sync():
    named = {"trl": "0.14.0", "transformers": "4.46.3", "deepspeed": "0.16.0"}
    recipe = {"use_vllm": False, "launch": {"strategy": "zero2"}}
    assert only_finding(job_with(named, **recipe), "deepspeed-no-sync").severity is Severity.ERROR
    assert findings_for(job_with(named, gradient_accumulation_steps=1, **recipe)) == []
    assert findings_for(job_with(named | {"transformers": "4.47.1"}, **recipe)) == []


def test_zero3_is_hidden_from_an_engine_that_transformers_builds():
    job = job_on(use_vllm=True, launch={"strategy": "zero3"})
    assert [one.patch for one in workarounds(job, architecture="LlamaForCausalLM")] == ["zero3-engine-init"]
    assert outcomes_for(job, architecture="Qwen3ForCausalLM") == []
    assert outcomes_for(replace(job, stack=resolve_stack({"vllm": "0.34.0"})), architecture="Qwen2ForCausalLM") == []
