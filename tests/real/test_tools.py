"""The examples with a tool and with an environment, their faulty twins and a faulty rollout_func, in one launch."""

import json
import re
import shutil
from pathlib import Path

SCRIPT = """
    import json, pathlib
    import datasets, transformers, trl
    from train_in_an_environment import Quiz
    from train_with_tools import add
    from rewards import letter_share

    def last_turn(completions, **columns):
        return letter_share([turns[-1:] for turns in completions])

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            completions, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            if "tool_response" not in self.processing_class.decode(prompt_ids[0]):  # a random model calls no tool
                call = self.processing_class.encode(f"<tool_call>\\n{json.dumps(self.call)}\\n</tool_call><|im_end|>")
                completions = [list(call) for _ in completions]
            return completions, *rest

    def train(name, call=None, template="qwen3", kind=Trainer, **given):
        tokenizer = transformers.AutoTokenizer.from_pretrained("model")
        if template:
            tokenizer.chat_template = pathlib.Path(trl.__path__[0], f"chat_templates/{template}.jinja").read_text()
        config = trl.GRPOConfig(name, bf16=False, max_steps=1, learning_rate=0.01, num_generations=2, logging_steps=1,
            per_device_train_batch_size=2, max_completion_length=176, report_to="none", save_strategy="no")
        rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "1 + 2?"}], "answer": "3"}] * 4)
        try:
            trainer = kind("model", last_turn, config, rows, processing_class=tokenizer, **given)
        except SystemExit as refusal:
            return print(f"{name} exits with {refusal.code}")
        trainer.call = call
        trainer.train()
        trainer.save_model()

    class Forgetful(Quiz):
        def reset(self, answer):
            pass

    def one_for_each_group(prompts, trainer):
        return {"prompt_ids": [[5]], "completion_ids": [[5]], "logprobs": [[0.0]]}

    train("faulty-tool", template=None, tools=[add])
    train("faulty-environment", environment_factory=Forgetful)
    train("tool", {"name": "add", "arguments": {"a": 1, "b": 2}}, tools=[add])
    train("environment", {"name": "guess", "arguments": {"number": 3}}, environment_factory=Quiz)
    train("rollout", kind=trl.GRPOTrainer, rollout_func=one_for_each_group)
"""


def test_tools_and_environments_train_and_each_fault_is_named(make_workspace):
    workspace = make_workspace(gpus=1)
    for example in Path(__file__).parents[2].glob("recipes/train_*.py"):
        shutil.copy(example, workspace.folder)
    config = workspace.folder / "model" / "config.json"
    longer = json.loads(config.read_text()) | {"max_position_embeddings": 4096}
    config.write_text(json.dumps(longer))
    workspace.write("train.py", SCRIPT)
    run = workspace.launch("--", "python", "train.py").check(1)

    assert re.findall(r"(\S+) exits with 3", run.output) == ["faulty-tool", "faulty-environment"]
    errors = re.findall(r"error\[(.*?)\]", run.stderr)
    assert errors == ["template-cannot-call-tools", "unusable-environment", "completions-miscounted"]
    assert "the rollout_func one_for_each_group returned 1 completion for 2 prompts" in run.stderr
    assert [(step["tools/call_frequency"], step["tools/failure_frequency"]) for step in run.steps] == [(1, 0)] * 2
    assert workspace.weight_change("tool") > 0
    assert workspace.weight_change("environment") > 0
