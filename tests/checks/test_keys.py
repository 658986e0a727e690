from dataclasses import replace

import pytest

from grpo_launch.cli.arguments import parse_arguments
from grpo_launch.config.script import Script
from grpo_launch.findings import Dependency, Severity, Skipped
from grpo_launch.upstream.compatibility import resolve_stack
from tests import reading
from tests.builders import make_job
from tests.checks.judging import STACKS, corrected, findings_for, job_on, only_finding, outcomes_for


@pytest.mark.parametrize("release", STACKS)
def test_a_plain_recipe_is_quiet_on_every_release(release):
    job = job_on(release, learning_rate="1e-6", num_generations="8", do_eval=False, use_vllm=True, env={"A": 1})
    assert outcomes_for(job) == []


def test_the_healthy_recipe_is_quiet():
    assert outcomes_for(make_job()) == []


@pytest.mark.parametrize(
    ("written", "meant"),
    [("learning_rte", "learning_rate"), ("Learning-Rate", "learning_rate"), ("lr_scheduler", "lr_scheduler_type")],
)
def test_a_misspelt_key_is_refused_with_a_guess_that_is_not_applied(written, meant):
    finding = only_finding(job_on(**{written: 1}), "unknown-key")
    assert finding.blocks
    assert meant in finding.help
    assert finding.correction is None
    assert finding.suggestion.sets == {meant: 1}


def test_a_key_of_the_launcher_is_pointed_to_its_place():
    assert "launch.strategy" in only_finding(job_on(strategy="zero3"), "unknown-key").help


def test_a_key_that_is_not_text_is_unknown():
    job = job_on()
    assert only_finding(replace(job, recipe={**job.recipe, 1: 2}), "unknown-key").keys == ("1",)


@pytest.mark.parametrize(("name", "value"), [("loss_type", "dr_grpo"), ("scale_rewards", False)])
def test_a_key_of_a_newer_release_names_that_release(name, value):
    finding = only_finding(job_on("0.15", **{name: value}), "unknown-key")
    assert "pip install 'trl>=0.1" in finding.help
    assert finding.correction is None


@pytest.mark.parametrize(
    ("release", "written", "result"),
    [
        ("1.20", {"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}),
        ("1.20", {"torch_dtype": "bfloat16", "dtype": "float32"}, {"dtype": "float32"}),
        ("1.20", {"vllm_max_model_len": 1280}, {"vllm_max_model_length": 1280}),
        ("1.20", {"warmup_ratio": 0.1, "warmup_steps": 0}, {"warmup_steps": 0.1}),
        ("1.20", {"warmup_ratio": 0.1, "warmup_steps": 20}, {"warmup_steps": 20}),
        ("1.20", {"use_liger_loss": True}, {"use_liger_kernel": True}),
        ("0.15", {"vllm_max_model_length": 1280}, {"vllm_max_model_len": 1280}),
        ("0.26", {"activation_checkpointing": False}, {"gradient_checkpointing": False}),
    ],
)
def test_a_renamed_key_is_carried_over(release, written, result):
    assert corrected(job_on(release, use_vllm=False, **written), "renamed-key") == {"use_vllm": False, **result}


def test_a_warm_up_of_the_whole_run_is_not_carried_over_as_one_step():
    assert only_finding(job_on(warmup_ratio=1.0), "unknown-key").correction is None


@pytest.mark.parametrize(
    ("release", "written"),
    [
        ("1.20", {"overwrite_output_dir": True}),
        ("1.20", {"max_prompt_length": 512}),
        ("1.20", {"bias": "none"}),
        ("0.18", {"vllm_max_model_len": 1024}),
        ("0.16", {"vllm_mode": "server"}),
        ("0.16", {"mask_truncated_completions": False}),
    ],
)
def test_a_dead_key_is_dropped(release, written):
    assert corrected(job_on(release, **written), "dead-key") == {}


def test_a_key_is_not_judged_by_an_assumed_release_that_could_not_be_in_use():
    stack = resolve_stack({"trl": "0.18.0", "vllm": "0.8.5"})
    (outcome,) = outcomes_for(job_on(stack=stack, warmup_ratio=0.1))
    assert isinstance(outcome, Skipped)


def test_keys_are_not_refused_while_the_script_may_declare_them():
    job = replace(job_on(learning_rte=1, system_prompt="x"), script=Script("a.py", False, keys_are_complete=False))
    warning, skipped = outcomes_for(job)
    assert (warning.severity, warning.correction) == (Severity.WARNING, None)
    assert "system_prompt" in skipped.reason


def test_required_keys():
    job = job_on(stack=resolve_stack({"trl": "0.14.0", "transformers": "4.48.2"}))
    bare = replace(job, recipe={})
    assert {finding.keys[0] for finding in findings_for(bare)} == {"model_name_or_path", "dataset_name", "output_dir"}
    own_model = Script("a.py", False, overrides={Dependency.MODEL: "it names one"})
    assert findings_for(replace(job_on(), recipe={}, script=own_model)) == []


def test_a_recipe_without_a_model_is_told_so():
    finding = only_finding(make_job(model_name_or_path=None), "missing-key")
    assert finding.keys == ("model_name_or_path",)


def test_a_flag_of_ours_after_the_script_is_sent_before_it(tmp_path, monkeypatch):
    reading.enter_project(tmp_path, monkeypatch)
    job = reading.read_request(parse_arguments(["train.py", "--config", "r.yaml", "--dry-run"]).request)
    (finding,) = (finding for finding in findings_for(job) if finding.keys == ("dry_run",))
    assert "before the script" in finding.help
    assert "before the script" not in only_finding(job_on(dry_run=True), "unknown-key").help
