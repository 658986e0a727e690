"""What an exception with a common message means, by where it was raised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.explain.lines import quotable
from grpo_launch.explain.rules import (
    BAD_REWARDS,
    COMPLETIONS_MISCOUNTED,
    REWARD_FAILED,
    TRAINER_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.explain.signature import LogMatch
from grpo_launch.explain.tracebacks import Frame, Raised, stack_of
from grpo_launch.findings import Finding, Rule
from grpo_launch.upstream.trainers import TRAINER_FILE


@dataclass(frozen=True)
class _Site:
    rule: Rule
    functions: str  # a pattern for the name of a frame
    where: str
    help: str | None = None
    causes: tuple[tuple[str, str], ...] = ()  # a pattern for the exception, and a closer help than `help`
    exception: str = ""  # a pattern that the exception must match
    is_innermost: bool = False  # the frame raised the exception itself

    def help_for(self, exception: str) -> str | None:
        return _help_among(self.causes, exception) or self.help

    def position_in(self, stack: Sequence[Frame], exception: str) -> int:
        if not re.search(self.exception, exception):
            return -1
        positions = range(len(stack))[-1:] if self.is_innermost else range(len(stack))
        named = (at for at in positions if re.fullmatch(self.functions, _name(stack[at])))
        return max(named, default=-1)


# Modules that are never run as a program.
_IMPORTED = r"/trl/(?:trainer|models|extras|generation)/|-packages/(?:transformers|peft)/"
_CALLS_REWARDS = r"_calculate_rewards|_invoke_async\w*"
_CALLED_REWARDS_BEFORE_THAT = r"_generate_and_score_completions|_prepare_inputs"

_IN_A_REWARD = _Site(
    REWARD_FAILED,
    "",
    "in a reward function",
    causes=(
        (
            r"'list' object has no attribute|expected string or bytes-like object(?!, got '(?!list))"
            r"|concatenate (?:list|str) \(not \"(?:str|list)\"\)|must be str.* not list"
            r"|list indices must be .* not str",
            "Most likely the prompts are chats, so each completion is a list of messages: its text is "
            'completion[0]["content"].',
        ),
        (
            r"string indices must be integers|'str' object has no attribute '(?:get|items|keys)'",
            "Most likely the prompts are plain text, so each completion is a string, and not a list of messages.",
        ),
        (
            r"^KeyError",
            "If this is a column, the dataset lacks it, or remove_unused_columns: true dropped it. If it is a key of "
            "the model's answer, handle the answers that lack it.",
        ),
        (
            r"signal only works in main thread",
            "Its timeout uses signals, which threads cannot: call it in the main thread or in another process.",
        ),
        (
            r"Timeout|Connection|HTTP|RateLimit|APIError",
            "A service that it calls failed. Retry, and return None for a completion that cannot be scored.",
        ),
        (
            r"'NoneType'|^IndexError|^ZeroDivisionError|JSONDecodeError|could not convert|invalid literal|^SyntaxError",
            "Most likely a completion was empty, cut short or not in the expected format. Give those a reward too.",
        ),
    ),
)
_TAKING_REWARDS = _Site(
    BAD_REWARDS,
    f"{_CALLS_REWARDS}|{_CALLED_REWARDS_BEFORE_THAT}",
    "as TRL took a reward function's result",
    is_innermost=True,
    exception=r"object is not (?:iterable|callable)|must be real number|too many dimensions|invalid data type"
    r"|^ValueError: (?:expected sequence of length|only one element tensors)|^TypeError: not a sequence"
    r"|The expanded size of the tensor .* dimension 0|number of sizes provided \(1\)|iteration over a 0-d",
    causes=(
        (r"'NoneType' object is not iterable", "A reward function returned None: end it with `return rewards`."),
        (r"real number, not NoneType", "Return a list of numbers: this release of TRL takes no None, nor one in it."),
        (r"'coroutine'|not coroutine", "This release of TRL does not await a reward function: drop `async`."),
        (r"is not callable", "reward_funcs takes functions: pass `reward`, and not `reward()`."),
        (r"is not iterable|0-d", "Return one reward for each completion, as a list, and not one for the batch."),
        (r"expanded size", "Return as many rewards as there are completions, with None for one that is passed over."),
    ),
)

# These mean the same in any call of the model.
_CALLING_THE_MODEL = (
    (
        r"dtype|scalar type",
        "Parts of the model differ in precision: load it, its adapters and its head in the dtype that bf16 or fp16 "
        "trains in, and give a quantized model that one as bnb_4bit_compute_dtype.",
    ),
    (r"same device", "Load the model without device_map: the trainer moves it to its rank's GPU."),
    (
        r"torch\._(?:dynamo|inductor)\.",
        "torch.compile failed. Turn off torch_compile and a static cache_implementation, or set TORCHDYNAMO_DISABLE=1.",
    ),
    (
        r"active_sub_modules|NOT_AVAILABLE|INFLIGHT|inflight params|invalid for module in evaluation mode",
        "ZeRO-3 lost track of its gathered weights, as when the model is called outside the trainer's own passes or "
        "the ranks run different modules. Use launch.strategy: zero2 or fsdp2, or later TRL and DeepSpeed.",
    ),
)

# The innermost frame that one of these names decides, and the first of those that name it.
_SITES = (
    _Site(
        COMPLETIONS_MISCOUNTED,
        "__call__",
        "while generating",
        "Return that many entries in every field.",
        exception="MiscountedCompletionsError",
        is_innermost=True,
    ),
    _Site(
        COMPLETIONS_MISCOUNTED,
        rf"{_CALLED_REWARDS_BEFORE_THAT}|_?compute_loss|_compute_advantages",
        "as TRL grouped the rewards by prompt",
        "The completions of all ranks must be a multiple of num_generations. Check what a rollout_func or a subclass "
        "returns, and that the last batch, in evaluation too, is whole.",
        exception=r"shape '\[-1, \d+(?:, \d+)?\]' is invalid",
        is_innermost=True,
    ),
    _Site(
        COMPLETIONS_MISCOUNTED,
        r"shuffle_(?:sequence|tensor)_dict|split_tensor_dict",
        "as TRL shuffled and split the batch of completions",
    ),
    _Site(
        COMPLETIONS_MISCOUNTED,
        rf"{_CALLS_REWARDS}|{_CALLED_REWARDS_BEFORE_THAT}|_generate\w*",
        "as TRL paired the completions with their prompts",
        exception=r"zip\(\) argument \d is (?:longer|shorter)|Sizes of tensors must match except in dimension 1",
        is_innermost=True,
    ),
    _TAKING_REWARDS,
    _Site(
        TRAINER_FAILED,
        r"(?:maybe_)?apply_chat_template|is_conversational|prepare_multimodal_messages\w*|_tokenize_prompts",
        "as the prompts were formatted",
        "Each prompt must be a string, or a list of messages with `role` and `content`, alike in every row.",
    ),
    _Site(
        TRAINER_FAILED,
        r"get_batch_samples|_worker_loop|get_(?:train|eval)_dataloader",
        "as a batch was read from the dataset",
        "Iterate over the dataset by itself, to find the row or the transform that fails.",
    ),
    _Site(
        TRAINER_FAILED,
        r"_move_model_to_vllm|sync_weights|_sync_fsdp\w*|update_named_param",
        "as the weights were sent to vLLM",
        "Most likely vLLM names or shapes a weight otherwise than the trainer does. Check that both load the same "
        "model, with the same quantization, and that this release of TRL supports this vLLM.",
    ),
    _Site(
        TRAINER_FAILED,
        r"_init_vllm|from_engine_args",
        "as vLLM started",
        "Check that vLLM loads this model by itself (`vllm serve MODEL`), and that this release of TRL supports it.",
    ),
    _Site(
        TRAINER_FAILED,
        r"unwrap_model_for_generation",
        "as the weights were gathered to generate",
        "Most likely this TRL does not know this DeepSpeed or FSDP. Use a later TRL, or launch.strategy: zero2.",
        _CALLING_THE_MODEL,
    ),
    _Site(
        TRAINER_FAILED,
        r"_generate|_generate_single_turn|generate",
        "while generating",
        "Check generation_kwargs and the sampling settings, what a rollout_func or a tool returns, and that the "
        "tokenizer is the model's own.",
        _CALLING_THE_MODEL,
    ),
    _Site(
        TRAINER_FAILED,
        r"_?compute_loss",
        "in the loss",
        "The completions' tokens, masks and log-probabilities differ in length. Check what a rollout_func or a "
        "subclass returns; with tools, use trl 0.29.1 or later.",
        exception=r"The size of tensor a .* dimension 1",
        is_innermost=True,
    ),
    _Site(
        TRAINER_FAILED,
        r"_get_per_token_logps\w*|_get_last_hidden_state|_?compute_(?:liger_)?loss|backward",
        "in a training pass",
        causes=_CALLING_THE_MODEL,
        help="Run one step without Liger, torch_compile, adapters and sharding, then add them back one at a time.",
    ),
    _Site(
        TRAINER_FAILED,
        r"_save_checkpoint|save_model|push_to_hub|create_model_card",
        "while saving",
        causes=(
            (r"JSON serializable|pickle", "A value in the config, the logs or a callback's state is not plain data."),
            (r"Hub|HTTP|\b40[13]\b", "The Hub refused the upload: check hub_model_id, and that the token may write."),
        ),
        help="Try it at once with save_steps: 1. Earlier checkpoints are whole, and `--resume` goes on from the last.",
    ),
    _Site(
        TRAINER_FAILED,
        r"_load_from_checkpoint|_load_optimizer_and_scheduler|_load_rng_state|deepspeed_load_checkpoint|_load_best_model",
        "as a checkpoint was loaded",
        "Use the model, adapters, optimizer, strategy and releases that wrote it.",
    ),
    _Site(
        TRAINER_FAILED,
        r"call_event",
        "in a callback or a tracker",
        "Check the callbacks that the trainer was given; report_to: none turns the trackers off.",
    ),
    _Site(
        UNSUPPORTED_VERSIONS,
        "<import>",
        "as a library was imported",
        "Most likely the installed releases do not go together; `grpo-launch doctor` checks them.",
        exception=r"^(?:Attribute|Type|Name)Error",
    ),
    _Site(
        TRAINER_FAILED,
        r"<trainer>\.__init__",
        "as the trainer was built",
        causes=(
            (
                r"'(?:TrainingArguments|\w+Config|Namespace|dict)' object has no attribute",
                "Most likely `args` is not this trainer's own config, of this release of TRL.",
            ),
            (
                r"(?:Tokenizer|Processor)\w*'? (?:object )?has no attribute",
                "processing_class is not what this release of TRL expects: pass the model's tokenizer, or none.",
            ),
        ),
        help="Check what the script passes to the trainer against this release's signature, and that the releases of "
        "TRL and transformers go together (`grpo-launch doctor`).",
    ),
)


def describe_by_place(log_match: LogMatch) -> Finding:
    """For an exception whose message is not a known one."""
    chain = log_match.chain
    exception = quotable(log_match.text)
    if len(chain) > 1:
        exception += f", which led to {quotable(chain[-1].text)}"
    rank = "" if log_match.line.rank is None else f", on rank {log_match.line.rank},"
    stack = stack_of(chain)
    notes = [quotable(f"raised at {stack[-1]}")] if stack and stack[-1] != users_frame(chain) else []
    site = _site_of(stack, log_match.text)
    if site is None:
        message = f"the cause is not a known one; the first exception{rank} is {exception}"
        is_torchs_alone = not stack and log_match.text.startswith(("RuntimeError", "AssertionError"))
        help = _help_among(_CALLING_THE_MODEL, log_match.text) if is_torchs_alone else None
        return UNKNOWN_FAILURE.found(message, help=help, notes=notes)
    keys = ["reward_funcs"] if site.rule in (REWARD_FAILED, BAD_REWARDS) else []
    return site.rule.found(
        f"{site.where}{rank.rstrip(',')}: {exception}", help=site.help_for(log_match.text), keys=keys, notes=notes
    )


def help_for_a_reward(exception: str) -> str | None:
    return _IN_A_REWARD.help_for(exception)


def users_frame(chain: Sequence[Raised]) -> Frame | None:
    """The innermost frame of the user's own code, unless that did no more than start the training."""
    stack = stack_of(chain)
    position = max((at for at, frame in enumerate(stack) if not frame.is_library), default=None)
    if position is None or any(frame.function == "train" for frame in stack[position + 1 :]):
        return None
    return stack[position]


