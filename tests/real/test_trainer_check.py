"""Scripts that build their config and their prompts in Python, run untouched."""

import json
import re

import pytest

SCRIPT = """
    import json, pickle, random, sys
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from rewards import letter_share

    class Trainer(GRPOTrainer):
        pass

    def noisy(batch):
        texts = [f"{{text}} {{random.randrange(9)}}" for text in batch["prompt"]]
        return {{"prompt": [[{{"role": "user", "content": text}}] for text in texts]}}

    def main():
        data = Dataset.from_dict({{"prompt": [f"what is {{n}} and {{n}}?" for n in range({rows})]}})
        data.set_transform(noisy)
        settings = dict(
            output_dir=sys.argv[1], bf16=False, max_steps=2, learning_rate=0.01, num_generations=4, logging_steps=1,
            per_device_train_batch_size=4, max_completion_length=16, report_to="none", save_strategy="no",
        )
        config = GRPOConfig(**settings | {settings})
        trainer = Trainer("model", reward_funcs=letter_share, args=config, train_dataset=data, {extra})
        trainer.train()
        trainer.save_model()
        assert pickle.loads(pickle.dumps(main)) is main
        seen = {{"argv": sys.argv, "path": sys.path, "name": __name__, "batch": config.per_device_train_batch_size}}
        json.dump(seen, open(f"{{config.output_dir}}/seen-{{config.process_index}}.json", "w"))

    if __name__ == "__main__":
        main()
"""
HIDDEN_VLLM = ("--ignore", "unsupported-versions")  # its metadata shows through the overlay
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}


def write_script(workspace, rows=16, extra="", **settings):
    workspace.write("train.py", SCRIPT.format(rows=rows, settings=settings, extra=extra))


def seen(workspace, folder, rank=0):
    return json.loads((workspace.folder / folder / f"seen-{rank}.json").read_text())


def checked_plan(workspace):
    [path] = workspace.folder.rglob("trainer-check.json")
    return json.loads(path.read_text())["plan"]


def test_a_healthy_script_trains_to_the_same_weights_as_under_plain_python(make_workspace):
    workspace = make_workspace(gpus=1)
    workspace.env["JUDGE_API_KEY"] = "made-up-value"
    write_script(workspace, run_name="made-up-value at http://me:made-up-password@localhost")
    workspace.run("python", "train.py", "plain").check()
    run = workspace.launch("--", "python", "train.py", "out").check()

    assert checked_plan(workspace)["verdict"] == "ready"
    assert checked_plan(workspace)["recipe"]["run_name"] == "<redacted> at http://me:<redacted>@localhost"
    assert set(re.findall(r"warning\[(.*?)\]", run.output)) == {"cpu-build"}  # which the stand-ins overrule
    assert run.output.count("warning[cpu-build]") == 1
    assert workspace.weight_change("out", "model") > 0
    assert workspace.weight_change("out", "plain") == 0
    assert seen(workspace, "out") == {**seen(workspace, "plain"), "argv": ["train.py", "out"]}


def test_a_cap_that_would_cut_completions_is_corrected_on_two_ranks(make_workspace):
    workspace = make_workspace(vllm=True)
    write_script(workspace, vllm_max_model_length=44, generation_kwargs={"ignore_eos": True}, **COLOCATED)
    run = workspace.launch("--launch.strategy", "zero3", "train.py", "out").check()

    plan = checked_plan(workspace)
    assert [correction["key"] for correction in plan["corrections"]] == ["vllm_max_model_length"]
    assert {"completions-cut-short", "zero3-engine-init"} <= {finding["code"] for finding in plan["findings"]}
    assert [step["completions/min_length"] for step in run.steps] == [16, 16]
    assert workspace.weight_change() > 0


def test_less_data_than_one_batch_is_refused_on_every_rank(workspace):
    write_script(workspace, rows=1)
    run = workspace.launch("--", "torchrun", "--nproc_per_node", "2", "train.py", "out").check(3)
    assert checked_plan(workspace)["verdict"] == "refused"
    assert run.stderr.rindex("error[dataset-smaller-than-batch]") > run.stderr.rindex("ChildFailedError")
    assert not run.steps
    assert not (workspace.folder / "out" / "model.safetensors").exists()


