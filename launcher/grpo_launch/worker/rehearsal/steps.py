"""Leads one trainer through its probes, two optimizer steps and an evaluation."""

from collections.abc import Mapping
from typing import Any, NoReturn

from transformers import TrainerCallback

from grpo_launch.protocol.rehearsal import Input, Outcome, Phase, Problem, ProblemKind, Request
from grpo_launch.worker.masks import pad_as_planned
from grpo_launch.worker.rehearsal import shortcuts, tools
from grpo_launch.worker.rehearsal.completions import FULL_LENGTH, Writer
from grpo_launch.worker.rehearsal.gradients import GradientWatch
from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors
from grpo_launch.worker.rehearsal.peaks import PhasePeaks
from grpo_launch.worker.rehearsal.probes import Batch, Probes, describe, filled_with
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.rehearsal.rewards import Rewards
from grpo_launch.worker.rehearsal.rows import Row
from grpo_launch.worker.wrapping import around, do_nothing

STEPS = 2
TOKENS_WHERE_UNLIMITED = 1024


class Steps(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, trainer: Any, request: Request, reporter: Reporter, tensors: HollowTensors, writer: Writer
    ) -> None:
        self._trainer, self._reporter, self._tensors, self._writer = trainer, reporter, tensors, writer
        pad_as_planned(trainer)
        self._peaks = PhasePeaks(tensors)
        self._rewards = Rewards(trainer, reporter, tensors, writer)
        self._probes = Probes(trainer, request, reporter, writer, self._rewards)
        self._longest: Row | None = None
        writer.processor = trainer.processing_class
        writer.max_tokens = trainer.args.max_completion_length or TOKENS_WHERE_UNLIMITED
        if not trainer.args.max_completion_length:
            reporter.skip("completions of full length", "max_completion_length is not set", changes_memory=True)
        tools.watch(trainer, reporter)
        shortcuts.skip_repeated_scoring(trainer)
        shortcuts.score_one_evaluation_batch(trainer)
        around(trainer, "_generate_and_score_completions")(self._measure_prompts)
        around(trainer, "_generate_and_score_completions")(self._generate_and_score)
        around(trainer, "compute_loss")(self._compute_loss)
        trainer._move_model_to_vllm = do_nothing
        trainer.args.ds3_gather_for_generation = False
        # At these two, callbacks upload and launch things.
        trainer.callback_handler.on_save = lambda _args, _state, control: control
        trainer.callback_handler.on_train_end = self._finish
        trainer.callback_handler.callbacks += [self._peaks, self]

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self._gradients = GradientWatch(self._trainer)

    def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
        """Both steps generate, even if one generation would serve them: only the second finds the states there."""
        if hasattr(self._trainer, "_step"):
            self._trainer._step = 0

    def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        self._reporter.enter(Phase.OPTIMIZER_STEP)
        gradients = self._reporter.report.gradients = self._gradients.before_the_optimizer_steps()
        if len(gradients.without_gradient) == gradients.parameters:
            message = f"the optimizer has {gradients.parameters} parameters, and none gets a gradient"
            self._reporter.end_with(Problem(ProblemKind.NO_GRADIENT, message, True, Phase.BACKWARD))

    def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        self._reporter.report.steps_done = state.global_step
        self._reporter.report.input = None
        self._reporter.enter(Phase.LOG)
        self._reporter.say(f"step {state.global_step} of {STEPS} is done")
        is_last = control.should_training_stop or state.global_step >= STEPS
        evaluates = args.eval_strategy == "epoch" or (
            args.eval_strategy == "steps" and state.eval_steps <= state.max_steps
        )
        control.should_training_stop = is_last
        control.should_log |= is_last and args.logging_strategy != "no"
        control.should_evaluate = is_last and evaluates

    def on_epoch_end(self, _args: Any, _state: Any, control: Any, **_kwargs: Any) -> None:
        control.should_evaluate = False

    def on_evaluate(self, *_args: Any, **_kwargs: Any) -> None:
        self._peaks.enter(None)
        self._reporter.report.input = None
        self._reporter.report.has_evaluated = True

    def _measure_prompts(self, generate_and_score: Any, batch: Batch) -> Any:
        scored, report = generate_and_score(batch), self._reporter.report
        if isinstance(scored, Mapping) and "prompt_mask" in scored:
            report.prompt_tokens = max(report.prompt_tokens, int(scored["prompt_mask"].sum(dim=1).max()))
        return scored

    def _generate_and_score(self, generate_and_score: Any, batch: Batch) -> Any:
        is_training = self._trainer.model.training
        self._writer.is_for_the_policy = True
        if is_training and self._longest is None:
            with self._tensors.hollowing(everything=False), shortcuts.without_the_model(self._trainer, self._reporter):
                self._longest = self._probes.run(generate_and_score, batch)
        self._reporter.report.input = Input(
            chosen_for="the first batch of the evaluation", completion_kind=FULL_LENGTH.kind
        )
        if is_training and self._longest:
            batch = filled_with(self._longest, batch)
            self._reporter.report.input = describe(self._longest, FULL_LENGTH)
        self._writer.prepare_the_longest_batch()
        self._enter(Phase.SCORE if is_training else Phase.EVALUATE)
        scored = generate_and_score(batch)
        self._writer.is_for_the_policy = False
        return scored

    def _compute_loss(self, compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
        self._enter(Phase.BACKWARD if self._trainer.model.training else Phase.EVALUATE)
        return compute_loss(*args, **kwargs)

    def _enter(self, phase: Phase) -> None:
        self._peaks.enter(phase.value)
        self._reporter.enter(phase)

    def _finish(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        report = self._reporter.report
        if report.steps_done < STEPS:
            self._reporter.skip("a second step", f"training ended after {report.steps_done}", changes_memory=True)
        report.reward_seconds_per_completion = self._rewards.seconds_per_completion
        if self._reporter.counts_memory:
            report.resting_bytes = self._peaks.resting_bytes
            report.peak_bytes = {Phase(phase): peak for phase, peak in self._peaks.peak_bytes.items()}
        self._reporter.end(Outcome.FINISHED)
