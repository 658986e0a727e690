"""Settings that pass construction, then fail or crawl."""

from dataclasses import replace

import pytest

from grpo_launch.facts.text import Data, Split
from grpo_launch.findings import Severity
from tests.planning import make_facts, plan_of, problems, stack_of

EVALUATES = {"eval_strategy": "steps", "eval_steps": 100, "save_steps": 100}
BEST = {**EVALUATES, "load_best_model_at_end": True}
PLATEAU = {**EVALUATES, "lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "reward"}
NO_VLLM = {"use_vllm": None, "vllm_mode": None, "vllm_max_model_length": None}
ZERO3 = {"launch": {"strategy": "zero3"}}
SHARDED = {"launch": {"strategy": "fsdp2", "fsdp": {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}}}
ERROR, WARNING = Severity.ERROR, Severity.WARNING


def severity_of(code, evaluation_rows=16, stack=None, **keys):
    facts = make_facts(gpus="2xH100")
    columns = ("prompt",)
    splits = Split("train", 4096, columns, chat_prompts=4096), Split("test", evaluation_rows, columns)
    facts = replace(facts, text=replace(facts.text, data=Data("data", "dataset_name", ("train", "test"), *splits)))
    finding = problems(plan_of(facts, stack, fix="none", **keys)).get(code)
    return finding and finding.severity


@pytest.mark.parametrize(
    ("metric", "keys", "severity"),
    [
        ("eval_reward", {}, None),
        ("completions/mean_length", {}, None),
        ("eval_rewards/think_format_reward/mean", {}, None),
        ("eval_rewards", {}, ERROR),
        ("eval_rewards/think_format_reward", {}, ERROR),
        ("eval_rewards/accuracy_reward/mean", {}, ERROR),
        ("kl", {}, ERROR),
        ("kl", {"beta": 0.04}, None),
        ("accuracy", {"reward_funcs": ["mine.score"]}, WARNING),
        ("accuracy", {"eval_strategy": "no"}, None),
    ],
)
def test_the_best_models_metric_must_be_logged(metric, keys, severity):
    assert severity_of("metric-not-logged", **{**EVALUATES, **keys}, metric_for_best_model=metric) is severity


def test_an_old_trl_is_left_to_the_table_of_bugs():
    keys = {**EVALUATES, **NO_VLLM, "metric_for_best_model": "eval_rewards", "stack": stack_of(trl="1.4.0")}
    assert severity_of("known-crash", **keys) is ERROR
    assert severity_of("metric-not-logged", **keys) is None


@pytest.mark.parametrize(
    ("code", "severity", "keys", "cure"),
    [
        ("metric-misleads", WARNING, BEST, {"metric_for_best_model": "reward"}),
        ("metric-misleads", WARNING, PLATEAU, {"lr_scheduler_kwargs": {"mode": "max"}}),
        (
            "metric-misleads",
            WARNING,
            {**BEST, "metric_for_best_model": "reward", "greater_is_better": False},
            {"greater_is_better": None},
        ),
        ("evaluation-fails", ERROR, {"eval_on_start": True}, EVALUATES),
        ("evaluation-fails", ERROR, {**EVALUATES, "include_for_metrics": ["inputs"]}, {"eval_strategy": "no"}),
        (
            "evaluation-fails",
            ERROR,
            {**BEST, "dataloader_drop_last": True, "per_device_eval_batch_size": 256},
            {"per_device_eval_batch_size": 8},
        ),
        ("no-best-checkpoint", WARNING, {"save_strategy": "best", "metric_for_best_model": "reward"}, EVALUATES),
        ("fsdp-saves-no-model", WARNING, SHARDED, {"launch": {"strategy": "fsdp2"}}),
        ("fsdp-saves-no-model", ERROR, {**SHARDED, "save_strategy": "no"}, ZERO3),
        ("rejected-settings", ERROR, {**SHARDED, "save_only_model": True}, {"save_only_model": None}),
        ("generation-crawls", WARNING, {**NO_VLLM, **ZERO3, "ds3_gather_for_generation": False}, {"use_vllm": True}),
        ("generation-crawls", WARNING, {**NO_VLLM, "launch": {"strategy": "fsdp2"}}, ZERO3),
        ("generation-crawls", WARNING, {**NO_VLLM, "generation_kwargs": {"use_cache": False}}, {"use_vllm": True}),
        ("generation-crawls", WARNING, {**NO_VLLM, "cache_implementation": "offloaded"}, {"use_vllm": True}),
        ("evaluation-dominates", WARNING, {"eval_strategy": "steps", "evaluation_rows": 1000}, {"eval_steps": 500}),
        ("rejected-settings", ERROR, {**NO_VLLM, "generation_kwargs": {"num_return_sequences": 2}}, {"use_vllm": True}),
        ("debugging-left-on", WARNING, {"env": {"CUDA_LAUNCH_BLOCKING": "1"}}, {"env": None}),
        ("debugging-left-on", WARNING, {"full_determinism": True}, {"full_determinism": False}),
    ],
)
def test_a_setting_is_reported_until_it_is_cured(code, severity, keys, cure):
    assert severity_of(code, **keys) is severity
    assert severity_of(code, **{**keys, **cure}) is None
