"""Attaches to any trainer that scores completions with rewards, and keeps it from saving, reporting or pushing."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from grpo_launch.protocol.rehearsal import THE_REST, Limit, Phase, Problem, ProblemKind, Request
from grpo_launch.worker import keep_nothing
from grpo_launch.worker.nothing_to_train import why_nothing_trains
from grpo_launch.worker.rehearsal import no_gpu, places, shortcuts
from grpo_launch.worker.rehearsal.attribution import MadeUp, users_running_files
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.rehearsal.steps import Steps
from grpo_launch.worker.wrapping import around

# What GRPOTrainer, RLOOTrainer and their subclasses share. No class is named.
_INTERFACE = ("reward_funcs", "reward_func_names", "num_generations", "_generate_and_score_completions")
_QUIET = {
    "disable_tqdm": True,
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_pin_memory": False,
}


def install(module: Any, request: Request, reporter: Reporter, tensors: HollowTensors, writer: Writer) -> None:
    base = module.Trainer
    keep_nothing.forbid_saving(base)
    shortcuts.skip_repeated_micro_batches(base)
    reporter.patch("trl.trainer.utils", _hide_the_table_of_completions)

    def attach(trainer: Any) -> None:
        reporter.report.trainer = type(trainer).__name__
        if not all(hasattr(trainer, name) for name in _INTERFACE):
            reporter.end_with(Limit(THE_REST, f"{type(trainer).__name__} is not a trainer that can be rehearsed"))
        if not any(isinstance(each, Steps) for each in trainer.callback_handler.callbacks):
            _remove_trackers(trainer)
            Steps(trainer, request, reporter, tensors, writer)

    @around(base, "__init__")
    def _(construct: Any, trainer: Any, model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        if args is not None:
            _turn_off_outputs(args, reporter)
            no_gpu.replace_kernels(reporter, trainer, args)
        tensors.hollows_everything = True
        construct(trainer, model, args, *others, **kwargs)

    @around(base, "evaluate")  # a script may ask for a baseline first
    def _(evaluate: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        attach(trainer)
        return evaluate(trainer, *args, **kwargs)

    @around(base, "train")
    def _(train: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> None:
        try:
            attach(trainer)
            reporter.enter(Phase.SETUP)
            reporter.skip("saving", "no checkpoint was written, and nothing after train() was run")
            if resume_from_checkpoint:
                reporter.skip("resuming", "the checkpoint was not read")
            if reason := why_nothing_trains(trainer):
                place = places.cause_of_freezing(reason, users_running_files())
                reporter.end_with(Problem(ProblemKind.NO_GRADIENT, reason, True, Phase.SETUP, place=place))
            train(trainer, None, *args, **kwargs)
        except Exception as error:
            reporter.end_with(
                reporter.classify(error, MadeUp.TENSOR_VALUES if reporter.made_up_values else MadeUp.NOTHING)
            )
        reporter.end_with(Limit(THE_REST, f"{type(trainer).__name__} has a training loop of its own"))


def _turn_off_outputs(config: Any, reporter: Reporter) -> None:
    vars(config).update({key: value for key, value in _QUIET.items() if hasattr(config, key)})
    reporter.output_dirs.append(Path(config.output_dir).absolute())
    keep_nothing.silence(config, reporter.folder / "output")


def _hide_the_table_of_completions(utils: Any) -> None:
    """It would bury the findings under pages of written text. It is still drawn, since that can fail."""
    if hasattr(utils, "print_prompt_completions_sample"):

        @around(utils, "print_prompt_completions_sample")
        def _(show: Any, *args: Any, **kwargs: Any) -> None:
            with redirect_stdout(io.StringIO()):
                show(*args, **kwargs)


def _remove_trackers(trainer: Any) -> None:
    keep_nothing.remove_trackers(trainer)
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "PrinterCallback":  # the figures of a hollow model mean nothing
            trainer.remove_callback(callback)
