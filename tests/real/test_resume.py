"""Earlier runs on the real stack, with a script that alone knows its folder and its settings."""

import json

import pytest

SCRIPT = """
    import json, os
    from datasets import load_dataset
    from rewards import letter_share
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        os.environ["FOLDER"], bf16=False, num_generations=4, max_completion_length=8, logging_steps=1,
        report_to="none", disable_tqdm=True, **json.loads(os.environ["SETTINGS"]),
    )
    trainer = GRPOTrainer("model", letter_share, config, load_dataset("data")["train"])
    try:
        trainer.train()
    finally:
        trainer.save_model()
"""
FIRST = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "max_steps": 2, "save_steps": 2}


def test_a_scripts_own_folder_is_guarded_and_its_new_rate_is_applied(make_workspace):
    workspace = make_workspace(gpus=1)
    workspace.write("train.py", SCRIPT)
    model = workspace.folder / "kept/model.safetensors"

    def launch(*flags, **changed):
        workspace.env |= {"FOLDER": "kept", "SETTINGS": json.dumps(FIRST | changed)}
        return workspace.launch(*flags, "--", "python", "train.py")

    launch().check()
    saved_at = model.stat().st_mtime_ns
    assert "error[output-dir-used]" in launch().check(3).output
    assert "error[resume-setting-conflicts]" in launch("--resume", per_device_train_batch_size=8).check(3).output
    assert model.stat().st_mtime_ns == saved_at

    run = launch("--resume", learning_rate=0.05, max_steps=4, save_steps=3).check()
    assert "learning_rate was 0.01 and is now 0.05" in run.output
    assert [step["learning_rate"] for step in run.steps] == pytest.approx([0.05 * 2 / 4, 0.05 * 1 / 4])
    assert (model.parent / "checkpoint-3").is_dir()
