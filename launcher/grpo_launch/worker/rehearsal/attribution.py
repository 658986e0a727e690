"""Whether the real run would have raised an exception too. Whatever is unclear is a limit of ours."""

import gc
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import FunctionType
from typing import Any

from grpo_launch.protocol.rehearsal import Input, Limit, Phase, Place, Problem, ProblemKind
from grpo_launch.worker.rehearsal import places
from grpo_launch.worker.rollout_count import MiscountedCompletionsError
from grpo_launch.worker.users_calls import code_of

_OURS = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STACK = ("accelerate", "datasets", "deepspeed", "huggingface_hub", "peft", "torch", "transformers", "trl")
# Code that acts on devices, process groups and weights, or on a tracker that was not started.
_RUNS_ON_STAND_INS = re.compile(
    r"/(accelerate|bitsandbytes|comet_ml|deepspeed|fla|kernels|liger_kernel|mamba_ssm|mlflow|swanlab|torch/distributed"
    r"|trackio|transformers_modules|transformers/(integrations|quantizers)|triton|unsloth\w*|wandb)/"
    r"|/transformers/(.*/)?(modeling_|core_model_loading)"
)
_NAMES_A_GPU = re.compile(
    r"cuda|gpu|nvidia|nvml|nccl|triton|flash.?att|bitsandbytes|liger|unsloth|xformers|mamba.ssm|causal.conv1d",
    re.IGNORECASE,
)
_NAMES_A_RESOURCE = re.compile(
    r"allocate memory|api.?key|credential|offline|\.(safetensors|bin|pth?|gguf)\b", re.IGNORECASE
)
# Whatever words these quote, such as `use_liger_loss` or a row about GPUs, nothing is lacking.
_ONLY_QUOTES = re.compile(r"\(\) got an unexpected keyword|^could not convert string to|^invalid literal for")
_SERVICE_ERRORS = re.compile(r"Connect|Timeout|HTTP|URLError|gaierror|Offline|LocalEntryNotFound|Authenticat|APIError")
_WRONG_CALL = re.compile(r"\(\) (got an unexpected keyword|missing \d+ required|takes .* positional argument)")
# These follow from shapes and types, which are real here.
_WHATEVER_THE_VALUES = re.compile(
    r"must match the size of tensor|Attempting to broadcast|same reduction dim|shapes cannot be multiplied"
    r"|is invalid for input of size|Sizes of tensors must match|Dimension out of range|too many indices for tensor"
    r"|cannot be converted to Scalar|more than one value is ambiguous|only for scalar outputs|values to unpack"
    r"|numpy\(\) on Tensor that requires grad"
)
# Code that only validates settings, and would say the same beside a GPU.
_VALIDATES_SETTINGS = re.compile(
    r"/(torch/optim/\w+|torch/utils/data/\w+|deepspeed/runtime/(\w+/)?config\w*|transformers/integrations/deepspeed)\.py"
)
_NO_GRADIENT = re.compile(r"does not require grad and does not have a grad_fn|optimizer got an empty parameter list")
_MISTAKES = {
    ProblemKind.TEXT_FOR_MESSAGES: re.compile(r"'list' object has no attribute|expected string or .*'list'"),
    ProblemKind.MESSAGES_FOR_TEXT: re.compile(r"string indices must be integers"),
}


class NotRehearsedError(Exception):
    """Raised by a stand-in."""


class MadeUp(Enum):
    """How much of what the failing code worked on was made up."""

    NOTHING = "nothing"
    TENSOR_VALUES = "tensor values"  # but not their shapes or the objects around them
    ANYTHING = "anything"


def classify(error: BaseException, made_up: MadeUp, what: str, phase: Phase, cause: Input | None) -> Problem | Limit:
    frames = traceback.extract_tb(error.__traceback__)
    place = _place_of(error, frames)
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, MiscountedCompletionsError):
        return Problem(
            ProblemKind.WRONG_ROLLOUT_COUNT,
            str(error),
            True,
            phase,
            place=definition_of(error.rollout_func),
            traceback=trace,
        )
    if _NO_GRADIENT.search(str(error)):
        return Problem(ProblemKind.NO_GRADIENT, summary(error), True, phase, place=place, traceback=trace)
    lacking = None if _ONLY_QUOTES.search(str(error)) else _lacking_here(error, place)
    if reason := lacking or _artifact_of_the_rehearsal(error, frames, made_up):
        return Limit(what, f"{reason} ({summary(error)})", place, trace)
    place = place or places.setting_named_in(str(error), users_running_files())
    return Problem(ProblemKind.EXCEPTION, summary(error), True, phase, place=place, input=cause, traceback=trace)


def mistake_in_reward(message: str, has_messages: bool) -> ProblemKind:
    kind = ProblemKind.TEXT_FOR_MESSAGES if has_messages else ProblemKind.MESSAGES_FOR_TEXT
    return kind if _MISTAKES[kind].search(message) else ProblemKind.EXCEPTION


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:1000]}"


def is_users(file: str) -> bool:
    return not _is_framework(file) and not _INSTALLED.search(file)


def users_running_files() -> list[str]:
    return list(filter(is_users, places.running_files()))


