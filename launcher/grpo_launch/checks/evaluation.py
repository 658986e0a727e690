"""Settings that pass construction, and go wrong only at an evaluation."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.spelling import did_you_mean
from grpo_launch.upstream import evaluation, trl
from grpo_launch.upstream.constraints import mapping_of
from grpo_launch.upstream.trl import BUILT_IN_REWARDS

_METRIC = "metric_for_best_model"

METRIC_NOT_LOGGED = Rule(
    "metric-not-logged",
    Severity.ERROR,
    cause="metric_for_best_model names something that no evaluation returns, so the run ends after the first one.",
    fix="Name eval_reward, or eval_rewards/NAME/mean for one reward function.",
    depends_on=(Dependency.SETTINGS,),
)
METRIC_MISLEADS = Rule(
    "metric-misleads",
    Severity.WARNING,
    cause="The best checkpoint, or the learning rate, follows a metric in a way that does not track progress.",
    fix="Follow eval_reward, and take more of it for better.",
    depends_on=(Dependency.SETTINGS,),
)
EVALUATION_FAILS = Rule(
    "evaluation-fails",
    Severity.ERROR,
    cause="transformers accepts these settings, but fails on them as the trainer first evaluates.",
    fix="Change the key that the message names.",
    depends_on=(Dependency.SETTINGS,),
)
NO_BEST_CHECKPOINT = Rule(
    "no-best-checkpoint",
    Severity.WARNING,
    cause="The best checkpoint is chosen at an evaluation, and this run has none.",
    fix="Set eval_strategy, with an eval_steps within the run.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def metric_is_logged(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    name = _metric(job)
    # Before that release the table of bugs reports every name of GRPO's.
    if not (name and job.settings.evaluates and job.stack.has(trl.EVALUATION_RETURNS_ITS_METRICS)):
        return
    logged = _logged_metrics(job)
    if name in logged or name.startswith(evaluation.OPEN_GROUPS):
        return
    rewards = _reward_names(job)
    has_only_trls_code = job.script.is_trls_own and BUILT_IN_REWARDS.keys() >= set(rewards)
    names_are_known = has_only_trls_code and not job.value("reward_model_name_or_path") and not _has_factory(rewards)
    if name.startswith("rewards/") and name.endswith(("/mean", "/std")) and not names_are_known:
        return
    written = f"{evaluation.PREFIX}{name}"
    yield METRIC_NOT_LOGGED.found(
        f"{_METRIC} is {written}, which TRL does not log, so the run would end after its first evaluation",
        help=did_you_mean(written, [f"{evaluation.PREFIX}{each}" for each in logged], METRIC_NOT_LOGGED.fix),
        keys=[_METRIC],
        notes=[] if has_only_trls_code else ["this does not apply if your own code logs it, as with log_metric"],
        severity=None if has_only_trls_code else Severity.WARNING,
    )


@check
def metric_tracks_progress(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not job.settings.evaluates:
        return
    name = _metric(job) or "loss"
    chooses = job.value("load_best_model_at_end") or job.value("save_strategy") == "best"
    schedules = job.value("lr_scheduler_type") in evaluation.SCHEDULERS_THAT_FOLLOW_A_METRIC
    is_a_reward = name == "reward" or (name.startswith("rewards/") and name.endswith("/mean"))
    if name == "loss" and (chooses or schedules):
        can_follow = job.stack.has(trl.EVALUATION_RETURNS_ITS_METRICS)
        yield METRIC_MISLEADS.found(
            f"{'the best checkpoint' if chooses else 'the learning rate'} follows eval_loss, but GRPO's loss stays "
            "near 0 however good the model is",
            help=f"Set {_METRIC}: eval_reward{'' if can_follow else ', which needs a later TRL'}.",
            keys=[_METRIC, "load_best_model_at_end", "save_strategy", "lr_scheduler_type"],
        )
    elif is_a_reward and chooses and job.value("greater_is_better") is False:
        yield METRIC_MISLEADS.found(
            "with greater_is_better off, the checkpoint with the lowest reward counts as the best",
            help="Remove greater_is_better.",
            keys=["greater_is_better"],
        )
    elif is_a_reward and schedules and mapping_of(job.value, "lr_scheduler_kwargs").get("mode") != "max":
        yield METRIC_MISLEADS.found(
            "the scheduler takes a lower reward for better, so it cuts the learning rate while the reward rises",
            help="Add mode: max to lr_scheduler_kwargs.",
            keys=["lr_scheduler_kwargs", "lr_scheduler_type"],
        )


@check
def evaluation_runs(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.value("eval_on_start") and not job.settings.evaluates and job.script.is_trls_own:
        yield EVALUATION_FAILS.found(
            "eval_on_start is on, but without an eval_strategy TRL's script gives the trainer no data to evaluate",
            help="Set eval_strategy, or remove eval_on_start.",
            keys=["eval_on_start", "eval_strategy"],
            suggestion=Change("there is nothing to evaluate", {"eval_on_start": False}),
        )
    included = job.value("include_for_metrics")
    for key, is_on in (
        ("include_for_metrics", isinstance(included, list) and "inputs" in included),
        ("include_inputs_for_metrics", job.value("include_inputs_for_metrics")),
    ):
        if is_on and job.settings.evaluates:
            yield EVALUATION_FAILS.found(
                f"{key} asks for the batch's input_ids, but GRPO's batch is a list of rows",
                help=f"Remove {key}: the trainer calls no compute_metrics.",
                keys=[key],
                suggestion=Change("nothing reads it", removes=(key,)),
            )


@check
def evaluation_has_a_batch(context: CheckContext) -> Iterator[Finding]:
    job, data = context.job, context.facts.text.data
    split = data.evaluation if data else None
    if not (split and not split.is_sample and job.settings.evaluates and job.value("dataloader_drop_last")):
        return
    completions = split.rows * (job.settings.num_generations_eval or job.settings.num_generations)
    if completions < job.batch.eval_sequences:
        is_needed = _metric(job) or job.value("load_best_model_at_end")
        yield EVALUATION_FAILS.found(
            f"dataloader_drop_last drops the only batch of the evaluation, whose {completions:,} completions do not "
            "fill it, so no metric is measured",
            help="Remove dataloader_drop_last, or lower per_device_eval_batch_size.",
            keys=["dataloader_drop_last", "per_device_eval_batch_size"],
            severity=None if is_needed and job.script.is_trls_own else Severity.WARNING,
        )


@check
def best_checkpoint_is_chosen(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.value("save_strategy") == "best" and not job.settings.evaluates:
        yield NO_BEST_CHECKPOINT.found(
            "save_strategy: best saves only after an evaluation, so this run would write no checkpoint as it goes",
            keys=["save_strategy", "eval_strategy"],
        )


def _metric(job: Job) -> str:
    return str(job.value(_METRIC) or "").removeprefix(evaluation.PREFIX)


def _reward_names(job: Job) -> list[str]:
    names = job.value("reward_funcs") or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def _has_factory(rewards: list[str]) -> bool:
    """What such a one makes is logged under a name of its own."""
    return any(name.startswith("get_") for name in rewards)


def _logged_metrics(job: Job) -> list[str]:
    trls = [name for name in evaluation.TRLS_METRICS if name != "kl" or job.settings.beta]
    names = [name.rpartition(".")[2] for name in _reward_names(job)]
    of_rewards = [pattern.format(name) for name in names for pattern in evaluation.EACH_REWARDS_METRICS]
    return [*evaluation.TRAINERS_METRICS, *trls, *of_rewards]
