"""The tokenizer against the model, the recipe and the chat template."""

from collections.abc import Iterator, Mapping
from typing import Any

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.job import Job
from grpo_launch.facts.text import Flaw, Split, Tokenizer
from grpo_launch.findings import Change, Dependency, Rule, Severity
from grpo_launch.units import plural
from grpo_launch.upstream import trl
from grpo_launch.upstream.constraints import mapping_of

_MODEL_KEY = "model_name_or_path"
_KEYS_WITH_TOKEN_IDS = ("generation_kwargs", "model_init_kwargs")
_TOKEN_ID_ENDINGS = ("token_id", "token_ids", "words_ids", "suppress_tokens", "logit_bias")

TOKENIZER_EXCEEDS_EMBEDDING = Rule(
    "tokenizer-exceeds-embedding",
    Severity.ERROR,
    cause="The tokenizer has ids for which the model has no embedding. The run crashes when it meets one.",
    fix="Use the model's own tokenizer, or call resize_token_embeddings and save the model before training.",
    depends_on=(Dependency.MODEL, Dependency.TOKENIZER),
)
TOKEN_ID_OUT_OF_VOCABULARY = Rule(
    "token-id-out-of-vocabulary",
    Severity.ERROR,
    cause="The recipe names a token id that this model or its tokenizer does not have.",
    fix="Look the token up in this model's tokenizer: ids do not carry over from one model to another.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL),
)
NO_PAD_TOKEN = Rule(
    "no-pad-token",
    Severity.ERROR,
    cause="The tokenizer has no pad token, so prompts cannot be batched. In later releases the EOS token stands in.",
    fix="Set pad_token in the model's tokenizer_config.json, or tokenizer.pad_token in the script.",
    depends_on=(Dependency.TOKENIZER,),
)
NO_EOS_TOKEN = Rule(
    "no-eos-token",
    Severity.ERROR,
    cause="The tokenizer has no EOS token, by which TRL finds the end of a completion.",
    fix="Set eos_token in the model's tokenizer_config.json.",
    depends_on=(Dependency.TOKENIZER,),
)
DOUBLE_BOS = Rule(
    "double-bos",
    Severity.NOTE,
    cause="Prompts start with the BOS token and the tokenizer adds another, which the model was not trained on.",
    fix=f"Leave the BOS token out of plain prompts. For chats, trl {trl.ENGINE_IS_FED_RENDERED_TEXT.before} adds none.",
    depends_on=(Dependency.TOKENIZER, Dependency.DATA),
)
TURN_END_DOES_NOT_STOP = Rule(
    "turn-end-does-not-stop",
    Severity.WARNING,
    cause="The chat template ends a turn with a token that is not an EOS token, so completions may run to their limit.",
    fix=f"Make it the eos_token in tokenizer_config.json, or use trl {trl.END_OF_TURN_ENDS_A_COMPLETION.since}.",
    depends_on=(Dependency.TOKENIZER, Dependency.DATA),
)
FINISHED_COMPLETIONS_MASKED = Rule(
    "finished-completions-masked",
    Severity.ERROR,
    cause="Generation stops on a token that TRL does not take for EOS, so finished completions count as truncated.",
    fix="Make it the eos_token in the model's tokenizer_config.json, or turn mask_truncated_completions off.",
    depends_on=(Dependency.SETTINGS, Dependency.TOKENIZER, Dependency.DATA),
)
NO_CHAT_TEMPLATE = Rule(
    "no-chat-template",
    Severity.ERROR,
    cause="The prompts are lists of messages, but the tokenizer has no chat template to turn them into text.",
    fix="Use the model's instruct variant, put a chat_template.jinja in its folder, or make the prompts plain text.",
    depends_on=(Dependency.TOKENIZER, Dependency.DATA),
)
CHAT_TEMPLATE_FAILS = Rule(
    "chat-template-fails",
    Severity.ERROR,
    cause="The chat template raises an error on some prompts, or does not finish. The run ends at the first of them.",
    fix="Give the messages the roles and the order that the template asks for, or fix the template.",
    depends_on=(Dependency.TOKENIZER, Dependency.DATA),
)


