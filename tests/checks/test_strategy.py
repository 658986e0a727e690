from dataclasses import replace

import pytest

from grpo_launch.config.fsdp import fsdp_sharding
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.sharding import Sharding, Strategy
from grpo_launch.facts.text import Data, Split, Text
from tests.builders import make_stack
from tests.checks.judging import COLOCATED, STACKS, corrected, findings_for, job_on, only_finding
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

ZERO3 = {"launch": {"strategy": "zero3"}}
FSDP2 = {"launch": {"strategy": "fsdp2"}}


@pytest.mark.parametrize(
    ("broken", "sound", "recipe"),
    [
        ("0.18", "0.22", {**COLOCATED, "beta": 0.0}),
        ("0.23", "0.26", {**COLOCATED, "use_peft": True}),
        ("0.26", "1.6", {"beta": 0.04}),
    ],
)
def test_fsdp2_gives_way_to_zero3_on_releases_that_fail_with_it(broken, sound, recipe):
    assert corrected(job_on(broken, **recipe, **FSDP2), "fsdp-unsupported")["launch"] == {"strategy": "zero3"}
    assert findings_for(job_on(sound, **recipe, **FSDP2)) == []


def test_fsdp1_cannot_generate_before_trl_gathers_it():
    fsdp1 = LauncherConfig(sharding=Sharding(Strategy.FSDP1))
    assert only_finding(replace(job_on("0.16"), launcher_config=fsdp1), "fsdp-unsupported").blocks
    assert findings_for(replace(job_on("0.18"), launcher_config=fsdp1)) == []


def test_a_reward_model_under_zero3():
    recipe = {"reward_model_name_or_path": "judge", **ZERO3}
    assert corrected(job_on("0.16", **recipe), "sharded-reward-model")["launch"] == {"strategy": "zero2"}
    assert findings_for(job_on("0.18", **recipe)) == []


def test_float16_weights_get_master_weights():
    plan = plan_of(fp16=True, dtype="float16")
    assert list(problems(plan)) == ["float16-gradients"]
    assert corrections(plan) == {"launch.strategy": "zero2"}
    assert not problems(plan_of(fp16=True, dtype="float32"))
    assert not problems(plan_of(fp16=True, dtype="float16", use_peft=True))


def vision_plan(trl, *, has_images=False, **keys):
    data = Data("data", "dataset_name", ("train",), Split("train", 4096, ("prompt",), chat_prompts=4096))
    facts = replace(make_facts("gemma-3-4b", "2xH200"), text=Text(100, 100, has_images, data=data))
    return plan_of(facts, stack_of(trl=trl), **{"launch": {"strategy": "ddp"}, **keys})


def test_ddp_is_told_of_a_vision_tower_that_gets_no_gradients():
    assert problems(vision_plan("1.9.2"))["idle-vision-tower"].fixed_by
    assert corrections(vision_plan("1.9.2")) == {"ddp_find_unused_parameters": True}
    reentrant = vision_plan("1.20.0", gradient_checkpointing_kwargs={"use_reentrant": True})
    assert reentrant.job.value("gradient_checkpointing_kwargs") == {"use_reentrant": False}


@pytest.mark.parametrize(
    ("trl", "keys"),
    [("1.20.0", {}), ("1.9.2", {"has_images": True}), ("1.9.2", ZERO3), ("1.9.2", {"gradient_checkpointing": False})],
)
def test_a_vision_tower_that_does_no_harm(trl, keys):
    assert "idle-vision-tower" not in problems(vision_plan(trl, **keys))


def test_adafactor_cannot_step_under_fsdp2():
    assert only_finding(job_on(optim="adafactor", **FSDP2), "fsdp-unsupported").correction is None
    assert findings_for(job_on(optim="adafactor")) == []


def under_fsdp(job, **settings):
    settings = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", **settings}
    return replace(job, launcher_config=LauncherConfig(sharding=fsdp_sharding(settings)))


@pytest.mark.parametrize("key", ["gradient_checkpointing", "activation_checkpointing"])
def test_only_one_of_the_two_checkpoints_the_activations(key):
    job = under_fsdp(job_on(**{key: True}), activation_checkpointing=True)
    assert corrected(job, "rejected-settings") == {key: False}


def test_a_layer_of_another_model_cannot_be_wrapped():
    only_finding(under_fsdp(job_on(), transformer_layer_cls_to_wrap="LlamaDecoderLayer"), "bad-launch-setting")
    assert findings_for(under_fsdp(job_on(), transformer_layer_cls_to_wrap="Qwen2MoeDecoderLayer")) == []


def test_the_best_model_needs_a_whole_checkpoint_when_sharded():
    recipe = {"save_only_model": True, "load_best_model_at_end": True, "eval_strategy": "steps"}
    assert only_finding(job_on(**recipe, **FSDP2), "rejected-settings").blocks
    assert findings_for(job_on(**recipe)) == []


def test_adapters_under_deepspeed_where_the_scheduler_is_built_too_early():
    recipe = {"use_peft": True, "launch": {"strategy": "zero2"}}
    assert corrected(job_on("1.6", **recipe, **COLOCATED), "scheduler-loses-a-group")["launch"] == {"strategy": "fsdp2"}
    assert only_finding(job_on("1.6", **recipe), "scheduler-loses-a-group").correction is None  # FSDP2 cannot generate
    fsdp2_fails_too = make_stack(**{**STACKS["0.23"], "torch": "2.10.0"})
    findings = findings_for(job_on(stack=fsdp2_fails_too, **COLOCATED, **recipe))
    assert [each.correction for each in findings if each.code == "scheduler-loses-a-group"] == [None]
    assumed = job_on(stack=stack_of(trl="1.0.0", vllm="0.17.1"), **recipe)
    assert not only_finding(assumed, "scheduler-loses-a-group").blocks
    assert findings_for(job_on("0.26", **recipe)) == findings_for(job_on(**recipe)) == []
