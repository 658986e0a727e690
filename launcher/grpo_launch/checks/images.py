"""Images: whether each can be read, has its place in the prompt, and is the same to vLLM as to the trainer."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.facts.text import Data, Flaw, Split
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Workaround
from grpo_launch.units import plural
from grpo_launch.upstream import trl, vllm

_DEPENDS_ON = (Dependency.DATA, Dependency.MODEL)

IMAGE_PLACEHOLDERS = Rule(
    "image-placeholders",
    Severity.ERROR,
    cause="Each image needs one placeholder in its prompt. Otherwise the run stops when that row comes up, or trains "
    "without the image.",
    fix='Keep the images in a column named `image` or `images`, with a {"type": "image"} part for each. '
    "TRL adds the parts itself where the user's message is plain text.",
    depends_on=_DEPENDS_ON,
)
UNUSABLE_IMAGE = Rule(
    "unusable-image",
    Severity.ERROR,
    cause="An image that is missing, damaged or of a shape that the processor rejects stops the run at its row.",
    fix="Replace the image, or filter the row out.",
    depends_on=_DEPENDS_ON,
)
IMAGES_WITHOUT_VISION = Rule(
    "images-without-vision",
    Severity.ERROR,
    cause="TRL hands whatever is in a column named `image` or `images` to the model's processor, and this model has "
    "only a tokenizer.",
    fix="Use a model that takes images, or rename the column.",
    depends_on=_DEPENDS_ON,
)
IMAGE_TOKENS_DIFFER = Rule(
    "image-tokens-differ",
    Severity.ERROR,
    cause="vLLM loads the processor from the model's files, and never sees the settings that a script gives its own. "
    "The run then stops, or samples from one image and trains on another.",
    fix="Resize the images in the dataset instead, or save the model with the changed processor and train that copy.",
    depends_on=(*_DEPENDS_ON, Dependency.ENGINE),
)
IMAGES_EXPANDED_TWICE = Rule(
    "images-expanded-twice",
    Severity.WARNING,
    cause="TRL sends vLLM a prompt that holds each image's tokens already, and vLLM adds them again. It then samples "
    "from a longer prompt than the one that is trained on, which may not fit its length.",
    fix="With vllm_mode: colocate, a workaround has them added once.",
    depends_on=(*_DEPENDS_ON, Dependency.ENGINE),
)
TOWER_SYNC = Rule(
    "vision-tower-sync",
    Severity.ERROR,
    cause="transformers has renamed the weights of this vision tower and vLLM has not, so the first weight sync fails.",
    fix="With vllm_mode: colocate, a workaround translates the names.",
    depends_on=(Dependency.MODEL, Dependency.ENGINE),
)
IMAGE_TRUNCATED = Rule(
    "image-truncated",
    Severity.ERROR,
    cause="A prompt that has lost some of its image tokens no longer matches its images, and stops the run.",
    fix="Raise max_prompt_length, or use smaller images.",
    depends_on=(*_DEPENDS_ON, Dependency.SETTINGS),
)
TILED_IMAGES = Rule(
    "tiled-images",
    Severity.ERROR,
    cause="This model's processor cuts a large image into tiles, and TRL cannot tell which tiles belong to which row.",
    fix="Resize the images to one tile, or use another model.",
    depends_on=_DEPENDS_ON,
)
LARGEST_IMAGE = Rule(
    "largest-image",
    Severity.NOTE,
    cause="Memory and vLLM's length are planned for the rows with the most image tokens.",
    fix="Half the width and height takes a quarter of the tokens and pixels. That changes what the model sees, so "
    "resize the dataset yourself if you want it.",
)


@check
def images_are_usable(context: CheckContext) -> Iterator[Finding]:
    data, model = context.facts.text.data, context.facts.model
    if data is None or not context.facts.text.has_images:
        return
    if model and not model.has_vision and not model.estimate_reason:
        yield IMAGES_WITHOUT_VISION.found(f"{data.name} has images, but {model.name} takes none", keys=_keys(data))
        return
    for split in data.splits:
        for rows in split.flawed:
            where = f"the {split.name} split of {data.name} has {plural(rows.count, 'row')}"
            first = f"row {rows.first_row:,}"
            if rows.flaw is Flaw.PLACEHOLDERS:
                message = f"{where} whose placeholders do not match the images: {first} has {rows.detail}"
                yield IMAGE_PLACEHOLDERS.found(message, keys=_keys(data))
            elif rows.flaw is Flaw.BAD_IMAGE:
                yield UNUSABLE_IMAGE.found(f"{where} with a bad image: in {first}, {rows.detail}", keys=_keys(data))
            elif rows.flaw is Flaw.ABSENT_IMAGE and context.facts.machine.is_here:
                message = f"{where} with an image that is not there: {first} names {rows.detail}"
                yield UNUSABLE_IMAGE.found(message, keys=_keys(data))


@check
def engine_sees_the_same_images(context: CheckContext) -> Iterator[Finding]:
    data = context.facts.text.data
    for split in data.splits if data and context.job.engine else ():
        if image := split.images and split.images.resized_apart:
            yield IMAGE_TOKENS_DIFFER.found(
                f"the {image.stored} image in {_row(split, image.row)} is {image.script_tokens:,} tokens to the "
                f"script's processor, but {image.files_tokens:,} to vLLM's",
                keys=["use_vllm"],
            )
            return


@check
def images_are_expanded_once(context: CheckContext) -> Iterator[Finding]:
    job, stack = context.job, context.job.stack
    if not (job.engine and context.facts.text.has_images and stack.has(trl.SENDS_EXPANDED_PROMPTS)):
        return
    is_colocated = job.engine.mode is EngineMode.COLOCATE
    if is_colocated or stack.has(trl.SERVER_EXPANDS_PROMPTS):
        workaround = Workaround("vLLM leaves an expanded prompt as it is", patch="expand-images-once")
        yield IMAGES_EXPANDED_TWICE.found(
            f"with {stack.label('trl')}, vLLM would see each image's tokens twice",
            keys=["use_vllm"],
            workaround=workaround if is_colocated and stack.has(vllm.EXPANSION_RETURNS_NO_TEXT) else None,
        )


@check
def tower_can_be_synced(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (job.engine and model and model.family.has_siglip_tower and job.stack.has(*trl.SYNC_MISNAMES_SIGLIP)):
        return
    is_colocated = job.engine.mode is EngineMode.COLOCATE
    is_certain = not is_colocated and "transformers" in job.stack.stated
    yield TOWER_SYNC.found(
        f"vLLM does not know the names that {job.stack.label('transformers')} gives this model's vision tower",
        keys=["use_vllm", "vllm_mode"],
        severity=None if is_certain else Severity.WARNING,
        workaround=Workaround("vLLM takes either name", patch="siglip-names") if is_colocated else None,
        suggestion=None
        if is_colocated
        else Change("the workaround reaches only that engine", {"vllm_mode": "colocate"}),
    )


@check
def images_are_kept_whole(context: CheckContext) -> Iterator[Finding]:
    job, text = context.job, context.facts.text
    limit = job.settings.max_prompt_length if job.stack.has(trl.TRUNCATES_PROMPTS_WITH_IMAGES) else None
    if limit and text.heaviest_rows and (row := text.heaviest_rows[0]).tokens > limit:
        yield IMAGE_TRUNCATED.found(
            f"max_prompt_length is {limit:,}, but the images of row {row.row:,} alone are {row.tokens:,} tokens",
            keys=["max_prompt_length"],
            suggestion=Change("no prompt is cut", {"max_prompt_length": text.longest_prompt_tokens}),
        )


@check
def tiles_stay_with_their_row(context: CheckContext) -> Iterator[Finding]:
    rows = context.facts.text.heaviest_rows if context.job.stack.has(trl.LOSES_COUNT_OF_TILES) else ()
    if tiled := next(((row.row, image) for row in rows for image in row.images if image.tiles > 1), None):
        row, image = tiled
        message = f"the {image.stored} image in row {row:,} becomes {image.tiles} tiles of {image.tile}"
        yield TILED_IMAGES.found(message, keys=["model_name_or_path"])


@check
def largest_image(context: CheckContext) -> Iterator[Finding]:
    data, model = context.facts.text.data, context.facts.model
    largest = [(split, split.images.largest) for split in data.splits if split.images] if data else []
    if data and largest and not (model and model.family.images_have_one_size):
        split, row = max(largest, key=lambda pair: pair[1].tokens)
        message = f"the largest image, {row.images[0].stored} in {_row(split, row.row)}, is {row.tokens:,} tokens"
        yield LARGEST_IMAGE.found(message, keys=_keys(data))


def _row(split: Split, row: int) -> str:
    return f"row {row:,} of the {split.name} split"


def _keys(data: Data) -> list[str]:
    return [data.key] if data.key else []
