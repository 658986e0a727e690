"""One recipe with ZeRO-3 and colocated vLLM on two ranks, under plain accelerate and under the launcher."""

import json

import pytest

from tests.cpu_stack import tiny

COMPLETION_TOKENS = 8
ACCELERATE_FILE = """
    distributed_type: DEEPSPEED
    num_processes: 2
    deepspeed_config:
      zero_stage: 3
      zero3_save_16bit_model: true
"""


@pytest.fixture(scope="module")
def project(make_workspace):
    workspace = make_workspace(vllm=True)
    workspace.write("zero3.yaml", ACCELERATE_FILE)
    workspace.write_recipe(
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=tiny.PROMPT_TOKENS - 1,
        max_completion_length=COMPLETION_TOKENS,
    )
    return workspace


@pytest.fixture(scope="module")
def run(project):
    written = {name: (project.folder / name).read_bytes() for name in ("recipe.yaml", "zero3.yaml")}
    run = project.launch("recipe.yaml", "--config_file", "zero3.yaml", "--json").check()
    assert {name: (project.folder / name).read_bytes() for name in written} == written
    return run


@pytest.mark.slow
def test_the_recipe_fails_under_plain_accelerate(project):
    run = project.accelerate("--config_file", "zero3.yaml", "-m", "trl.scripts.grpo", "--config", "recipe.yaml")
    assert run.returncode != 0
    assert "Cannot copy out of meta tensor" in run.output
    assert not run.steps


def test_the_launcher_corrects_the_length_and_nothing_that_is_learned(run):
    plan = json.loads(run.stdout)
    assert plan["verdict"] == "corrected"
    assert {correction["key"].partition("_")[0] for correction in plan["corrections"]} == {"vllm"}
    assert plan["recipe"]["vllm_max_model_length"] >= tiny.PROMPT_TOKENS + COMPLETION_TOKENS
    assert [gpu["role"] for gpu in plan["gpus"]] == ["colocated", "colocated"]


def test_both_ranks_train_on_whole_completions_and_the_weights_change(project, run):
    assert [step["completions/max_length"] for step in run.steps] == [COMPLETION_TOKENS] * 2
    assert run.steps[0]["num_tokens"] > 4 * (tiny.PROMPT_TOKENS + COMPLETION_TOKENS)  # more than one rank's batch
    assert all(step["grad_norm"] > 0 for step in run.steps)
    assert project.weight_change() > 1e-3


def test_the_engine_samples_from_the_weights_being_trained(run):
    assert all(step["sampling/sampling_logp_difference/mean"] < tiny.IN_SYNC_LOGP_DIFFERENCE for step in run.steps)
