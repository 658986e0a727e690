import json

import pytest

from grpo_launch.errors import InputError
from grpo_launch.recipe.request import Request
from grpo_launch.secrets import redact
from tests.builders import make_recipe
from tests.reading import enter_project, invoke, read, read_request, write

SECRET = "made-up-value"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "text",
    [
        f"hub_token: {SECRET}",
        f"Config(hub_token='{SECRET}', beta=0)",
        f'{{"api_key": "{SECRET}"}}',
        f"MY_TOKEN={SECRET} python",
        f"--judge-api-key {SECRET}",
        f"['--hub_token', '{SECRET}']",
        f"https://user:{SECRET}@example.org",
        f"Authorization: Bearer {SECRET}",
    ],
)
def test_what_looks_like_a_secret_is_redacted(text):
    assert redact(text) == text.replace(SECRET, "<redacted>")


def test_a_known_secret_or_a_hub_token_is_redacted_anywhere():
    assert redact(f"a {SECRET} b hf_{'x' * 34}", [SECRET]) == "a <redacted> b <redacted>"


@pytest.mark.parametrize(
    "text",
    ["eos_token: <eos>", "pad_token='x' num_tokens=5", "hub_token=None", "KeyError: 'prompt'", "http://127.0.0.1:80/a"],
)
def test_ordinary_text_is_kept(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("keys", "line", "arrives_as"),
    [
        ({"hub_token": SECRET}, "r.yaml", "HF_TOKEN"),
        ({"model_init_kwargs": {"token": SECRET}}, "r.yaml", "HF_TOKEN"),
        ({"env": {"WANDB_API_KEY": SECRET}}, "r.yaml", "WANDB_API_KEY"),
        ({}, f"r.yaml --env.MY_TOKEN {SECRET}", "MY_TOKEN"),
        ({}, f"train.py --config r.yaml --hub_token={SECRET}", "HF_TOKEN"),
        ({}, f"-- env HF_TOKEN={SECRET} torchrun train.py", "HF_TOKEN"),
        ({"judge_api_key": SECRET}, "train.py --config r.yaml", "--judge_api_key"),
        ({}, f"train.py --judge_api_key {SECRET}", "--judge_api_key"),
        ({}, f"-- bash run.sh --api-key={SECRET}", "--api-key"),
        ({"vllm_mode": "server", "launch": {"server": {"api_key": SECRET}}}, "r.yaml", "--api-key"),
    ],
)
def test_a_secret_reaches_the_run_and_nothing_that_is_shown_or_saved(keys, line, arrives_as):
    write("r.yaml", make_recipe(**keys))
    job = read(line)
    invocation = invoke(job)
    assert SECRET not in f"{job!r} {invocation!r}"
    command = invocation.commands[0]
    following_words = dict(zip(command.real_argv, command.real_argv[1:], strict=False))
    assert (command.real_env | following_words)[arrives_as] == SECRET


def test_a_saved_recipe_takes_its_secret_from_the_environment(monkeypatch):
    saved = json.loads(json.dumps(read(f"train.py --judge_api_key {SECRET}").recipe))
    assert saved["judge_api_key"] == "${GRPO_SECRET_JUDGE_API_KEY}"
    monkeypatch.setenv("GRPO_SECRET_JUDGE_API_KEY", "another")
    assert invoke(read_request(Request(saved))).commands[0].real_argv[-2:] == ("--judge_api_key", "another")


def test_a_syntax_error_does_not_quote_a_secret():
    write("r.yaml", f"hub_token: {SECRET}: x\n")
    with pytest.raises(InputError) as raised:
        read("r.yaml")
    assert SECRET not in repr(raised.value.finding)
