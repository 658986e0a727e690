import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from grpo_launch.config.request import Request
from grpo_launch.errors import UNREADABLE_INPUT, LaunchError
from grpo_launch.run.trainer_check import CheckReport, read_check_report
from grpo_launch.secrets import redact, secrets_in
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
        f"PGPASSWORD={SECRET} psql",
        f"'HF_TOKEN_WRITE': '{SECRET}'",
        f"--wandb_key {SECRET}",
        f"redis://:{SECRET}@cache:6379",
        f"https://example.org/data.jsonl?v=1&token={SECRET}&b=2",
        f"https://hooks.slack.com/services/{SECRET}",
    ],
)
def test_what_looks_like_a_secret_is_redacted(text):
    assert redact(text) == text.replace(SECRET, "<redacted>")


def test_a_wandb_key_is_told_from_a_project_and_a_commit():
    digits = "0f" * 20
    shown = f"--wandb_project grpo-7b --model_revision {digits} --wandb"
    assert redact(f"{shown} {digits}") == f"{shown} <redacted>"


def test_a_password_with_a_slash_is_redacted_whole():
    assert redact("s3://id:made/up+value@bucket/data") == "s3://id:<redacted>@bucket/data"


def test_a_known_secret_or_a_hub_token_is_redacted_anywhere():
    assert redact(f"a {SECRET} b hf_{'x' * 34}", [SECRET]) == "a <redacted> b <redacted>"


@pytest.mark.parametrize(
    "text",
    [
        "eos_token: <eos>",
        "pad_token='x' num_tokens=5",
        "hub_token=None",
        "KeyError: 'prompt'",
        "http://127.0.0.1:80/a",
        "sk-qwen3-8b-grpo-lr1e-6-long-run/checkpoint-5",
        "Missing key: model.layers.0.weight",
        "--answer_key solution --pad_token PAD_0",
        "TOKENIZERS_PARALLELISM=false PAD_TOKEN_ID=151643",
        "{'token': 'Hello', 'pass@1': 0.5, 'num_tokens': 1234567}",
        "token = get_token(name); api_key = os.environ['KEY']; key = self.key_states",
        '{"key": "launch.strategy"}',
        "git@github.com:me/repo",
        "https://git.example.org:8443/me/repo@main http://[::1]/a",
        "signal: 11 (SIGSEGV)",
        "bash -c 'API_KEY=$MY_KEY python'",
    ],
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
        ({}, f"train.py --wandb_key {SECRET}", "--wandb_key"),
        ({"env": {"ANYTHING": SECRET}}, "r.yaml", "ANYTHING"),
        ({"env": {"NCCL_PASSWORD": SECRET}}, "r.yaml", "NCCL_PASSWORD"),
        ({"env": {"DS_ACCESS": SECRET}}, "r.yaml", "DS_ACCESS"),
        ({}, f"train.py --config r.yaml --env.ANYTHING={SECRET}", "ANYTHING"),
        ({}, f"-- env ANYTHING={SECRET} torchrun train.py", "ANYTHING"),
        ({"hub_token": SECRET, "env": {"HF_TOKEN": "for-reading"}}, "r.yaml", "--hub_token"),
        ({"hub_token": "for-writing", "env": {"HF_TOKEN": SECRET}}, "r.yaml", "HF_TOKEN"),
        ({}, f"-- bash run.sh --api-key {SECRET}", "--api-key"),
        ({"vllm_mode": "server", "launch": {"server": {"api_key": SECRET}}}, "r.yaml", "--api-key"),
    ],
)
def test_a_secret_reaches_the_run_and_nothing_that_is_shown_or_saved(keys, line, arrives_as):
    write("r.yaml", make_recipe(**keys))
    job = read(line)
    invocation = invoke(job)
    assert SECRET not in f"{job!r} {invocation!r}"
    command = invocation.commands[0]
    following = dict(zip(command.real_argv, command.real_argv[1:], strict=False))
    assert (command.real_env | following)[arrives_as] == SECRET


def test_a_saved_recipe_takes_its_secret_from_the_environment(monkeypatch):
    saved = json.loads(json.dumps(read(f"train.py --judge_api_key {SECRET}").recipe))
    assert saved["judge_api_key"] == "${GRPO_SECRET_JUDGE_API_KEY}"
    monkeypatch.setenv("GRPO_SECRET_JUDGE_API_KEY", "another")
    assert invoke(read_request(Request(saved))).commands[0].real_argv[-2:] == ("--judge_api_key", "another")


def test_a_variable_that_a_saved_recipe_needs_is_named_and_is_not_set_to_its_placeholder():
    job = read_request(Request(make_recipe(env={"JUDGE_HOOK": "${JUDGE_HOOK}"}, run_name="a${GRPO_SECRET_RUN_NAME}")))
    [finding] = job.reading_findings
    assert (finding.code, finding.blocks) == ("unset-variable", False)
    assert finding.message.endswith("GRPO_SECRET_RUN_NAME, JUDGE_HOOK")
    invocation = invoke(job)
    assert "JUDGE_HOOK" not in f"{invocation.files} {invocation.commands[0].real_env}"


