import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
sys.modules.update(vllm=None, deepspeed=None)
from grpo_launch.worker.workarounds import WORKAROUNDS
WORKAROUNDS["generate-uncheckpointed"]()
import torch, transformers

torch.manual_seed(0)
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=1.0, eos_token_id=None))
arguments = dict(input_ids=torch.tensor([[2, 3, 9, 7]]), max_new_tokens=8)
right = model.train().generate(**arguments).tolist()
model.gradient_checkpointing_enable()
assert type(model).generate.__wrapped__(model, **arguments).tolist() != right, "upstream has no such fault"
assert model.generate(**arguments).tolist() == right
assert model.is_gradient_checkpointing
"""


@pytest.mark.stack
def test_a_checkpointed_model_in_training_generates_what_a_plain_one_does(stack_2025):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(stack_2025), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