@check
def tokenizer_fits_the_embedding(context: CheckContext) -> Iterator[Outcome]:
    tokenizer, model = context.facts.text.tokenizer, context.facts.model
    if tokenizer is None or model is None or tokenizer.largest_id < model.vocab_size:
        return
    sizes = f"the tokenizer has {tokenizer.largest_id + 1:,} tokens, but the model embeds only {model.vocab_size:,}"
    used = {f"a prompt of the {split.name} split holds": split.largest_token_id for split in _splits(context)}
    used |= {
        f"the {role} token has": token.id for role, token in (("pad", tokenizer.pad), ("EOS", tokenizer.eos)) if token
    }
    for user, token_id in used.items():
        if token_id is not None and token_id >= model.vocab_size:
            yield TOKENIZER_EXCEEDS_EMBEDDING.found(f"{sizes}, and {user} the id {token_id}", keys=[_MODEL_KEY])
            return
    # Gemma 3's small models, for one, ship with an added image token that they cannot embed.
    only_added = tokenizer.largest_ordinary_id < model.vocab_size
    is_measured = context.facts.text.longest_prompt_tokens is not None
    yield TOKENIZER_EXCEEDS_EMBEDDING.found(
        sizes,
        keys=[_MODEL_KEY],
        notes=["no prompt uses the extra tokens"] if is_measured else [],
        severity=Severity.NOTE if only_added else Severity.WARNING,
    )


@check
def recipe_token_ids_exist(context: CheckContext) -> Iterator[Outcome]:
    tokenizer, model = context.facts.text.tokenizer, context.facts.model
    for key in _KEYS_WITH_TOKEN_IDS:
        arguments = context.job.value(key)
        for name, value in arguments.items() if isinstance(arguments, Mapping) else ():
            token_id = max(_ids_in(value), default=None) if str(name).endswith(_TOKEN_ID_ENDINGS) else None
            if token_id is None:
                continue
            holds = f"{key}.{name} holds the token id {token_id}"
            if model and token_id >= model.vocab_size:
                message = f"{holds}, but the model's vocabulary has {model.vocab_size:,} tokens"
                yield TOKEN_ID_OUT_OF_VOCABULARY.found(message, keys=[key])
            elif tokenizer and token_id > tokenizer.largest_id:
                message = f"{holds}, but the tokenizer's ids end at {tokenizer.largest_id}"
                yield TOKEN_ID_OUT_OF_VOCABULARY.found(message, keys=[key], severity=Severity.WARNING)


@check
def stop_ids_exist(context: CheckContext) -> Iterator[Outcome]:
    job, tokenizer, model = context.job, context.facts.text.tokenizer, context.facts.model
    if not (tokenizer and model) or (token_id := max(tokenizer.generation_eos_ids, default=0)) < model.vocab_size:
        return
    is_handed_on = job.engine and job.stack.has(trl.END_OF_TURN_ENDS_A_COMPLETION)
    yield TOKEN_ID_OUT_OF_VOCABULARY.found(
        f"the model's own eos_token_id holds {token_id}, but its vocabulary has {model.vocab_size:,} tokens",
        help="Its generation_config.json or config.json came from another model: correct eos_token_id there.",
        keys=[_MODEL_KEY],
        severity=None if is_handed_on else Severity.WARNING,  # vLLM rejects it as a stop id
    )


@check
def special_tokens_are_set(context: CheckContext) -> Iterator[Outcome]:
    job, tokenizer = context.job, context.facts.text.tokenizer
    if tokenizer is None or not tokenizer.special_tokens_are_known:
        return
    if tokenizer.eos is None:
        yield NO_EOS_TOKEN.found("the tokenizer has no EOS token", keys=[_MODEL_KEY])
    elif tokenizer.pad is None and not job.stack.has(trl.PAD_FALLS_BACK_TO_EOS):
        message = f"the tokenizer has no pad token, and {job.stack.label('trl')} does not fall back on EOS"
        yield NO_PAD_TOKEN.found(message, keys=[_MODEL_KEY])


