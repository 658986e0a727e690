import psutil
import pytest

from grpo_launch.data import probe_text, template
from grpo_launch.data.prompts import Chat, Ending, Failure
from tests.text_builders import chat, text_job, write_rows

QUESTION = [{"role": "user", "content": "hi"}]


def render(source, messages=QUESTION, ending=Ending.OPEN):
    sandboxed = template.SandboxedTemplate(source, {})
    try:
        return sandboxed.render([Chat(messages, ending)])[0]
    finally:
        sandboxed.close()


def test_has_the_extensions_of_transformers():
    source = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert (
        render(source, [{"role": "user", "content": "<é>", "name": None}] * 2) == '{"role": "user", "content": "<é>"}'
    )


@pytest.mark.parametrize(("shown", "expected"), [("m.content", "so "), ("m.content | trim", "so")])
def test_continues_the_last_message(shown, expected):
    source = "{% for m in messages %}{{ " + shown + " }}</s>{% endfor %}"
    assert render(source, [{"role": "assistant", "content": "so "}], Ending.CONTINUE) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "TemplateSyntaxError at line 2"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ ('{0.__class__.__mro__}' | attr('format'))(messages) }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{{ messages[0].content * 10**10 }}", "MiB"),
        ("{{ messages[0].content * 10**6 }}", "far more than it was given"),
    ],
)
def test_a_faulty_template_fails_with_its_cause(source, cause):
    result = render(source)
    assert isinstance(result, Failure)
    assert cause in result.reason


@pytest.mark.parametrize(
    "source", ["{{ 9**(9**9) }}", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"]
)
def test_an_endless_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(template, "CPU_SECONDS", 0.5)
    assert render(source) == Failure("it was stopped after 0.5 seconds")


def test_an_interrupt_leaves_no_process_and_no_cache_entry(project):
    def interrupt(rows):
        raise KeyboardInterrupt

    write_rows([chat()] * 2000)
    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        probe_text(text_job(), is_here=True, progress=interrupt)
    assert psutil.Process().children() == before
    assert not list(project.glob("cache/**/*.json"))
