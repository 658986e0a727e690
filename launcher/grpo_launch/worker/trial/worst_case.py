"""The longest prompts, and completions that run to their limit."""

import heapq
from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

from grpo_launch.worker.wrapping import Function, around

_NEVER_STOP = {"ignore_eos": True, "stop_token_ids": [], "stop": []}
_MOST_ROWS = 200_000
_MOST_SLOW_ROWS = 2_000  # of a stream, or with images to decode


def lengthen_vllms_completions(config: Any) -> None:
    """Before the trainer copies `generation_kwargs`. They reach a server as well as an engine in the rank."""
    if getattr(config, "use_vllm", False) and hasattr(config, "generation_kwargs"):
        config.generation_kwargs = {**(config.generation_kwargs or {}), **_NEVER_STOP}


def lengthen_completions(trainer: Any) -> None:
    """Whatever `lengthen_vllms_completions` does not reach."""
    trainer.mask_truncated_completions = False  # it would mask all of them, and TRL trims what is masked
    if generation := getattr(trainer, "generation_config", None):
        generation.min_new_tokens, generation.stop_strings = generation.max_new_tokens, None
    if hasattr(trainer, "llm") and not hasattr(trainer.args, "generation_kwargs"):

        @around(trainer.llm, "generate")
        def _(generate: Function, *args: Any, sampling_params: Any, **kwargs: Any) -> Any:
            sampling_params.ignore_eos = True
            return generate(*args, sampling_params=sampling_params, **kwargs)


def longest_rows(dataset: Any, processing_class: Any, distinct: int, total: int) -> tuple[Any, int | None]:
    """`total` rows, in which the `distinct` longest repeat. And how many were searched, unless that was all."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    is_stream = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    is_table = isinstance(dataset, Sized) and not is_stream
    searched = None

    def sized_rows() -> Iterator[tuple[tuple[int, int], int, Any]]:
        nonlocal searched
        for index, row in enumerate((dataset[index] for index in range(len(dataset))) if is_table else dataset):
            images = [image for image in row.get("images") or [row.get("image")] if image is not None]
            if index >= (_MOST_ROWS if is_table and not images else _MOST_SLOW_ROWS):
                searched = index
                return
            pixels = sum(getattr(image, "width", 0) * getattr(image, "height", 0) for image in images)
            yield (pixels, _tokens(row.get("prompt", ""), tokenizer)), index, row

    chosen = list(islice(cycle(heapq.nlargest(distinct, sized_rows())), total))
    if is_table and hasattr(dataset, "select"):
        return dataset.select([index for _, index, _ in chosen]), searched
    return [row for _, _, row in chosen], searched


def _tokens(prompt: Any, tokenizer: Any) -> int:
    if not isinstance(prompt, str):
        with suppress(Exception):  # the trainer's own error is the one to show, and it may format its prompts itself
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False)
    return len(tokenizer(str(prompt), verbose=False)["input_ids"])
