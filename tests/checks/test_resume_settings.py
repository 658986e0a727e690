import json
from dataclasses import replace
from pathlib import Path

import pytest

from grpo_launch.config.experiment import experiment_of
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Strategy
from grpo_launch.facts.checkpoint import Checkpoint, Origin
from grpo_launch.planner.plan import Verdict
from tests.builders import make_job
from tests.planning import make_facts, plan_of, problems

LORA = {"use_peft": True, "lora_r": 8}
BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}


def resumed(before, now, strategies=(Strategy.DDP,)):
    origin = Origin(0, 1, recipe=json.loads(json.dumps(experiment_of(plan_of(**before).job))))
    checkpoint = Checkpoint(Path("out/checkpoint-5"), 5, strategies=strategies, ranks=1, origin=origin)
    return plan_of(make_facts(checkpoint=checkpoint), **before | now)


def about_resuming(plan):
    return {code: finding for code, finding in problems(plan).items() if code.startswith("resume-")}


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (LORA, {}),
        ({"optim": "adamw_torch"}, {"optim": "adamw_torch_fused"}),
        (BATCH, {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}),
        ({"dataset_name": "data"}, {"dataset_name": "/home/me/data/", "run_name": "again", "lora_r": 4}),
    ],
)
def test_the_same_experiment_is_only_told_its_checkpoint_and_step(before, now):
    plan = resumed(before, now)
    assert not about_resuming(plan)
    assert "the run resumes from out/checkpoint-5, at step 5" in [finding.message for finding in plan.findings]


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        ({}, {"model_name_or_path": "other"}, "is now other"),
        ({}, LORA, "use_peft was false"),
        (LORA, {"lora_r": 16}, "lora_r was 8 and is now 16"),
        (BATCH, {"gradient_accumulation_steps": 2}, "completions per step was 16 and is now 32"),
        ({}, {"weight_decay": 0.1}, "weight_decay"),
        ({}, {"seed": 1}, "seed"),
        (PLATEAU, {"learning_rate": 0.05}, "learning_rate"),
    ],
)
def test_what_the_checkpoint_fixes_is_refused(before, now, named):
    plan = resumed(before, now)
    assert named in about_resuming(plan)["resume-setting-conflicts"].message
    assert plan.verdict is Verdict.REFUSED


@pytest.mark.parametrize(
    ("now", "strategies"),
    [
        ({"learning_rate": 0.05, "temperature": 0.5}, (Strategy.DDP,)),
        ({"seed": 1, "ignore_data_skip": True}, (Strategy.DDP,)),
        ({"weight_decay": 0.1}, ()),
    ],
)
def test_what_can_be_applied_is_listed(now, strategies):
    plan = resumed({}, now, strategies)
    assert set(about_resuming(plan)["resume-changes-settings"].keys) == set(now)
    assert plan.verdict is not Verdict.REFUSED


def test_a_link_to_the_same_model_is_no_other_model(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "model")
    before, now = ({"model_name_or_path": str(tmp_path / name)} for name in ("model", "link"))
    assert not about_resuming(resumed(before, now))


def test_a_scripts_own_text_is_compared_but_not_kept():
    job = make_job()
    script = Script("train.py", is_module=False, keys={**job.keys, "judge": job.keys["run_name"]})
    one, other = (experiment_of(replace(make_job(judge=text), script=script)) for text in ("sesame", "other"))
    assert one != other
    assert "sesame" not in json.dumps(one)
