"""RLOO beside GRPO, and trainers that are not described."""

from dataclasses import replace

import pytest
import yaml

from grpo_launch.checks.safety import why_unsafe
from grpo_launch.cli.arguments import parse_arguments
from grpo_launch.config.job import Job
from grpo_launch.config.script import script_named
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.gather import Target
from grpo_launch.launch import Launch
from grpo_launch.planner.planning import make_plan
from grpo_launch.upstream.compatibility import known_releases
from grpo_launch.upstream.keys import keys_for
from grpo_launch.upstream.trainers import GRPO, RLOO
from tests.builders import NEWEST, make_recipe, make_stack
from tests.planning import make_facts, problems, stack_of, write_project

SCRIPT = """
from trl import {0}Config, {0}Trainer, ModelConfig, ScriptArguments, TrlParser
_, config, model = TrlParser((ScriptArguments, {0}Config, ModelConfig)).parse_args_and_config()
{0}Trainer(model=model.model_name_or_path, args=config).train()
"""


def job_of(trainer, stack=None, **keys):
    return Job(make_recipe(**keys), stack or make_stack(), script_named(trainer.script_module, is_module=True))


def plan_of(trainer, stack=None, facts=None, **keys):
    return make_plan(job_of(trainer, stack, **keys), facts or make_facts(), fix="none")


@pytest.fixture
def plan_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path, reward_funcs=None)
    for name in ("RLOO", "SFT"):
        (tmp_path / f"{name.lower()}.py").write_text(SCRIPT.format(name))

    def plan(line, trl=NEWEST["trl"]):
        return Launch(parse_arguments(line.split()).request, Target("1xH100", versions={"trl": trl}), "safe", ()).plan()

    return plan


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("-- trl rloo --config recipe.yaml", "-m trl.scripts.rloo"),
        ("-- torchrun -m trl.scripts.rloo --config recipe.yaml", "-m trl.scripts.rloo"),
        ("rloo.py --config recipe.yaml", "rloo.py"),
    ],
)
def test_a_command_chooses_the_trainer_and_the_planned_recipe_keeps_it(plan_command, tmp_path, line, script):
    plan = plan_command(line)
    assert plan.job.recipe["launch"]["script"] == script
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(dict(plan.job.recipe)))
    assert plan.job.stack.trainer == plan_command("again.yaml").job.stack.trainer == RLOO


def test_another_trainer_is_said_to_be_unchecked_and_gets_no_budget(plan_command):
    plan = plan_command("sft.py --config recipe.yaml --per_device_train_batch_size 3")
    assert list(problems(plan)) == ["unchecked-trainer"]
    assert plan.budget is None


def test_the_trainer_that_once_had_rloos_name_is_another_trainer(plan_command):
    assert "unchecked-trainer" in problems(plan_command("rloo.py --config recipe.yaml", trl="0.21.0"))
    refused = plan_command("-- trl rloo --config recipe.yaml", trl="0.21.0")
    assert "has no RLOO trainer" in problems(refused)["unsupported-versions"].message


def test_each_trainer_has_its_own_keys():
    assert "unknown-key" in problems(plan_of(RLOO, loss_type="dapo"))
    assert "unknown-key" in problems(plan_of(GRPO, normalize_advantages=True))
    assert not problems(plan_of(RLOO, normalize_advantages=True))


def test_every_release_with_rloo_has_its_keys():
    for release in known_releases("trl"):
        stack = replace(make_stack(trl=str(release)), trainer=RLOO)
        assert ("normalize_advantages" in keys_for(stack)) == stack.has_trainer(RLOO)


def test_rloo_loads_a_reference_model_unless_beta_is_zero():
    def reference_bytes(trainer, **keys):
        [gpu] = plan_of(trainer, **keys).budget.gpus
        return gpu.phases["backward"].get("reference_model", 0)

    assert reference_bytes(RLOO) == reference_bytes(GRPO, beta=0.05) > 0
    assert reference_bytes(RLOO, beta=0.0) == reference_bytes(GRPO) == 0


def test_a_behaviour_that_rloo_got_later_follows_rloos_release():
    stack = stack_of(trl="1.4.0")
    assert "ignored-key" not in problems(plan_of(GRPO, stack))
    assert "ignores dtype" in problems(plan_of(RLOO, stack))["ignored-key"].message


def test_only_shared_bugs_fire_on_rloo():
    stack, weighted = stack_of(trl="0.29.0", vllm="0.12.0"), {"reward_weights": [2.0]}
    for trainer in (GRPO, RLOO):
        codes = {each.code for each in plan_of(trainer, stack, vllm_enable_sleep_mode=True, **weighted).findings}
        assert "sleep-stale-weights" in codes
        assert ("known-wrong-result" in codes) == (trainer is GRPO)


def test_rloos_micro_batch_may_be_split_where_grpos_default_loss_forbids_it():
    for trainer, is_safe in ((GRPO, False), (RLOO, True)):
        job = job_of(trainer, make_stack(trl="0.24.0"), loss_type="bnpo")
        assert (why_unsafe(job, job.changed(micro_batch_splits(job)[0]), None) is None) == is_safe
