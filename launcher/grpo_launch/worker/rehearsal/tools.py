"""Writes a call of each tool in the model's own format, and notes the exceptions that TRL would swallow."""

import dataclasses
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import get_json_schema

from grpo_launch.protocol.rehearsal import Problem, ProblemKind
from grpo_launch.worker.rehearsal import attribution
from grpo_launch.worker.rehearsal.attribution import MadeUp
from grpo_launch.worker.rehearsal.completions import Completion
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.wrapping import around

_ARGUMENTS = {"integer": 1, "number": 1.0, "boolean": True, "array": [], "object": {}}


def written_calls(trainer: Any, reporter: Reporter) -> list[Completion]:
    calls = {}
    for tool in getattr(trainer, "tools", None) or ():
        name = getattr(tool, "__name__", repr(tool))
        try:
            calls[name] = Completion(f"call of {name}", _call_of(tool, trainer), is_tool_call=True)
        except Exception as error:
            reporter.skip(f"the tool {name}", f"no call of it could be written ({attribution.summary(error)})")
    return list(calls.values())


def watch(trainer: Any, reporter: Reporter) -> None:
    @contextmanager
    def noting(name: str) -> Iterator[None]:
        reporter.enter(reporter.report.phase, name)
        try:
            yield
        except Exception as error:
            failure = reporter.classify(error, MadeUp.NOTHING, what=f"the tool {name}")
            if isinstance(failure, Problem):  # only a hint: the arguments were made up
                failure = dataclasses.replace(failure, kind=ProblemKind.TOOL_EXCEPTION, is_fatal=False, function=name)
            reporter.add(failure)
            raise

    def watched(name: str, tool: Any) -> Any:
        async def awaited(**arguments: Any) -> Any:
            with noting(name):
                return await tool(**arguments)

        return awaited if inspect.iscoroutinefunction(tool) else noting(name)(tool)

    if hasattr(trainer, "_tool_call_loop"):

        @around(trainer, "_tool_call_loop")
        def _(loop: Any, *args: Any, **kwargs: Any) -> Any:
            for tools in (*getattr(trainer, "_sync_tool_dicts", ()), *getattr(trainer, "_async_tool_dicts", ())):
                tools.update({name: watched(name, tool) for name, tool in tools.items()})
            return loop(*args, **kwargs)


def _call_of(tool: Any, trainer: Any) -> str:
    schema = get_json_schema(tool)["function"]
    parameters = schema["parameters"]
    arguments = {name: _argument(parameters["properties"][name]) for name in parameters.get("required", ())}
    call = {"type": "function", "function": {"name": schema["name"], "arguments": arguments}}
    question = {"role": "user", "content": "?"}
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    options = {"tokenize": False, "chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template(
        [question, {"role": "assistant", "content": "", "tool_calls": [call]}], **options
    )
    return str(whole[len(os.path.commonprefix([prompt, whole])) :])  # noqa: RUF071 - texts, not paths


def _argument(schema: dict[str, Any]) -> Any:
    return schema["enum"][0] if "enum" in schema else _ARGUMENTS.get(str(schema.get("type")), "1")
