"""A script's tools as TRL will render them, put to TRL's own checks of the chat template."""

import copy
import importlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from grpo_launch.config.script import Rollouts
from grpo_launch.data.live import has_row_numbers, live_codec, tokenizer_in
from grpo_launch.data.prompts import Chat, Convention, Ending
from grpo_launch.facts.text import Text
from grpo_launch.facts.tools import Culprit, ToolFault, ToolUse
from grpo_launch.findings import Skipped
from grpo_launch.upstream.releases import Stack
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.environments import (
    Environment,
    environments_of,
    place_of,
    started_environments,
)

_EMPTY_PROMPT = [{"role": "user", "content": ""}]  # what TRL starts from where an environment owns the data
_SHOWN_CHARACTERS = 300


class LiveTools:
    """`may_reset`: the process ends before TRL builds its environments, so ours may be started and reset."""

    def __init__(self, given: TrainerArguments, stack: Stack, *, may_reset: bool = False) -> None:
        self._given = given
        self._faults: list[ToolFault] = []
        self.skipped: list[Skipped] = []
        self._environments = environments_of(given.environment_factory)
        if may_reset:
            try:
                self._environments = started_environments(given.environment_factory)
            except Exception as error:  # it may need a service that only the run's machine has
                self.skipped.append(Skipped("the environment", f"it did not start here ({_summary(error)})"))
        if any(each.kind is None for each in self._environments):
            self.skipped.append(Skipped("the environment's tools", "only calling its factory would show them"))
        own = list(given.tools or ())
        self._tool_sets = [own + each.tools(stack) for each in self._environments] or [own]

    @property
    def rollouts(self) -> Rollouts:
        given, tools = self._given, (tool for tools in self._tool_sets for tool in tools)
        return Rollouts(
            has_tools=bool(given.tools),
            has_environment=given.environment_factory is not None,
            is_custom=given.rollout_func is not None,
            tool_names=tuple(dict.fromkeys(map(_name, tools))),
        )

    def template_arguments(self, processing_class: Any) -> dict[str, Any]:
        """What TRL adds to its call of `apply_chat_template`. Of several environments, the one with most to say."""
        if processing_class is None or not self.rollouts.calls_tools:
            return {}
        arguments = {}
        try:
            arguments["chat_template"] = self._training_template(processing_class)
        except ValueError as error:
            self._faults.append(ToolFault(Culprit.TEMPLATE, f"TRL rejects the chat template: {_sentence(error)}"))
        if self._given.rollout_func is not None:  # it renders the prompts itself
            return {}
        schemas = [list(self._schemas(tools)) for tools in self._tool_sets]
        return {**arguments, "tools": max(schemas, key=lambda each: len(str(each))) or None}

    def added_to(self, text: Text, processing_class: Any, convention: Convention) -> Text:
        """`text` and `convention` are those of the prompts as `template_arguments` renders them."""
        if not self.rollouts.calls_tools:
            return text
        train = text.data.train if text.data else None
        is_regular = train and hasattr(self._given.train_dataset, "features") and not train.is_sample
        columns = train.columns if train and is_regular and not self._given.args.remove_unused_columns else None
        for environment in self._environments:
            self._faults += environment.faults(columns)
        are_whole = len(self._environments) <= 1 and not any(each.may_add_to_prompts for each in self._environments)
        use = ToolUse(prompts_are_whole=are_whole)
        if processing_class is not None and not self._faults:
            use = replace(use, preamble_tokens=_preamble_tokens(processing_class, convention))
            if not are_whole and (tokens := self._observation_tokens(tokenizer_in(processing_class))):
                use = replace(use, observation_tokens=max(tokens), observed_rows=len(tokens))
        use = replace(use, faults=tuple(dict.fromkeys(self._faults)))
        return replace(text, tool_use=use, longest_prompt_tokens=text.longest_prompt_tokens if are_whole else None)

    def _training_template(self, processing_class: Any) -> str | None:
        """The steps of TRL's constructor, with those of its checks that this release's trainer imports."""
        trl = importlib.import_module(self._given.trainer.module)
        tokenizer = tokenizer_in(processing_class)
        if not hasattr(trl, "add_response_schema"):
            return None
        if hasattr(trl, "supports_tool_calling") and not trl.supports_tool_calling(processing_class):
            raise ValueError("it cannot render a tool's call and its result")
        if not any(self._tool_sets):
            return None
        parsers = (getattr(tokenizer, "response_template", None), getattr(tokenizer, "response_schema", None))
        if not any((*parsers, getattr(processing_class, "response_schema", None))):
            trl.add_response_schema(_shallow_copy(processing_class))  # it sets an attribute
        preserves_prefixes = getattr(trl, "is_chat_template_prefix_preserving", None)
        if preserves_prefixes and preserves_prefixes(processing_class):
            return None
        template: str | None = trl.get_training_chat_template(processing_class)
        return template

    def _schemas(self, tools: Sequence[Any]) -> Iterator[Any]:
        get_json_schema = importlib.import_module("transformers.utils").get_json_schema
        for tool in tools:
            if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
                message = f"the tool {_name(tool)} is neither a function nor a method"
                self._faults.append(ToolFault(Culprit.TOOL, message))
                continue
            try:
                yield get_json_schema(tool)
            except Exception as error:  # each kind of mistake has a class of its own
                self._faults.append(ToolFault(Culprit.TOOL, _sentence(error), place_of(tool)))

    def _observation_tokens(self, tokenizer: Any) -> list[int]:
        rows = [{"prompt": _EMPTY_PROMPT}] if self._given.train_dataset is None else self._given.train_dataset
        started = (each for each in self._environments if each.instance is not None and has_row_numbers(rows))
        try:
            seen = [(each, observation) for each in started for observation in each.first_observations(rows)]
        except Exception as error:
            self.skipped.append(Skipped("first observations", f"reset failed here ({_summary(error)})"))
            return []
        self._faults += (_not_text(each, one) for each, one in seen if not isinstance(one, str | list | None))
        if any(isinstance(observation, list) for _, observation in seen):
            self.skipped.append(Skipped("first observations", "they are made of parts, which may be images"))
            return []
        return [len(tokenizer.encode(str(one or ""), add_special_tokens=False)) for _, one in seen]


def _preamble_tokens(processing_class: Any, convention: Convention) -> int:
    codec = live_codec(processing_class, convention)
    [text] = codec.render([Chat(_EMPTY_PROMPT, Ending.OPEN)]) if codec.render else [None]
    return (
        len(codec.encode([text], False)[0]) if isinstance(text, str) and convention.template_kwargs.get("tools") else 0
    )


def _not_text(environment: Environment, observation: object) -> ToolFault:
    reset = environment.instance.reset
    message = f"{reset.__qualname__} returns a {type(observation).__name__}, which TRL cannot append to a prompt"
    return ToolFault(Culprit.ENVIRONMENT, message, place_of(reset))


def _shallow_copy(processing_class: Any) -> Any:
    copied = copy.copy(processing_class)
    if tokenizer_in(processing_class) is not processing_class:
        copied.tokenizer = copy.copy(processing_class.tokenizer)
    return copied


def _name(tool: Any) -> str:
    return str(getattr(tool, "__name__", type(tool).__name__))


def _sentence(error: Exception) -> str:
    return str(error).partition(". ")[0].rstrip(".!")[:_SHOWN_CHARACTERS]


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:_SHOWN_CHARACTERS]}"
