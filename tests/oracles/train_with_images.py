"""TRL's own script, but with a processor that loads without torchvision."""

from pathlib import Path

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config

from tests.cpu_stack.tiny_vision import load_processor


def length(completions, **_):
    return [float(len(turns[0]["content"])) for turns in completions]


if __name__ == "__main__":
    data, config, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
    config.model_init_kwargs = {"dtype": model.dtype, "attn_implementation": model.attn_implementation}
    GRPOTrainer(
        model=model.model_name_or_path,
        args=config,
        train_dataset=load_dataset(data.dataset_name, split=data.dataset_train_split),
        processing_class=load_processor(Path(model.model_name_or_path)),
        peft_config=get_peft_config(model),
        reward_funcs=length,
    ).train()