def _help_among(causes: Sequence[tuple[str, str]], exception: str) -> str | None:
    return next((help for pattern, help in causes if re.search(pattern, exception)), None)


def _site_of(stack: Sequence[Frame], exception: str) -> _Site | None:
    if _is_in_a_reward(stack):
        return _IN_A_REWARD
    site = max(_SITES, key=lambda site: site.position_in(stack, exception))
    return site if site.position_in(stack, exception) >= 0 else None


def _is_in_a_reward(stack: Sequence[Frame]) -> bool:
    for position, caller in enumerate(stack[:-1]):
        called = stack[position + 1]
        # A subclass's method, or TRL's own decorator, is no reward function.
        is_a_method = called.function.startswith("_") or "/trl/" in called.path.replace("/trl/rewards/", "")
        if re.fullmatch(_CALLS_REWARDS, caller.function) and not is_a_method:
            return True
        if re.fullmatch(_CALLED_REWARDS_BEFORE_THAT, caller.function) and not (is_a_method or called.is_library):
            return True
    return False


def _name(frame: Frame) -> str:
    """Tracebacks do not name a method's class."""
    if frame.function == "<module>" and re.search(_IMPORTED, frame.path):
        return "<import>"
    is_the_constructor = frame.function == "__init__" and re.search(f"/{TRAINER_FILE}$", frame.path)
    return "<trainer>.__init__" if is_the_constructor else frame.function
