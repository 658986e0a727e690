"""Leaves out the passes through the model that would only repeat the one before, at a second or so each."""

import ast
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.wrapping import around

# The method that gives each token's log-probability, under its two names.
_SCORING = ("_get_per_token_logps_and_entropies", "_get_per_token_logps")


def skip_repeated_micro_batches(base: Any) -> None:
    """The last of a step is its longest. It runs after one other, so that it finds gradients already there."""
    passes: Counter[int] = Counter()  # by step

    @around(base, "training_step")
    def _(train: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = trainer.state.global_step
        for _ in range(0 if passes[step] else _passes_of_later_steps(trainer)):
            train(trainer, model, inputs, *args, **kwargs)
            trainer._step += 1  # so that the next one is of the same generation
        if trainer.accelerator.sync_gradients or passes[step] < _passes_before_the_last(trainer):
            passes[step] += 1
            return train(trainer, model, inputs, *args, **kwargs)
        model.train()
        trainer._prepare_inputs(inputs)
        if trainer.is_deepspeed_enabled:
            model.micro_steps += 1
        return torch.zeros(())


def _passes_before_the_last(trainer: Any) -> int:
    """ZeRO-3 prefetches only in the third training pass after a scoring pass, or once two have run in a row."""
    is_counted = trainer.state.global_step > 0
    if _uses_zero3(trainer):
        if trainer.args.gradient_accumulation_steps == 2:
            return 1
        if is_counted and getattr(trainer, "_has_scored_with_the_policy", False):
            return 2
    return int(is_counted)


def _passes_of_later_steps(trainer: Any) -> int:
    """Where one generation serves several steps, ZeRO-3 may reach that pass only in a later one."""
    if not (_uses_zero3(trainer) and hasattr(trainer, "_step")):
        return 0
    passes = (getattr(trainer.args, "steps_per_generation", None) or 1) * getattr(trainer, "num_iterations", 1)
    has_scored = getattr(trainer, "_has_scored_with_the_policy", False)
    wanted = 2 if trainer.state.global_step == 0 else 3 if has_scored else 0
    return max(0, min(passes, wanted) - int(trainer.args.gradient_accumulation_steps))


def _uses_zero3(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)


def skip_repeated_scoring(trainer: Any) -> None:
    for name in _scoring_methods(trainer):

        @around(trainer, name)
        def _(score: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return score(model, *args, **kwargs)
            if model is not getattr(trainer, "ref_model", None):
                trainer._has_scored_with_the_policy = True
            return score(_Replaying(model), *args, **kwargs)


def score_one_evaluation_batch(trainer: Any) -> None:
    @around(trainer, "evaluation_loop")
    def _(evaluate: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return evaluate(_FirstBatch(dataloader), *args, **kwargs)


@contextmanager
def without_the_model(trainer: Any, reporter: Reporter) -> Iterator[None]:
    """Every log-probability is 0."""

    def zeros(results: int, _model: Any, input_ids: Any, _mask: Any, logits_to_keep: int, *_: Any, **__: Any) -> Any:
        reporter.note_made_up_values()
        blank = torch.zeros(len(input_ids), logits_to_keep)
        return (blank,) * results if results > 1 else blank

    with ExitStack() as stack:
        for name in _scoring_methods(trainer):
            stand_in = functools.partial(zeros, _results_of(getattr(type(trainer), name)))
            stack.enter_context(mock.patch.object(trainer, name, stand_in))
        yield


def _scoring_methods(trainer: Any) -> list[str]:
    """A subclass's own is left to run as it is."""
    return [name for name in _SCORING if getattr(type(trainer), name, print).__module__.startswith("trl.")]


def _results_of(function: Any) -> int:
    """What comes with the log-probabilities differs by release, and the annotations do not say."""
    last = inspect.getsource(function).rpartition("return ")[2]
    returned = ast.parse(last, mode="eval").body
    return len(returned.elts) if isinstance(returned, ast.Tuple) else 1


class _Replaying:
    """A model that answers from its second answer on, while the shape stays. The first is not kept, as in TRL."""

    def __init__(self, model: Any) -> None:
        self._model, self._calls = model, 0
        self._kept: dict[Any, Any] = {}

    def __call__(self, **inputs: Any) -> Any:
        shape = inputs["input_ids"].shape
        self._calls += 1
        if self._calls == 1:
            return self._model(**inputs)
        if shape not in self._kept:
            self._kept = {shape: self._model(**inputs)}
        return self._kept[shape]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _FirstBatch:
    def __init__(self, dataloader: Any) -> None:
        self._dataloader = dataloader

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataloader, 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataloader, name)
