"""A real launch of an adapter that was loaded for inference, which would otherwise exit 0 and change no tensor."""

SCRIPT = """
    import peft, torch
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer
    from rewards import letter_share

    def base():
        return AutoModelForCausalLM.from_pretrained("model")

    def trainer(model, beta=0.0, **given):
        config = GRPOConfig("out", bf16=False, max_steps=1, max_completion_length=4, report_to="none", beta=beta,
                            save_strategy="no", logging_steps=1)
        return GRPOTrainer(model, letter_share, config, load_dataset("data", split="train"), **given)

    def refuses(trainer):
        try:
            trainer.train()
        except SystemExit as end:
            return end.code == 3

    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(base(), lora).save_pretrained("adapter")

    thawed_late = trainer(base().requires_grad_(False))
    thawed_late.model.requires_grad_(True)
    assert not refuses(thawed_late)
    model = base()
    assert refuses(trainer(model, peft_config=lora, optimizers=(torch.optim.AdamW(model.parameters()), None)))
    trainer(peft.PeftModel.from_pretrained(base(), "adapter"), beta=0.1).train()
"""


def test_only_a_trainer_with_nothing_to_train_is_refused(make_workspace):
    workspace = make_workspace(gpus=1)
    workspace.write("train.py", SCRIPT)
    run = workspace.launch("--", "python", "train.py").check(3)
    assert "error[nothing-to-train]: every parameter is frozen: the adapter" in run.stderr
    assert len(run.steps) == 1
