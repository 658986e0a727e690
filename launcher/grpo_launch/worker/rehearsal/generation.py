"""Stands in for transformers' own generation."""

from types import SimpleNamespace
from typing import Any

import torch

from grpo_launch.worker.rehearsal.attribution import NotRehearsedError
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.reporter import Reporter


def install(reporter: Reporter, writer: Writer) -> None:
    def generate(_model: Any, inputs: Any = None, generation_config: Any = None, *_args: Any, **options: Any) -> Any:
        def option(name: str) -> Any:
            return options.get(name) or getattr(generation_config, name, None)

        prompts = options.get("input_ids", inputs)
        if prompts is None or option("return_dict_in_generate"):
            raise NotRehearsedError("generate() only turns token ids into token ids here")
        prompts = prompts.repeat_interleave(option("num_return_sequences") or 1, dim=0)
        completions = [prompts.new_tensor(each) for each in writer.write(len(prompts), option("max_new_tokens"))]
        padding = getattr(writer.tokenizer, "pad_token_id", None) or 0
        return torch.cat([prompts, torch.nn.utils.rnn.pad_sequence(completions, True, padding)], dim=1)

    def generate_batch(_model: Any, inputs: Any, generation_config: Any = None, **_options: Any) -> dict[int, Any]:
        completions = writer.write(len(inputs), getattr(generation_config, "max_new_tokens", None))
        return {index: SimpleNamespace(generated_tokens=tokens) for index, tokens in enumerate(completions)}

    def patch(module: Any) -> None:
        module.GenerationMixin.generate, module.GenerationMixin.generate_batch = generate, generate_batch

    reporter.patch("transformers.generation.utils", patch)