@pytest.mark.parametrize(
    "text",
    [
        f"hub_token: {SECRET}: x",
        f"hub_token: two {SECRET}: x",
        f"env:\n  A: b\n  ANYTHING: {SECRET}: x",
        f"env:\n  ANYTHING: *{SECRET}",
        f"env:\n  ANYTHING: !{SECRET} x",
        f"env:\n  ANYTHING: \u201c{SECRET}\u201d",
        f"env:\n\tANYTHING: {SECRET}",
        f"env:\n  A: b\n  ANYTHING:{SECRET}\n  C: d",
        f"env: {{ANYTHING: {SECRET}",
        f"env: ANYTHING={SECRET}",
    ],
)
def test_an_error_in_the_file_does_not_quote_a_secret(text):
    write("r.yaml", text + "\n")
    with pytest.raises(LaunchError) as raised:
        read("r.yaml")
    assert SECRET not in f"{raised.value} {raised.value.finding!r}"


@pytest.mark.parametrize("env", [f"A: [{SECRET}]", f"A={SECRET}:", f"A: {SECRET}\n  A: b", f"A: >\n    {SECRET}"])
def test_a_variable_that_is_written_oddly_is_not_shown(env):
    write("r.yaml", f"env:\n  {env}\n")
    assert SECRET not in repr(read("r.yaml"))


def test_a_refusal_by_the_trainer_check_is_saved_without_secrets():
    error = UNREADABLE_INPUT.found(f"nothing answers at http://me:{SECRET}@localhost", keys=["hub_token"])
    CheckReport("refused", errors=(error,)).write(Path())
    assert read_check_report(Path()).errors == (replace(error, message=error.message.replace(SECRET, "<redacted>")),)


def test_an_exported_secret_is_found_under_any_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    job = read(f"train.py --grader {SECRET}")
    assert SECRET not in repr(job)
    assert invoke(job).commands[0].real_argv[-2:] == ("--grader", SECRET)


def test_what_is_no_secret_stays():
    keys = {"output_dir": "sk-" + "a" * 30, "run_name": "sk-qwen3-8b-grpo-lr1e-6-long", "answer_key": "solution"}
    env = {"NCCL_DEBUG": "INFO", "WANDB_PROJECT": "grpo-2026", "MY_SWITCH": 1, "OTHER_SWITCH": "true"}
    job = read_request(Request(recipe := make_recipe(**keys, env=env, eos_token="<|im_end|>")))
    assert (job.recipe, job.launcher_config.secret_env) == (recipe, {})


def test_short_and_common_values_leave_a_log_as_it_is(tmp_path):
    env = {"A": "1", "B_TOKEN": "true", "MODE": "training", "LR": "0.000001", "API_KEY": "EMPTY", "DIR": str(tmp_path)}
    log = f"training step 1: true, lr 0.000001, EMPTY group, saved to {tmp_path}/out; sesameseed"
    assert redact(f"{log} sesame", secrets_in({**env, "PASSWORD": "sesame"}, private=env)) == f"{log} <redacted>"


@pytest.mark.parametrize(
    "argv",
    [
        ["run.sh", f"--api-key={SECRET}"],
        ["run.sh", "--judge", json.dumps({"api_key": SECRET, "url": f"http://me:p@{SECRET}@localhost"})],
        ["bash", "-c", f"PGPASSWORD={SECRET} python train.py ${{ANYTHING}}"],
        ["uv", "run", "--index-url", f"https://me:{SECRET}@localhost", "run.sh"],
    ],
)
def test_a_command_runs_as_typed(argv):
    job = read(shlex.join(["--", "env", "ANYTHING=a; b", *argv]))
    [command] = invoke(job).commands
    assert list(command.real_argv) == argv
    assert SECRET not in f"{job!r} {command!r}"


def test_a_secret_that_starts_with_a_dash_is_not_taken_for_a_flag():
    write("r.yaml", make_recipe(judge_api_key=f"-{SECRET}"))
    assert invoke(read("train.py --config r.yaml")).commands[0].real_argv[-1] == f"--judge_api_key=-{SECRET}"


def test_a_script_that_takes_no_flags_gets_its_secrets_in_a_private_file():
    write("r.yaml", make_recipe(judge_api_key=SECRET))
    job = read("train.py --config r.yaml")
    invocation = invoke(replace(job, script=replace(job.script, takes_flags=False)))
    assert SECRET not in repr(invocation)
    file = Path(invocation.commands[0].real_argv[-1])
    assert yaml.safe_load(file.read_text())["judge_api_key"] == SECRET
    assert file.parent.stat().st_mode & 0o077 == 0
