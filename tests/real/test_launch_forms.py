"""Every way to write the command trains, through the user's own launcher."""

import shlex

import pytest

# TRL's own script, as a user's fork of it would be.
SCRIPT = """
    import os

    from datasets import load_dataset
    from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser

    import rewards

    arguments, config, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
    data = load_dataset(arguments.dataset_name)["train"]
    trainer = GRPOTrainer(model.model_name_or_path, rewards.letter_share, config, train_dataset=data)
    trainer.train()
    trainer.save_model()
    print(f"deepspeed={trainer.is_deepspeed_enabled} greeting={os.environ.get('GREETING')}")
"""
ZERO2 = '{"train_batch_size": "auto", "gradient_accumulation_steps": "auto", "zero_optimization": {"stage": 2}}'


@pytest.fixture(scope="module")
def project(make_workspace):
    workspace = make_workspace(gpus=1)
    workspace.write("train.py", SCRIPT)
    workspace.write("zero2.json", ZERO2)
    workspace.write_recipe("trl.yaml", max_steps=1)
    # The script's parser would reject the key `launch`, so it runs only if it is given the resolved recipe.
    workspace.write_recipe("own.yaml", max_steps=1, reward_funcs=None, launch={"margin_gib": 1})
    return workspace


@pytest.mark.parametrize(
    ("line", "prints"),
    [
        ("--num_processes 1 -m train --config own.yaml", "deepspeed=False"),
        pytest.param(
            "-- accelerate launch --num_processes 1 train.py --config own.yaml",
            "deepspeed=False",
            marks=pytest.mark.slow,
        ),
        ("-- env GREETING=hello python train.py --config own.yaml", "greeting=hello"),
        pytest.param(
            "-- torchrun --nproc_per_node 1 train.py --config own.yaml", "deepspeed=False", marks=pytest.mark.slow
        ),
        (
            "-- deepspeed --num_gpus 1 train.py --config own.yaml --deepspeed zero2.json --ddp_backend gloo",
            "deepspeed=True",
        ),
        ("-- trl grpo --config trl.yaml", "Training completed"),
    ],
    ids=["swapped", "accelerate", "python", "torchrun", "deepspeed", "trl"],
)
def test_it_trains(project, request, line, prints):
    output_dir = f"out-{request.node.callspec.id}"

    run = project.launch(*shlex.split(line), "--output_dir", output_dir).check()

    assert prints in run.output
    assert project.weight_change(output_dir) > 1e-3
