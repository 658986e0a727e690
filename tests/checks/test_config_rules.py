"""Rules of the newest release that a config's constructor enforces are also held to it, in test_differential.py."""

import pytest

from grpo_launch.upstream.compatibility import known_releases, resolve_stack
from grpo_launch.upstream.trl.settings import CONSTRAINTS
from tests.checks.judging import AS_A_RANK, COLOCATED, findings_for, job_on, only_finding
from tests.planning import stack_of


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("vllm_gpu_memory_utilization", 70, 1),
        ("vllm_gpu_memory_utilization", 0, 0.01),
        ("temperature", 0, 0.1),
        ("per_device_train_batch_size", 0, 1),
        ("adam_beta2", 1, 0),
        ("learning_rate", "-1e-6", 0),
    ],
)
def test_ranges(name, bad, good):
    assert only_finding(job_on(use_vllm=True, **{name: bad}), "out-of-range").keys == (name,)
    assert findings_for(job_on(use_vllm=True, **{name: good})) == []


def test_a_key_that_is_not_read_has_no_range():
    assert findings_for(job_on(lora_r=0)) == []


@pytest.mark.parametrize(
    ("release", "recipe", "fix"),
    [
        ("1.20", {"fp16": True, "bf16": True}, {"bf16": None}),
        ("1.20", {"use_vllm": True, "top_p": 0.9}, {"top_k": 50}),
        ("1.20", {"use_vllm": True, "loss_type": "vespo"}, {"use_vllm": False}),
        ("1.20", {"report_to": ["wandb", "none"]}, {"report_to": ["none"]}),
        ("0.23", {"fp16_backend": "apex"}, {"fp16_backend": "auto"}),
        ("1.20", {"sync_ref_model": True}, {"beta": 0.1}),
        ("1.20", {"lr_scheduler_type": "cosine_with_min_lr"}, {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}),
        ("1.20", {"datasets": [{"path": "a", "splt": "train"}]}, {"datasets": [{"path": "a", "split": "train"}]}),
        ("0.23", {"use_liger_loss": True, "top_entropy_quantile": 0.2}, {"top_entropy_quantile": 1}),
        ("1.6", {"use_liger_kernel": True, "off_policy_mask_threshold": 0.5}, {"use_liger_kernel": False}),
    ],
)
def test_settings_that_are_rejected_together(release, recipe, fix):
    only_finding(job_on(release, **recipe), "rejected-settings")
    assert findings_for(job_on(release, **recipe | fix)) == []


def test_a_rule_holds_only_on_its_releases():
    assert findings_for(job_on("1.6", auto_find_batch_size=True)) == []
    assert findings_for(job_on("0.23", use_liger_kernel=True, top_entropy_quantile=0.2)) == []
    assert findings_for(job_on("1.20", use_liger_kernel=True, top_entropy_quantile=0.2)) == []


def test_every_rule_can_be_evaluated_on_every_release():
    for release in known_releases("trl"):
        job = job_on(
            stack=resolve_stack({"trl": str(release)}),
            use_vllm=True,
            report_to="none",
            use_liger_loss=True,
            use_liger_kernel=True,
        )
        rules = [rule for rule in CONSTRAINTS if job.stack.has(rule.versions) and rule.keys[0] in job.keys]
        broken = [rule.keys for rule in rules if rule.is_broken(job.value)]
        assert broken == [], release


def test_a_limit_that_is_summed_needs_a_value():
    assert only_finding(job_on("0.18", **COLOCATED, **AS_A_RANK, max_prompt_length=None), "rejected-settings").blocks
    assert findings_for(job_on("0.22", **COLOCATED, max_prompt_length=None)) == []


def test_continuous_batching_needs_a_recent_transformers():
    old = stack_of(trl="1.9.2", transformers="4.57.6")
    assert only_finding(job_on(stack=old, use_transformers_continuous_batching=True), "rejected-settings").blocks
    assert findings_for(job_on(use_transformers_continuous_batching=True)) == []


def test_a_stream_is_not_dispatched():
    dispatching = {"accelerator_config": {"dispatch_batches": True}}
    assert only_finding(job_on(**dispatching, dataset_streaming=True), "rejected-settings").blocks
    assert findings_for(job_on(**dispatching)) == []


@pytest.mark.parametrize(
    ("recipe", "lacking"),
    [
        ({"save_strategy": "best"}, {"metric_for_best_model": "eval_reward"}),
        ({"lr_scheduler_type": "warmup_stable_decay"}, {"lr_scheduler_kwargs": {"num_decay_steps": 10}}),
    ],
)
def test_a_choice_that_needs_another_key(recipe, lacking):
    assert only_finding(job_on(**recipe), "rejected-settings").keys == (*recipe, *lacking)
    assert findings_for(job_on(**recipe, **lacking)) == []