@check
def prompts_have_one_bos(context: CheckContext) -> Iterator[Outcome]:
    tokenizer = context.facts.text.tokenizer
    if context.job.stack.has(trl.PLAIN_PROMPTS_KEEP_ONE_BOS):
        return
    if tokenizer and tokenizer.bos and any(split.doubles_bos for split in _splits(context)):
        yield DOUBLE_BOS.found(f"prompts reach generation with {tokenizer.bos.text} twice", keys=[_MODEL_KEY])


@check
def turns_end_on_eos(context: CheckContext) -> Iterator[Outcome]:
    job, tokenizer = context.job, context.facts.text.tokenizer
    if not (tokenizer and tokenizer.eos and tokenizer.end_of_turn) or tokenizer.end_of_turn == tokenizer.eos:
        return
    if job.stack.has(trl.END_OF_TURN_ENDS_A_COMPLETION) or not any(s.chat_prompts for s in _splits(context)):
        return
    end, eos = tokenizer.end_of_turn, tokenizer.eos
    mismatch = f"the chat template ends a turn with {end.text}, but the EOS token is {eos.text}"
    knows_it = job.stack.has(trl.EVERY_EOS_ID_ENDS_A_COMPLETION) and end.id in tokenizer.generation_eos_ids
    if not _stops_at_end_of_turn(job, tokenizer):
        yield TURN_END_DOES_NOT_STOP.found(f"{mismatch}, so generation does not stop there", keys=[_MODEL_KEY])
    elif job.value("mask_truncated_completions") and not knows_it:
        yield FINISHED_COMPLETIONS_MASKED.found(
            f"{mismatch}, so mask_truncated_completions drops finished completions from the loss",
            keys=["mask_truncated_completions", _MODEL_KEY],
            suggestion=Change("finished completions would be masked", {"mask_truncated_completions": False}),
        )


@check
def chats_can_be_rendered(context: CheckContext) -> Iterator[Outcome]:
    tokenizer = context.facts.text.tokenizer
    chats = [split for split in _splits(context) if split.chat_prompts]
    if tokenizer and chats and not tokenizer.has_chat_template:
        message = "the prompts are lists of messages, but the tokenizer has no chat template"
        yield NO_CHAT_TEMPLATE.found(message, keys=[_MODEL_KEY])
    for split in chats:
        for rows in split.flawed:
            if rows.flaw is Flaw.TEMPLATE:
                where = f"{plural(rows.count, 'prompt')} of the {split.name} split, first in row {rows.first_row:,}"
                yield CHAT_TEMPLATE_FAILS.found(f"the chat template fails on {where}: {rows.detail}", keys=[_MODEL_KEY])


def _splits(context: CheckContext) -> tuple[Split, ...]:
    data = context.facts.text.data
    return data.splits if data else ()


def _stops_at_end_of_turn(job: Job, tokenizer: Tokenizer) -> bool:
    assert tokenizer.end_of_turn is not None
    written = mapping_of(job.value, "generation_kwargs")
    stop_ids = set(_ids_in(written.get("stop_token_ids" if job.engine else "eos_token_id")))
    if job.engine or job.stack.has(trl.EVERY_EOS_ID_ENDS_A_COMPLETION):  # vLLM reads them by itself
        stop_ids.update(tokenizer.generation_eos_ids)
    return tokenizer.end_of_turn.id in stop_ids


def _ids_in(value: Any) -> Iterator[int]:
    """In a number, a list, a list of lists, or the keys of a mapping."""
    if isinstance(value, Mapping | list):
        for item in value:
            yield from _ids_in(item)
    elif isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        yield int(value)
