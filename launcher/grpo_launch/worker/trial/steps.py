"""A trial's steps: how many, on what, and what they took."""

import math
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from grpo_launch.protocol.heartbeat import read_heartbeats
from grpo_launch.protocol.trial import RankTrial
from grpo_launch.worker.masks import pad_as_planned
from grpo_launch.worker.trial import worst_case


class Steps:
    """A TrainerCallback."""

    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder, config = trainer, folder, trainer.args
        self._limits: list[str] = []
        self._step_ends: list[tuple[float, dict[str, float]]] = []  # when, and the seconds of each phase until then
        self._prompt_tokens: list[int] = []
        self._completion_tokens: list[int] = []
        self._evaluates = config.eval_strategy != "no" and trainer.eval_dataset is not None

        # Two, unless a generation lasts for several: the second one must meet the optimizer's state.
        accumulation = config.gradient_accumulation_steps
        micro_steps = getattr(config, "steps_per_generation", None) or accumulation
        config.max_steps = 1 + math.ceil(micro_steps * getattr(config, "num_iterations", 1) / accumulation)
        config.eval_strategy = config.save_strategy = type(config.save_strategy)("no")
        config.load_best_model_at_end = trainer.shuffle_dataset = False

        prompts = math.ceil(
            config.per_device_train_batch_size * config.world_size * micro_steps / config.num_generations
        )
        generations = math.ceil(config.max_steps * accumulation / micro_steps)
        if trainer.train_dataset is not None:
            trainer.train_dataset = self._longest(trainer.train_dataset, prompts, prompts * generations)
        worst_case.lengthen_completions(trainer)
        pad_as_planned(trainer)
        self._prepare_inputs, trainer._prepare_inputs = trainer._prepare_inputs, self._prepare_and_measure

    def on_step_end(self, *_: Any, **__: Any) -> None:
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            cuda.synchronize()
        heartbeat = read_heartbeats(self._folder).get(os.getpid())
        self._step_ends.append((time.monotonic(), heartbeat.phase_seconds if heartbeat else {}))

    def finish(self) -> None:
        trainer, config = self._trainer, self._trainer.args
        if len(self._step_ends) < config.max_steps:
            raise RuntimeError(f"the script stopped its training after {len(self._step_ends)} of the trial's steps")
        if self._evaluates:
            given = trainer.eval_dataset
            rows = math.ceil(config.per_device_eval_batch_size * config.world_size / self._evaluation_generations)
            for dataset in given.values() if isinstance(given, Mapping) else [given]:
                trainer.evaluate(self._longest(dataset, rows, rows))
        (_, before), (_, after) = self._step_ends[0], self._step_ends[-1]
        RankTrial(
            step_seconds=[end - start for (start, _), (end, _) in pairwise(self._step_ends)],
            phase_seconds={phase: seconds - before.get(phase, 0) for phase, seconds in after.items()},
            prompt_tokens=max(self._prompt_tokens, default=None),
            completion_tokens=min(self._completion_tokens, default=None),
            limits=self._limits,
        ).write(self._folder, config.process_index)
        trainer.accelerator.wait_for_everyone()
        with suppress(AttributeError):  # a server that the user started must be able to take another trainer
            getattr(trainer, "vllm_generation", trainer).vllm_client.close_communicator()

    @property
    def _evaluation_generations(self) -> int:
        return int(getattr(self._trainer.args, "num_generations_eval", None) or self._trainer.args.num_generations)

    def _longest(self, dataset: Any, distinct: int, total: int) -> Any:
        rows, searched = worst_case.longest_rows(dataset, self._trainer.processing_class, distinct, total)
        if searched:
            self._limits.append(f"no prompt is longer than the longest of the first {searched:,} rows")
        return rows

    def _prepare_and_measure(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._prepare_inputs(*args, **kwargs)
        if isinstance(batch, Mapping) and {"prompt_mask", "completion_mask"} <= batch.keys():
            self._prompt_tokens.append(int(batch["prompt_mask"].sum(dim=1).max()))
            self._completion_tokens.append(batch["completion_mask"].shape[1])  # padding takes memory too
        return batch