def is_in(package: str, file: str) -> bool:
    return any(file.startswith(folder + os.sep) for folder in getattr(sys.modules.get(package), "__path__", ()))


def definition_of(function: Any) -> Place | None:
    return Place.at(code.co_filename, code.co_firstlineno) if (code := code_of(function)) else None


def _lacking_here(error: BaseException, place: Place | None) -> str | None:
    if place and re.search(r"\bcuda\b", place.code):
        return "it needs a GPU"
    for each in _chain(error):
        text = re.sub(r"/\S*/", "", str(each))  # a folder may have any name
        frames = traceback.extract_tb(each.__traceback__)
        if isinstance(each, NotRehearsedError):
            return "a stand-in cannot do this"
        if _NAMES_A_GPU.search(text) or (isinstance(each, ImportError) and "vllm" in text):
            return "it needs a GPU, or a library for one"
        if any(_SERVICE_ERRORS.search(kind.__name__) for kind in type(each).__mro__):
            return "it needs a service that did not answer here"
        reads_a_variable = isinstance(each, KeyError) and frames and frames[-1].filename in ("<frozen os>", os.__file__)
        if reads_a_variable or isinstance(each, MemoryError) or _NAMES_A_RESOURCE.search(text):
            return "it needs something that this machine lacks"
    return None


def _artifact_of_the_rehearsal(error: BaseException, frames: traceback.StackSummary, made_up: MadeUp) -> str | None:
    if not frames:  # the script could not be compiled
        return None
    last = frames[-1]
    if made_up is MadeUp.ANYTHING:
        return "it may rest on made-up values"
    if _is_plainly_the_users(error, frames):
        return None
    if any(frame.name == "_run_hollow" for frame in frames):
        return "an operation failed on hollow tensors"
    if any(map(_is_from_a_library_on_stand_ins, _chain(error))):
        return "a library failed on the stand-ins"
    if isinstance(error, TypeError) and _WRONG_CALL.search(str(error)):
        return None
    if last.filename.startswith(_OURS):
        return "a stand-in failed"
    is_about_names = isinstance(error, NameError | AttributeError | KeyError | TypeError | ImportError)
    is_certain = is_about_names and (_is_raised_by_the_user(frames) or last.name == "_determine_best_metric")
    return "it may rest on the values of hollow tensors" if made_up is MadeUp.TENSOR_VALUES and not is_certain else None


def _is_plainly_the_users(error: BaseException, frames: traceback.StackSummary) -> bool:
    """Although it was raised inside a library that runs on stand-ins."""
    if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        written = re.compile(rf"""\b{keyword[1]}(=|["'])""")
        return any(
            is_users(each.filename) and any(map(written.search, linecache.getlines(each.filename))) for each in frames
        )
    if _WHATEVER_THE_VALUES.search(str(error)):
        return _is_raised_by_the_user(frames) or "only for scalar outputs" in str(error)
    raiser = next((each.filename for each in reversed(frames) if "/pydantic/" not in each.filename), "")
    return isinstance(error, ValueError | TypeError | AssertionError) and bool(_VALIDATES_SETTINGS.search(raiser))


def _is_raised_by_the_user(frames: traceback.StackSummary) -> bool:
    """Or by an operation of torch's or Python's that their line calls."""
    files = (frame.filename for frame in reversed(frames))
    caller = next((file for file in files if not (_is_standard_or_ours(file) or is_in("torch", file))), None)
    return caller is not None and is_users(caller)


def _is_from_a_library_on_stand_ins(error: BaseException) -> bool:
    innermost_first = [frame.filename for frame in reversed(traceback.extract_tb(error.__traceback__))]
    files = list(itertools.takewhile(lambda file: not is_users(file), innermost_first))
    is_from_torch_unasked = bool(files) and is_in("torch", files[0]) and not is_in("torch", files[-1])
    return is_from_torch_unasked or any(map(_RUNS_ON_STAND_INS.search, files))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _place_of(error: BaseException, frames: traceback.StackSummary) -> Place | None:
    """The user's innermost line, or failing that one of an installed package, which may be theirs too."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno and Path(error.filename).is_file():
        return Place.at(error.filename, error.lineno)
    if isinstance(error, TypeError) and frames and not is_users(frames[-1].filename) and (called := _called(error)):
        return called
    outside = [frame for frame in frames if not _is_framework(frame.filename)]
    users = [frame for frame in outside if is_users(frame.filename)]
    frame = users[-1] if users else outside[0] if outside else None
    return Place.at(frame.filename, frame.lineno or 0) if frame else None


def _called(error: TypeError) -> Place | None:
    """The user's function that a library called with other arguments than it takes. No frame shows it."""
    name = str(error).partition("() ")[0]
    named = (each for each in gc.get_objects() if type(each) is FunctionType and each.__qualname__ == name)
    places = {place for place in map(definition_of, named) if place and is_users(place.file)}
    return places.pop() if len(places) == 1 and name != "<lambda>" else None


def _is_framework(file: str) -> bool:
    return _is_standard_or_ours(file) or any(is_in(package, file) for package in _STACK)


def _is_standard_or_ours(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and not _INSTALLED.search(file)
    return is_standard or file.startswith(("<", _OURS))
