"""The dataset: whether it loads, what its prompts are, and whether there are enough of them."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.checks.tools import environment_supplies_prompts
from grpo_launch.config.job import Job
from grpo_launch.estimate.time.step_count import completions_drawn_at_once
from grpo_launch.facts.text import Data, Flaw, Split
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.units import plural
from grpo_launch.upstream import trl

_LISTED_NAMES = 12
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
_FLAWS = {
    Flaw.NULL: "no prompt",
    Flaw.EMPTY: "an empty prompt",
    Flaw.NOT_A_PROMPT: "a prompt that is neither text nor messages with a role and content",
    Flaw.LAST_ROLE: "a last message that is neither the user's nor the assistant's",
}

NO_DATASET = Rule(
    "no-dataset",
    Severity.ERROR,
    cause="TRL's script needs data to train on, and the recipe names none.",
    fix="Set dataset_name to a folder of data files or a dataset on the Hub.",
)
DATASET_DOES_NOT_LOAD = Rule(
    "dataset-does-not-load",
    Severity.ERROR,
    cause="The data is there, but not in a form that `datasets.load_dataset` reads with these arguments.",
    fix="The message says what to change.",
    depends_on=(Dependency.DATA,),
)
CSV_COLUMNS_SHIFTED = Rule(
    "csv-columns-shifted",
    Severity.WARNING,
    cause="Where a CSV file's rows have more fields than its header, `datasets` gives the names to the last ones.",
    fix="Name every field in the header, quote fields that hold a comma, and remove commas that end a row.",
    depends_on=(Dependency.DATA,),
)
SPLIT_MISSING = Rule(
    "split-missing",
    Severity.ERROR,
    cause="The dataset has no split of the name that training or evaluation asks for.",
    fix="Name a split that it has. In a folder, a file's name gives its split: train.jsonl, test.jsonl.",
    depends_on=(Dependency.DATA,),
)
PROMPT_COLUMN_MISSING = Rule(
    "prompt-column-missing",
    Severity.ERROR,
    cause="The trainer reads its prompts from a column named prompt, which the dataset lacks.",
    fix="Rename the column that holds the prompts, or build it in a script. A CSV file must start with its header.",
    depends_on=(Dependency.DATA,),
)
UNUSABLE_PROMPTS = Rule(
    "unusable-prompts",
    Severity.ERROR,
    cause="Some rows have no prompt that can be generated from. The run ends when it draws the first of them.",
    fix="Fix or remove those rows. A prompt is text, or a list of messages that each have a role and content.",
    depends_on=(Dependency.DATA,),
)
MISSPELT_ROLE = Rule(
    "misspelt-role",
    Severity.WARNING,
    cause="A message's role differs from a usual one only in spelling. Many chat templates leave such a message out.",
    fix="Write system, user and assistant in lower case, with nothing around them.",
    depends_on=(Dependency.DATA,),
)
MIXED_PROMPTS = Rule(
    "mixed-prompts",
    Severity.ERROR,
    cause="Some prompts are text and others lists of messages, but TRL treats a batch as its first row.",
    fix="Give every prompt the same form.",
    depends_on=(Dependency.DATA,),
)
CHATS_STORED_AS_TEXT = Rule(
    "chats-stored-as-text",
    Severity.WARNING,
    cause="The prompts are text that spells out a list of messages, so the model is shown brackets and quotes.",
    fix="Save the data as JSON Lines or Parquet, with the messages as a list. CSV cannot hold one.",
    depends_on=(Dependency.DATA,),
)
DATASET_SMALLER_THAN_BATCH = Rule(
    "dataset-smaller-than-batch",
    Severity.ERROR,
    cause="TRL drops a partial batch. With less data than one batch it takes no step, and still saves the model.",
    fix="Add or repeat rows, or lower the batch size, the accumulation or the number of ranks.",
    depends_on=(Dependency.DATA, Dependency.SETTINGS),
)
STREAMING_UNSUPPORTED = Rule(
    "streaming-unsupported",
    Severity.ERROR,
    cause=f"The trainer takes a streamed dataset only from trl {trl.TRAINS_ON_STREAMS.since}.",
    fix=f"Turn streaming off, or use trl {trl.TRAINS_ON_STREAMS.since} or later.",
    depends_on=(Dependency.DATA,),
)
STREAMING_WITHOUT_MAX_STEPS = Rule(
    "streaming-without-max-steps",
    Severity.ERROR,
    cause="A stream has no length, so the trainer cannot work out its steps or its learning-rate schedule.",
    fix="Set max_steps, or turn streaming off.",
    depends_on=(Dependency.DATA, Dependency.SETTINGS),
)
PROMPTS_TRUNCATED = Rule(
    "prompts-truncated",
    Severity.WARNING,
    cause="max_prompt_length cuts the start off longer prompts, which is where the system prompt stands.",
    fix="Raise max_prompt_length to the longest prompt, or filter the long prompts out.",
    depends_on=(Dependency.DATA, Dependency.TOKENIZER, Dependency.SETTINGS),
)


@check
def dataset_loads(context: CheckContext) -> Iterator[Outcome]:
    job, data = context.job, context.facts.text.data
    if data is None:
        is_named = job.value("dataset_name") or job.value("datasets")
        if job.script.is_trls_own and not is_named and not job.keys["dataset_name"].required:  # else a missing key
            yield NO_DATASET.found("the recipe names no dataset", keys=["dataset_name"])
        return
    if not job.script.is_trls_own:  # another script may well use load_from_disk, or make its own test split
        if data.obstacle and not data.splits:
            yield Skipped("dataset", data.obstacle.message)
        yield from (Skipped("dataset", f"it has no split {name}") for name in data.missing_splits.values())
        return
    if data.obstacle and data.key and job.value(data.key):
        suggestion = data.obstacle.suggestion if "datasets" in job.keys else None
        yield DATASET_DOES_NOT_LOAD.found(
            data.obstacle.message, help=data.obstacle.help, keys=[data.key], suggestion=suggestion
        )
    for key, name in data.missing_splits.items():
        is_for_evaluation = key == "dataset_test_split"
        yield SPLIT_MISSING.found(
            f"{data.name} has no split named {name}; it has {_listed(data.split_names) or 'none'}",
            help=_evaluation_help(data) if is_for_evaluation else None,
            keys=[key, *(["eval_strategy"] if is_for_evaluation else []), *_keys(data)],
        )


@check
def prompts_are_usable(context: CheckContext) -> Iterator[Outcome]:
    data = context.facts.text.data
    if data is None:
        return
    for split in data.splits:
        if split.rows and "prompt" not in split.columns and not environment_supplies_prompts(context.job):
            yield _missing_prompt_column(data, split)
            return
        yield from _flaws(data, split)
    if data.has_shifted_columns:
        message = f"the rows of {data.name} have more fields than its header, so the prompts may be another column's"
        yield CSV_COLUMNS_SHIFTED.found(message, keys=_keys(data))


@check
def every_prompt_was_measured(context: CheckContext) -> Iterator[Outcome]:
    text = context.facts.text
    if text.data and (sampled := [split for split in text.data.splits if split.is_sample]):
        if rows := sampled[0].rows:
            yield Skipped("prompt lengths", f"only the first {plural(rows, 'row')} of the stream were read")
        else:
            yield Skipped("prompts", "reading the script's stream could use up its rows")
    elif text.has_uncounted_images:
        yield Skipped("prompt lengths", "the prompts hold images whose size, or whose processor, is not known")


@check
def data_fills_a_batch(context: CheckContext) -> Iterator[Outcome]:
    job, data = context.job, context.facts.text.data
    if data is None or data.train is None or data.train.is_sample:
        return
    rows, batch = data.train.rows - data.held_out_rows, job.batch
    if not rows:
        yield DATASET_SMALLER_THAN_BATCH.found(f"{data.name} has no rows to train on", keys=_keys(data))
    if not job.stack.has(trl.SAMPLER_DROPS_A_PARTIAL_BATCH):
        return
    completions = completions_drawn_at_once(job)
    if 0 < rows < (prompts := completions // batch.num_generations):
        yield DATASET_SMALLER_THAN_BATCH.found(
            f"{data.name} has {plural(rows, 'row')} to train on, but one batch takes {plural(prompts, 'prompt')}",
            keys=[*_keys(data), "per_device_train_batch_size", "gradient_accumulation_steps"],
            notes=[
                f"{completions:,} completions on {plural(batch.ranks, 'rank')}, {batch.num_generations} to a prompt",
                "TRL drops a partial batch, so the run would take no step and save the untrained model",
            ],
        )


@check
def stream_can_be_trained_on(context: CheckContext) -> Iterator[Outcome]:
    job, data = context.job, context.facts.text.data
    key = _streaming_key(job) if data is None or data.key else None
    if key is None and not (data and data.key is None and data.is_streamed):
        return
    keys = [key] if key else []
    whole = Change("the dataset is loaded whole instead of streamed", {key: False}) if key else None
    if not job.stack.has(trl.TRAINS_ON_STREAMS):
        message = f"the dataset is streamed, which the trainer refuses in {job.stack.label('trl')}"
        yield STREAMING_UNSUPPORTED.found(message, keys=keys, suggestion=whole)
    elif job.settings.max_steps <= 0:
        message = "the dataset is streamed, but max_steps is not set"
        yield STREAMING_WITHOUT_MAX_STEPS.found(message, keys=[*keys, "max_steps"], suggestion=whole)


@check
def prompts_are_kept_whole(context: CheckContext) -> Iterator[Outcome]:
    job, text = context.job, context.facts.text
    limit, longest = job.settings.max_prompt_length, text.longest_prompt_tokens
    if not (text.data and limit and longest and limit < longest and job.stack.has(trl.TRUNCATES_PROMPTS)):
        return
    cut = sum(split.prompts_longer_than(limit) for split in text.data.splits)
    rows = sum(split.rows for split in text.data.splits)
    yield PROMPTS_TRUNCATED.found(
        f"max_prompt_length {limit:,} cuts the start off {cut:,} of {plural(rows, 'prompt')}; "
        f"the longest has {longest:,} tokens",
        keys=["max_prompt_length"],
        suggestion=Change("no prompt is cut", {"max_prompt_length": longest}),
    )


def _streaming_key(job: Job) -> str | None:
    key = "streaming" if job.value("datasets") else "dataset_streaming"
    is_honoured = job.script.is_trls_own and job.stack.has(trl.SCRIPT_HONOURS_STREAMING)
    return key if is_honoured and job.value(key) else None


def _missing_prompt_column(data: Data, split: Split) -> Finding:
    message = f"the {split.name} split of {data.name} has no prompt column; it has {_listed(split.columns) or 'none'}"
    help = None
    if split.columns and (found := [name for sign, name in _SEPARATORS.items() if sign in split.columns[0]]):
        help = f"The file is separated by {found[0]}, so `datasets` reads it as one column. Save it with commas."
    elif near := [column for column in split.columns if column.strip(" \ufeff").lower() in ("prompt", "prompts")]:
        help = f"Rename the column {near[0]!r} to 'prompt'."
    elif split.rows == 1:
        help = "The whole file was read as one row. Write one JSON object on each line, each with a prompt."
    return PROMPT_COLUMN_MISSING.found(message, help=help, keys=_keys(data))


def _flaws(data: Data, split: Split) -> Iterator[Finding]:
    where = f"the {split.name} split of {data.name}"
    for rows in split.flawed:
        if rows.flaw is Flaw.MISSPELT_ROLE:
            message = f"{where} has {plural(rows.count, 'row')} with a role like {rows.detail!r}"
            yield MISSPELT_ROLE.found(f"{message}, first row {rows.first_row:,}", keys=_keys(data))
        elif rows.flaw in _FLAWS:
            yield UNUSABLE_PROMPTS.found(
                f"{where} has {plural(rows.count, 'row')} with {_FLAWS[rows.flaw]}, first row {rows.first_row:,}",
                keys=_keys(data),
                notes=[f"row {rows.first_row:,} has {rows.detail}"] if rows.detail else [],
            )
    if split.text_prompts and split.chat_prompts:
        forms = f"{plural(split.text_prompts, 'text prompt')} and {plural(split.chat_prompts, 'chat')}"
        yield MIXED_PROMPTS.found(f"{where} has {forms}", keys=_keys(data))
    elif split.chats_as_text and split.chats_as_text == split.text_prompts:
        message = f"every prompt in {where} is a list of messages written out as text"
        yield CHATS_STORED_AS_TEXT.found(message, keys=_keys(data))


def _evaluation_help(data: Data) -> str:
    supply = "Set test_split_size" if data.key == "datasets" else "Set dataset_test_split to a split that it has"
    return f"{supply}, or set eval_strategy to 'no'."


def _keys(data: Data) -> list[str]:
    return [data.key] if data.key else []


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(name[:60] for name in names[:_LISTED_NAMES]) + more
