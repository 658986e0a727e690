"""RLOO, through the same launch as GRPO."""

import json

SCRIPT = """
    from datasets import load_dataset
    from trl import RLOOConfig, RLOOTrainer
    from rewards import letter_share

    config = RLOOConfig("out", bf16=False, per_device_train_batch_size=8, num_generations=4, report_to="none")
    RLOOTrainer("model", letter_share, config, load_dataset("data", split="train[:1]")).train()
"""


def test_a_recipe_trains_under_supervision_and_its_faulty_twin_is_refused(make_workspace):
    workspace = make_workspace(gpus=1)
    launch = {"script": "-m trl.scripts.rloo"}
    workspace.write_recipe("faulty.yaml", launch=launch, loss_type="dapo")
    assert "loss_type is not a key of TRL's RLOO script" in workspace.launch("faulty.yaml").check(3).output

    workspace.write_recipe(launch=launch, normalize_advantages=True)
    run = workspace.launch("recipe.yaml").check()
    assert [step["kl"] is not None for step in run.steps] == [True, True]  # RLOO's default beta is not 0
    assert workspace.weight_change() > 0
    [record] = workspace.folder.rglob("record.json")
    assert '"reward"' in record.read_text()  # a phase that only the trainer's own methods report


def test_a_script_is_checked_as_it_builds_its_trainer(make_workspace):
    workspace = make_workspace(gpus=1)
    workspace.write("train.py", SCRIPT)
    run = workspace.launch("--", "python", "train.py").check(3)
    assert "error[dataset-smaller-than-batch]" in run.stderr
    [report] = workspace.folder.rglob("trainer-check.json")
    assert json.loads(report.read_text())["plan"]["verdict"] == "refused"