@pytest.mark.slow
def test_after_running_out_the_trainer_check_splits_the_batch_that_deepspeed_derived_on_a_2025_release(
    make_workspace, stack_2025
):
    workspace = make_workspace(overlay=stack_2025)
    deepspeed = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    write_script(workspace, deepspeed={**deepspeed, "zero_optimization": {"stage": 2}})
    source = (
        (workspace.folder / "train.py")
        .read_text()
        .replace(
            "    pass\n",
            "    def training_step(self, *args):\n"
            "        if self.args.per_device_train_batch_size > 2:\n"
            "            import torch\n"
            "            raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB.')\n"
            "        assert self.model_wrapped.train_batch_size() == 8\n"
            "        return super().training_step(*args)\n",
        )
    )
    workspace.write("train.py", source)
    run = workspace.launch(
        *HIDDEN_VLLM, "--launch.retries", "1", "--", "torchrun", "--nproc_per_node", "2", "train.py", "out"
    ).check()
    assert [seen(workspace, "out", rank)["batch"] for rank in (0, 1)] == [2, 2]
    assert len(run.steps) == 2


def test_inspect_plans_for_the_named_gpus_from_one_process_and_trains_nothing(workspace):
    # The batch divides only over the four ranks, and bf16 needs a GPU that this process does not have.
    lora = "peft_config=__import__('peft').LoraConfig(r=4)"
    write_script(workspace, extra=lora, per_device_train_batch_size=1, bf16=True, tf32=True, **COLOCATED)
    before = set(workspace.folder.iterdir())
    flags = ("--gpus", "4xL4", "--inspect", "--json", "--save-recipe", "saved.yaml")
    plan = json.loads(workspace.run("grpo-launch", *flags, "train.py", "out").check().stdout)
    assert "script: train.py" in (workspace.folder / "saved.yaml").read_text()
    assert (plan["verdict"], len(plan["gpus"]), plan["recipe"]["lora_r"]) == ("ready", 4, 4)
    assert plan["commands"][-1]["argv"][-2:] == ["train.py", "out"]
    assert plan["engine"]["kv_tokens"] > 0
    assert {path.name for path in set(workspace.folder.iterdir()) - before} <= {"__pycache__", ".cache", "saved.yaml"}


def test_a_trainer_without_a_config_is_checked_like_any_other(workspace):
    workspace.write(
        "train.py",
        """
        from datasets import Dataset
        from trl import GRPOTrainer
        from rewards import letter_share

        GRPOTrainer("model", letter_share, train_dataset=Dataset.from_dict({"prompt": ["one"]})).train()
        """,
    )
    run = workspace.run("grpo-launch", "--gpus", "2xL4", "--inspect", "train.py").check(3)
    assert "error[dataset-smaller-than-batch]" in run.stdout


@pytest.mark.slow
def test_zero_that_the_launcher_chose_takes_the_precision_of_a_config_in_code_on_a_2025_release(
    make_workspace, stack_2025
):
    workspace = make_workspace(gpus=1, overlay=stack_2025)
    write_script(workspace, bf16=True, max_steps=1)
    run = workspace.launch(*HIDDEN_VLLM, "--launch.strategy", "zero2", "--", "python", "train.py", "out").check()
    assert "warning[deepspeed-precision-too-late]" in run.output
    assert len(run.steps) == 1


def test_a_plain_dry_run_never_runs_the_script(workspace):
    workspace.write("train.py", "open('ran', 'w')\nfrom trl import GRPOTrainer")
    workspace.run("grpo-launch", "--gpus", "4xL4", "train.py").check()
    assert not (workspace.folder / "ran").exists()


def test_a_fault_of_ours_at_the_trainer_check_warns_and_the_run_goes_on(make_workspace):
    workspace = make_workspace(gpus=1)
    write_script(workspace)
    sabotage = "import os\nopen(os.environ['GRPO_LAUNCH_ATTEMPT'] + '/trainer-check-request.json', 'w').write('{')\n"
    workspace.write("train.py", sabotage + (workspace.folder / "train.py").read_text())
    run = workspace.launch("--", "python", "train.py", "out").check()
    assert "trainer check failed, and the run goes on" in run.stderr
    assert len(run.steps) == 2


@pytest.mark.stack
def test_preflight_corrects_a_copy_and_raises_on_a_refusal(tiny_model, tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig

    import grpo_launch

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    data = Dataset.from_dict({"prompt": ["two and two"] * 8})
    config = GRPOConfig(str(tmp_path), bf16=False, max_completion_length=64, vllm_max_model_length=32, **COLOCATED)

    result = grpo_launch.preflight(model, config, train_dataset=data, gpus="1xL4")
    assert result.verdict == "corrected"
    assert (config.vllm_max_model_length, result.config.vllm_max_model_length) == (32, 128)

    with pytest.raises(grpo_launch.RefusedError, match="batch") as refusal:
        grpo_launch.preflight(model, config, train_dataset=data.select([0]), gpus="2xL4")
    assert refusal.value.plan.verdict == "refused"

    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    with pytest.raises(grpo_launch.RefusedError, match="embedding-mismatch"):
        grpo_launch.preflight(model, config, train_dataset=data, gpus="1xL4")
