"""`--trial` on the real stack."""

import json

from grpo_launch.units import MIB
from tests.cpu_stack.tiny import PROMPT_TOKENS
from tests.cpu_stack.workspace import ON_STAND_INS

# The ranks compute on the CPU, so the reward has the stand-in for the driver report 5,000 MiB in use.
REWARD = """
    import os, pathlib, time

    def noted(completions, completion_ids, **columns):
        assert set(map(len, completion_ids)) == {64}
        state = pathlib.Path(os.environ["FAKE_NVML"])
        state.with_suffix(".new").write_text(pathlib.Path("busy/fake-nvml.txt").read_text())
        state.with_suffix(".new").replace(state)
        time.sleep(1)
        return [float(row % 2) for row in range(len(completions))]
"""
SCRIPT = """
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from rewards import letter_share

    class Trainer(GRPOTrainer):
        def training_step(self, *args):
            if self.args.per_device_train_batch_size > 4:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return super().training_step(*args)

    data = Dataset.from_dict({"prompt": ["short"] * 30 + ["x" * 70] + ["short"] * 30})
    config = GRPOConfig(
        "out", bf16=False, num_generations=4, per_device_train_batch_size=8, max_completion_length=96, num_iterations=2,
        eval_strategy="steps", per_device_eval_batch_size=4, save_steps=1, push_to_hub=True,
    )
    trainer = Trainer("model", letter_share, config, data, data.select(range(8)))

    def note_padding(model, args, kwargs):
        if torch.is_grad_enabled():
            print(int((kwargs["attention_mask"] == 0).sum()), file=open("padding.txt", "a"))

    trainer.model.model.register_forward_pre_hook(note_padding, with_kwargs=True)
    try:
        trainer.train()
    finally:
        trainer.model.save_pretrained("out")
"""


def plan(workspace, *arguments):
    return json.loads(workspace.run("grpo-launch", *ON_STAND_INS, "--json", *arguments).check().stdout)


def test_colocated_vllm_is_measured_at_full_length_and_the_next_plan_rests_on_it(make_workspace):
    workspace = make_workspace(gpus=1, vllm=True)
    idle = (workspace.folder / "fake-nvml.txt").read_text()
    workspace.write("busy/fake-nvml.txt", idle.replace(f" {469 * MIB} 0 ", f" {469 * MIB} {5000 * MIB} "))
    workspace.write("noting.py", REWARD)
    with (workspace.folder / "data/train.jsonl").open("a") as data:
        print(json.dumps({"prompt": [{"role": "user", "content": "What is 1 + 1?" + "!" * 20}]}), file=data)
    # Left alone, a fifth of this model's completions end within 64 tokens.
    keys = {"max_completion_length": 64, "per_device_train_batch_size": 16, "mask_truncated_completions": True}
    keys |= {"use_vllm": True, "vllm_mode": "colocate", "save_strategy": "steps", "save_steps": 1, "max_steps": 100}
    workspace.write_recipe(reward_funcs=["noting.noted"], **keys)

    tried = plan(workspace, "--trial", "recipe.yaml")
    trial = tried["trial"]
    assert (tried["basis"], trial["prompt_tokens"], trial["completion_tokens"]) == ("measured", PROMPT_TOKENS + 20, 64)
    assert trial["peak_bytes"]["colocated"]["measured"] == 5000 * MIB < trial["peak_bytes"]["colocated"]["planned"]
    assert all(trial["phase_seconds"]["generate"].values())
    assert trial["phase_seconds"]["reward"]["measured"] >= 1
    assert not (workspace.folder / "out").exists()
    assert [file.parent.name for file in workspace.folder.rglob("*.safetensors")] == ["model"]

    (workspace.folder / "fake-nvml.txt").write_text(idle)
    later = plan(workspace, "--dry-run", "recipe.yaml", "--output_dir", "elsewhere", "--max_steps", "500")
    assert (later["basis"], later["trial"], later["time"]["is_measured"]) == ("measured", trial, True)
    assert plan(workspace, "--dry-run", "recipe.yaml", "--max_completion_length", "65")["trial"] is None


def test_a_script_that_runs_out_is_corrected_at_its_trainer_on_a_2025_release(make_workspace, stack_2025):
    workspace = make_workspace(gpus=1, overlay=stack_2025)
    workspace.write("train.py", SCRIPT)
    tried = plan(workspace, "--ignore", "unsupported-versions", "--trial", "--", "python", "train.py")
    assert {each["key"]: each["to"] for each in tried["corrections"]}["per_device_train_batch_size"] == 4
    assert (tried["trial"]["prompt_tokens"], tried["trial"]["completion_tokens"]) == (70, 96)
    # As the plan has it, whichever rows a micro-batch gets.
    assert set((workspace.folder / "padding.txt").read_text().split()) == {"1"}
    assert not (workspace.folder / "out").exists()
