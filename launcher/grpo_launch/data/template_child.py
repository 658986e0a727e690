"""Renders a chat template as transformers does, in a process of its own that may be killed for time or memory.

It is run as a script, and imports nothing of the launcher. The first line of its input holds the template and its
variables; each further line is a list of chats, answered by one line with a text or an error for each.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

CONTINUATION_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
ERROR_CHARACTERS = 300


def compile_template(source: str) -> Any:
    from jinja2 import TemplateError, ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's tokens for a loss mask, and changes no text."""

        tags = {"generation"}  # noqa: RUF012 - jinja declares it so

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    # jinja 3.1.5's own `attr` hands out str.format unguarded (CVE-2025-27516). The escapes of older releases need a
    # loader or a filter that calls its argument, and there is neither.
    environment.filters["attr"] = environment.getattr
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which every render would copy slowly
    return template


def render(template: Any, variables: dict[str, Any], messages: list[dict[str, Any]], ending: str) -> str:
    # Arrow gives every message every key that any message has.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    if ending == "continue":
        content = messages[-1]["content"]
        last, key = (messages[-1], "content") if isinstance(content, str) else (content[-1], "text")
        last[key] += CONTINUATION_MARK
    text: str = template.render(variables, messages=messages, add_generation_prompt=ending == "open")
    if ending != "continue":
        return text
    cut = text.rindex(CONTINUATION_MARK.strip())
    template_trims = not text.startswith(CONTINUATION_MARK, cut)
    return text[:cut].rstrip() if template_trims else text[:cut]


def describe(error: Exception) -> dict[str, str]:
    line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
    return {"error": f"{type(error).__name__}{line}: {error}"[:ERROR_CHARACTERS]}


def answer(template: Any, variables: dict[str, Any], chats: list[Any], limit_characters: int) -> list[Any]:
    results: list[Any] = []
    for messages, ending in chats:
        try:
            text = render(template, variables, messages, ending)
            text.encode()  # a lone surrogate is no text to a tokenizer
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            results.append(describe(error))
            continue
        limit_characters -= len(text)
        if limit_characters < 0:
            raise MemoryError
        results.append(text)
    return results


def main() -> None:
    setup = json.loads(sys.stdin.buffer.readline())
    sys.path += setup["import_paths"]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (setup["memory_bytes"],) * 2)
    # The timer counts CPU time, so a busy machine does not trip it, and its signal kills even inside C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, setup["cpu_seconds"])
    template, failure = None, None
    try:
        template = compile_template(setup["template"])
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        failure = describe(error)

    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, setup["cpu_seconds"])
        chats = json.loads(line)
        limit_characters = setup["growth_factor"] * len(line) + setup["added_characters"] * len(chats)
        results = [failure] * len(chats) if failure else answer(template, setup["variables"], chats, limit_characters)
        print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
