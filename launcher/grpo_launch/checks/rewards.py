"""The reward functions against the release, the dataset and the chat template."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.job import Job
from grpo_launch.facts.text import Reward, Split
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.units import plural
from grpo_launch.upstream import trl

_KEY = "reward_funcs"
_MODEL_KEY = "reward_model_name_or_path"
_NOT_PASSED = ("prompt", "completion")
_FEWEST_REASONING_TOKENS = 256  # the lowest default of any release of TRL

NO_REWARD = Rule(
    "no-reward",
    Severity.ERROR,
    cause="There is neither a reward function nor a reward model, so there is nothing to learn from.",
    fix="Set reward_funcs or reward_model_name_or_path.",
)
REWARD_FUNCS_IGNORED = Rule(
    "reward-funcs-ignored",
    Severity.ERROR,
    cause="In some releases, TRL's script gives the trainer only the reward model, and crashes without one.",
    fix=f"Use trl {trl.SCRIPT_DROPS_REWARD_FUNCS.before} or later, or a script of your own.",
)
REWARD_NOT_FOUND = Rule(
    "reward-not-found",
    Severity.ERROR,
    cause="A name in reward_funcs is neither one of this release's own nor a function that can be imported.",
    fix="Name one of TRL's, or your own as module.function. A project's own names need its script, in launch.script.",
)
REWARD_NEEDS_PACKAGE = Rule(
    "reward-needs-package",
    Severity.ERROR,
    cause="A reward function needs a package that is not installed, and says so only after the first generation.",
    fix="Install the package.",
)
REWARD_WEIGHTS_MISMATCH = Rule(
    "reward-weights-mismatch",
    Severity.ERROR,
    cause="reward_weights does not have one weight for each reward.",
    fix="Give one weight to each reward. A reward model counts as one, and comes first.",
    depends_on=(Dependency.SETTINGS,),
)
REWARD_COLUMN_MISSING = Rule(
    "reward-column-missing",
    Severity.ERROR,
    cause="A reward function takes an argument that no column of the dataset supplies.",
    fix="Give the column and the argument the same name.",
    depends_on=(Dependency.DATA,),
)
REWARD_REJECTS_ARGUMENTS = Rule(
    "reward-rejects-arguments",
    Severity.ERROR,
    cause="TRL passes every column, and some values of its own, by keyword. A reward function does not take them all.",
    fix="Add **kwargs to the function's arguments.",
)
REWARD_NEEDS_MESSAGES = Rule(
    "reward-needs-messages",
    Severity.ERROR,
    cause="A reward function reads a completion as a list of messages, but plain prompts get plain completions.",
    fix='Write each prompt as [{"role": "user", "content": ...}], or use a reward that takes text.',
    depends_on=(Dependency.DATA,),
)
TEMPLATE_PREFILLS_THINK = Rule(
    "template-prefills-think",
    Severity.WARNING,
    cause="The chat template writes <think> into the prompt, so a reward that looks for it in a completion scores 0.",
    fix="Take <think> out of the template's generation prompt, or use a reward that does not expect the opening tag.",
    depends_on=(Dependency.TOKENIZER, Dependency.DATA),
)
REASONING_CUT_SHORT = Rule(
    "reasoning-cut-short",
    Severity.WARNING,
    cause="The model is to reason before it answers, but has too few tokens to finish. When every completion of a "
    "group is cut, all score alike and nothing is learned.",
    fix="Raise max_completion_length, and watch completions/clipped_ratio in the first steps.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def rewards_load(context: CheckContext) -> Iterator[Outcome]:
    job, rewards = context.job, context.facts.text.rewards
    if rewards is None:
        return
    if job.script.is_trls_own and job.value(_KEY) and job.stack.has(trl.SCRIPT_DROPS_REWARD_FUNCS):
        message = f"the GRPO script of {job.stack.label('trl')} never gives reward_funcs to the trainer"
        yield REWARD_FUNCS_IGNORED.found(message, keys=[_KEY])
    if not rewards and job.script.is_trls_own:
        keys = [key for key in (_KEY, _MODEL_KEY) if key in job.keys]
        unread = f" that {job.stack.label('trl')} reads" if job.recipe.get(_KEY) else ""
        yield NO_REWARD.found(f"the recipe names no reward{unread}", help=f"Set {' or '.join(keys)}.", keys=keys)
    for reward in rewards:
        if reward.problem:
            yield REWARD_NOT_FOUND.found(f"the reward {reward.name} cannot be loaded: {reward.problem}", keys=[_KEY])
        elif package := reward.missing_package:
            message = f"{reward.name} needs {package}, which is not installed"
            yield REWARD_NEEDS_PACKAGE.found(message, help=f"pip install {package.replace('_', '-')}", keys=[_KEY])


@check
def weights_match_rewards(context: CheckContext) -> Iterator[Outcome]:
    weights, rewards = context.job.value("reward_weights"), context.facts.text.rewards
    if rewards and isinstance(weights, list) and len(weights) != len(rewards):
        yield REWARD_WEIGHTS_MISMATCH.found(
            f"reward_weights has {plural(len(weights), 'weight')} for {plural(len(rewards), 'reward')}",
            keys=["reward_weights", _KEY],
            notes=[f"in order: {', '.join(reward.name for reward in rewards)}"],
        )


@check
def rewards_suit_the_data(context: CheckContext) -> Iterator[Outcome]:
    text = context.facts.text
    splits = [split for split in (text.data.splits if text.data else ()) if "prompt" in split.columns]
    for reward in text.rewards or ():
        for split in splits:
            if findings := list(_against_split(context.job, reward, split)):
                yield from findings
                break  # the next split would only say the same


@check
def think_tag_is_left_to_the_model(context: CheckContext) -> Iterator[Outcome]:
    text = context.facts.text
    has_chats = text.data and any(split.chat_prompts for split in text.data.splits)
    if not (has_chats and text.tokenizer and text.tokenizer.opens_thinking):
        return
    for reward in text.rewards or ():
        if reward.expects_think_tag:
            message = (
                f"the chat template writes <think> into the prompt, but {reward.name} expects it in the completion"
            )
            yield TEMPLATE_PREFILLS_THINK.found(message, keys=[_KEY, "model_name_or_path"])


@check
def reasoning_has_room(context: CheckContext) -> Iterator[Outcome]:
    text, limit = context.facts.text, context.job.settings.max_completion_length
    if not limit or limit >= _FEWEST_REASONING_TOKENS:
        return
    signs = [
        f"{reward.name} pays only for finished reasoning" for reward in text.rewards or () if reward.expects_think_tag
    ]
    if text.tokenizer and text.tokenizer.opens_thinking and text.tokenizer.thinks:
        signs.append("the chat template opens with <think>")
    if signs:
        message = f"max_completion_length is only {plural(limit, 'token')}, but {signs[0]}"
        yield REASONING_CUT_SHORT.found(message, keys=["max_completion_length"])


def _against_split(job: Job, reward: Reward, split: Split) -> Iterator[Finding]:
    are_removed = job.value("remove_unused_columns") is True
    columns = [] if are_removed else [column for column in split.columns if column not in _NOT_PASSED]
    passed = [*trl.reward_arguments(job.stack), *columns]
    # TRL passes `environments` when the script gives it one, which a recipe does not show.
    missing = [name for name in reward.required if name not in (*passed, "environments")]
    if missing and are_removed and set(missing) <= set(split.columns):
        yield REWARD_COLUMN_MISSING.found(
            f"{reward.name} needs the column {', '.join(missing)}, which remove_unused_columns drops",
            help="Set remove_unused_columns to false.",
            keys=["remove_unused_columns", _KEY],
        )
    elif missing:
        yield REWARD_COLUMN_MISSING.found(
            f"{reward.name} needs {', '.join(missing)}, but the {split.name} split has {', '.join(split.columns)}",
            keys=[_KEY],
            notes=[f"besides the columns, TRL passes {', '.join(trl.reward_arguments(job.stack))}"],
            place=reward.place,
        )
    if reward.accepted is not None and (rejected := [name for name in passed if name not in reward.accepted]):
        message = f"{reward.name} is called with {', '.join(rejected)}, which it does not take"
        yield REWARD_REJECTS_ARGUMENTS.found(message, keys=[_KEY], place=reward.place)
    if reward.reads_messages and split.text_prompts and not split.chat_prompts:
        message = f"{reward.name} reads completions as messages, but the prompts are plain text"
        yield REWARD_NEEDS_MESSAGES.found(message, keys=[_KEY], place=reward.place)
