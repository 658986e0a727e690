import pytest

from grpo_launch.config.script import Script
from grpo_launch.findings import Dependency
from grpo_launch.script import examine_script
from tests.builders import make_stack

SCRIPT = """\
import trl, transformers

if __name__ == "__main__":
    parser = trl.TrlParser((trl.ScriptArguments, trl.GRPOConfig, trl.ModelConfig))
    _, config, model_args = parser.parse_args_and_config()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path)
    {}
    trl.GRPOTrainer(model=model, args=config).train()
"""


@pytest.mark.parametrize(
    ("line", "is_sure", "is_open"),
    [
        ("pass", False, False),
        ("model.gradient_checkpointing_enable()", True, False),
        ("model.activation_checkpointing_enable()", True, False),
        ("if config.gradient_checkpointing: model.gradient_checkpointing_enable()", False, False),
        ("if model.num_parameters() > 1e9: model.gradient_checkpointing_enable()", False, True),
        ("model.gradient_checkpointing_enable(); model.gradient_checkpointing_disable()", False, True),
        ("import peft; peft.prepare_model_for_kbit_training(model)", False, True),
    ],
)
def test_checkpointing_that_is_turned_on_in_the_model_is_seen(tmp_path, line, is_sure, is_open):
    (tmp_path / "train.py").write_text(SCRIPT.format(line))
    script = examine_script(Script(str(tmp_path / "train.py"), is_module=False), make_stack(), installed=False)
    assert (script.checkpoints_its_model, Dependency.MODEL in script.overrides) == (is_sure, is_open)
