"""Bugs in loading models and data, in evaluation and in resuming."""

from grpo_launch.upstream import faults
from grpo_launch.upstream.bugs.bug import Bug, Effect, Run, Trace, shared, trl
from grpo_launch.upstream.evaluation import TRAINERS_METRICS
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import RLOO, TRAINER_FILE
from grpo_launch.upstream.trl import EVALUATION_RETURNS_ITS_METRICS


def _pins_a_revision(run: Run) -> bool:
    return run.is_trls_script and run.value("model_revision") not in (None, "main")


def _follows_a_metric_of_trls(run: Run) -> bool:
    name = run.value("metric_for_best_model")
    return bool(name) and not str(name).endswith(TRAINERS_METRICS)


def _evaluation_needs_training_groups(run: Run) -> bool:
    batch = run.number("per_device_eval_batch_size", 1) * run.ranks
    return bool(
        batch % run.num_generations and not batch % (run.number("num_generations_eval", 0) or run.num_generations)
    )


BUGS = (
    Bug(
        "imports-what-is-not-installed",
        faults.EVERY_PACKAGE_SEEMS_INSTALLED,
        Effect.CRASH,
        "any settings",
        "takes every optional package for installed, and fails to import one that is not",
        "import_utils.py",
        trace=Trace("No module named '", r"/trl/\S+ <module>$|^$", "'(?:vllm_ascend|weave|mergekit|llm_blender)'"),
        code="unsupported-versions",  # which the check of the releases reports
    ),
    Bug(
        "use-cache-reaches-any-model",
        (trl(None, "0.20"),),
        Effect.CRASH,
        "a model whose config has no use_cache, given by name",
        "passes use_cache to its constructor",
        "__init__",
        trace=Trace("unexpected keyword argument 'use_cache'", rf"{TRAINER_FILE} __init__ .* from_pretrained"),
    ),
    Bug(
        "seed-worker-takes-more",
        (trl("0.17", "0.18.2"), VersionRange("transformers", since="4.52")),
        Effect.CRASH,
        "data loader workers",
        "seeds them through a function that now takes more arguments",
        "get_train_dataloader",
        when=lambda run: run.value("dataloader_num_workers"),
        keys=("dataloader_num_workers",),
        trace=Trace("seed_worker() missing 2 required", is_raised=False),
        avoid={"dataloader_num_workers": 0},
    ),
    Bug(
        "collator-cannot-be-pickled",
        (trl(None, "0.18.2"),),
        Effect.CRASH,
        "data loader workers that are spawned",
        "has a collator that cannot be pickled",
        "identity",
        keys=("dataloader_num_workers",),
        trace=Trace("Trainer.__init__.<locals>.data_collator"),
        avoid={"dataloader_num_workers": 0},
    ),
    Bug(
        "two-sources-load-neither",
        (shared("0.22", "0.24"),),
        Effect.CRASH,
        "both datasets and dataset_name in TRL's script",
        "loads neither",
        "main",
        when=lambda run: run.is_trls_script and run.value("datasets") and run.value("dataset_name"),
        keys=("dataset_name", "datasets"),
        trace=Trace("local variable 'dataset'", r"/trl/scripts/\w+\.py main$"),
    ),
    Bug(
        "tokenizer-ignores-the-revision",
        (shared("0.26", "1.13").but(RLOO, since="1.5"),),
        Effect.BIAS,
        "a model_revision in TRL's script",
        "loads the tokenizer and its chat template from the main branch",
        "__init__",
        when=_pins_a_revision,
        keys=("model_revision",),
    ),
    Bug(
        "reward-model-gets-the-revision",
        (shared("0.26", "1.18").but(RLOO, since="1.5"),),
        Effect.CRASH,
        "a model_revision and a reward model in TRL's script",
        "looks for the policy's revision in the reward model's repository",
        "__init__",
        when=lambda run: _pins_a_revision(run) and run.value("reward_model_name_or_path"),
        surely=lambda run: False,  # a folder has no revisions
        keys=("model_revision", "reward_model_name_or_path"),
    ),
    Bug(
        "first-evaluation-runs-as-training",
        (trl("0.17", "0.18"),),
        Effect.BIAS,
        "eval_on_start and gradient accumulation",
        "treats that evaluation as training, so the first step may train on its completions",
        "#3337",
        when=lambda run: run.value("eval_on_start") and run.steps_between_generations > 1,
        keys=("eval_on_start",),
        avoid={"eval_on_start": False},
    ),
    Bug(
        "evaluation-before-a-step",
        (trl("0.22", "0.27.1"),),
        Effect.CRASH,
        "eval_on_start and a loss other than dapo or cispo, or Liger's",
        "divides by a number of accumulation steps that only training sets",
        "#4852",
        when=lambda run: (
            run.value("eval_on_start") and (run.uses_liger_loss or run.value("loss_type") not in ("dapo", "cispo"))
        ),
        keys=("eval_on_start", "loss_type"),
        trace=Trace("no attribute 'current_gradient_accumulation_steps'", r" prediction_step |^$"),
        avoid={"eval_on_start": False},
    ),
    Bug(
        "evaluation-needs-training-groups",
        (trl("0.26", "0.26.1"),),
        Effect.CRASH,
        "an evaluation batch that only num_generations_eval divides",
        "checks it against num_generations, and rejects it",
        "#4682",
        when=lambda run: run.evaluates and _evaluation_needs_training_groups(run),
        keys=("num_generations_eval", "per_device_eval_batch_size"),
    ),
    Bug(
        "lone-evaluation-has-no-spread",
        (trl("0.26", "0.27"),),
        Effect.MISREPORT,
        "num_generations_eval: 1",
        "takes the deviation of one reward, so the evaluation's loss is NaN",
        "_generate_and_score_completions",
        when=lambda run: run.evaluates and run.value("num_generations_eval") == 1,
        keys=("num_generations_eval",),
    ),
    Bug(
        "best-model-misses-grpos-metrics",
        (shared(None, EVALUATION_RETURNS_ITS_METRICS.since),),
        Effect.CRASH,
        "a metric_for_best_model such as eval_reward",
        "logs its own metrics without returning them, and stops after the first evaluation",
        "#5811",
        when=lambda run: run.evaluates and _follows_a_metric_of_trls(run),
        surely=lambda run: run.is_trls_script,  # a callback or a subclass can add the metric
        keys=("metric_for_best_model",),
        trace=Trace(
            "which is not found in the evaluation metrics", matching=r"set to 'eval_rewards?\b(?!.*'eval_reward)"
        ),
    ),
    Bug(
        "resume-finds-no-batch",
        (trl("0.16", "0.17"),),
        Effect.CRASH,
        "num_iterations above 1 and a checkpoint from between two generations",
        "resumes with a batch that it never made",
        "#3148",
        when=lambda run: run.resumed_step % run.num_iterations,
        keys=("num_iterations", "resume_from_checkpoint"),
        trace=Trace("'NoneType' object is not subscriptable", rf"{TRAINER_FILE} compute_loss$"),
    ),
    Bug(
        "resume-shifts-the-generations",
        (shared("0.17", "1.18"),),
        Effect.BIAS,
        "a checkpoint from between two generations",
        "restarts its count, so generations no longer line up with the batches of prompts",
        "_prepare_inputs",
        when=lambda run: run.resumed_step * run.accumulation_steps % run.steps_between_generations,
        keys=("resume_from_checkpoint", "num_iterations", "steps_per_generation"),
    ),
    Bug(
        "wandb-cannot-type-messages",
        (shared("1.15", "1.21"),),
        Effect.CRASH,
        "log_completions to wandb, and messages that differ in their keys, as with images or tools",
        "puts them in a table that wandb rejects",
        "#8983",
        when=lambda run: (
            run.value("log_completions")
            and "wandb" in str(run.value("report_to"))
            and (run.has_images or run.calls_tools)
        ),
        surely=lambda run: False,
        keys=("log_completions", "report_to"),
        trace=Trace("Data row contained incompatible types", r"/trl/\S+ log "),
        avoid={"log_completions": False},
    ),
    Bug(
        "evaluations-share-their-names",
        (shared(None, "1.21"),),
        Effect.MISREPORT,
        "several evaluation datasets",
        "logs the rewards of all under the same names",
        "log",
    ),
)
