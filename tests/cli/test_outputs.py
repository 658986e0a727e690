"""--html and --save-recipe, through the command."""

import json
from pathlib import Path

import pytest
import yaml

from grpo_launch.cli import main
from tests.mock_run import MockRun
from tests.model_configs import write_model

TOKEN, OLD_TOKEN = "hf_" + "a" * 30, "hf_" + "b" * 30
RECIPE = """\
# Mine
model_name_or_path: model
torch_dtype: bfloat16  # the old name
learning_rate: 1e-6
dataset_name: data
reward_funcs: [think_format_reward]

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.95  # greedy
vllm_max_model_length: 1024
output_dir: out
"""
SECRETS = f"""\
hub_token: {TOKEN}  # rotate me
# hub_token: {OLD_TOKEN}
run_name: http://me:hunter22@localhost
model_init_kwargs:
  token: {TOKEN}
  storage_options: {{password: sesame}}
env:
  WANDB_API_KEY: abc
  NCCL_DEBUG: INFO
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    write_model(tmp_path / "model", "qwen3-1.7b")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))

    def plan(*arguments, status=0):
        actual = main(["--json", "--gpus", "2xH100", "--stack", "trl=1.20.0", *arguments])
        output = capsys.readouterr()
        assert actual == status, output.out
        return {**json.loads(output.out), "said": output.err}

    return plan


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_the_saved_recipe_is_the_plans_in_the_users_layout(plan, line_end, encoding):
    Path("recipe.yaml").write_text(RECIPE, encoding=encoding, newline=line_end)
    planned = plan("recipe.yaml", "--save-recipe", "saved.yaml")["recipe"]
    saved = Path("saved.yaml").read_bytes().decode()
    assert yaml.safe_load(saved) == planned
    expected = RECIPE.replace("torch_dtype", "dtype").replace("0.95", str(planned["vllm_gpu_memory_utilization"]))
    assert saved.startswith(expected.replace("\n", line_end))
    again = plan("saved.yaml")
    assert (again["verdict"], again["recipe"]) == ("ready", planned)


@pytest.mark.parametrize(
    "settings",
    [
        ["--config", "recipe.yaml", "--max_steps", "7"],
        ["--model_name_or_path", "model", "--dataset_name", "data", "--reward_funcs", "think_format_reward"],
    ],
)
def test_a_commands_flags_are_saved_too(plan, settings):
    command = ["--config_file", "configs/zero2.yaml", "--num_processes", "2", "-m", "trl.scripts.grpo", *settings]
    first = plan("--save-recipe", "saved.yaml", *command, "--output_dir", "out")
    saved = Path("saved.yaml").read_text()
    assert yaml.safe_load(saved) == first["recipe"]
    assert ("# Mine" in saved) == ("--config" in settings)
    assert plan("saved.yaml")["gpus"] == first["gpus"]


def test_no_secret_reaches_another_file(plan):
    Path("recipe.yaml").write_text(RECIPE + SECRETS)
    said = plan("recipe.yaml", "--save-recipe", "saved.yaml", "--html", "plan.html")["said"]
    for name in ("saved.yaml", "plan.html"):
        text = Path(name).read_text()
        assert "NCCL_DEBUG" in text
        assert [secret for secret in (TOKEN, OLD_TOKEN, "hunter22", "sesame", ": abc") if secret in text] == []
    assert "HF_TOKEN, WANDB_API_KEY" in said
    assert "# rotate me" in Path("saved.yaml").read_text()


def test_saving_over_the_input_keeps_its_secrets_its_mode_and_its_link(plan):
    Path("recipe.yaml").write_text(RECIPE + SECRETS)
    Path("recipe.yaml").chmod(0o600)
    Path("link.yaml").symlink_to("recipe.yaml")
    plan("recipe.yaml", "--hub_token", "only-on-the-command-line", "--save-recipe", "link.yaml")
    saved = Path("recipe.yaml").read_text()
    assert SECRETS in saved
    assert "torch_dtype" not in saved
    assert "only-on-the-command-line" not in saved
    assert Path("link.yaml").is_symlink()
    assert Path("recipe.yaml").stat().st_mode & 0o777 == 0o600


def test_a_refused_plan_has_a_page_but_saves_no_recipe(plan):
    plan("recipe.yaml", "--fix", "none", "--save-recipe", "recipe.yaml", "--html", "plan.html", status=3)
    assert Path("recipe.yaml").read_text() == RECIPE
    assert ">refused<" in Path("plan.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--save-recipe", "missing/saved.yaml"], "there is no folder"),
        (["--save-recipe", "model"], "it is a folder"),
        (["--save-recipe", "x" * 300], "too long"),
        (["--html", ""], "it is a folder"),
        (["--html", "./recipe.yaml"], "already uses it"),
        (["--html", "both", "--save-recipe", "both"], "already uses it"),
        (["--config_file", "accelerate.yaml", "--save-recipe", "accelerate.yaml"], "already uses it"),
    ],
)
def test_a_file_that_cannot_be_written_is_named(plan, flags, cause):
    Path("accelerate.yaml").write_text("distributed_type: MULTI_GPU\n")
    [finding] = plan("recipe.yaml", *flags, status=2)["findings"]
    assert cause in finding["message"]
    assert Path("recipe.yaml").read_text() == RECIPE


@pytest.mark.parametrize("flag", ["--html", "--save-recipe"])
@pytest.mark.parametrize("name", ["data/train.jsonl", "link.html", "model/config.json", "rewards.py", "rows.yaml"])
def test_no_input_is_overwritten(plan, flag, name):
    Path("data").mkdir()
    for file in ("data/train.jsonl", "rewards.py", "rows.yaml"):
        Path(file).write_text('{"prompt": "Hello"}\n')
    Path("link.html").symlink_to("data/train.jsonl")
    Path("recipe.yaml").write_text(RECIPE + "datasets: [{path: json, data_files: [rows.yaml]}]\n")
    content = Path(name).read_bytes()
    [finding] = plan("recipe.yaml", flag, name, status=2)["findings"]
    assert f"{flag} cannot write {name}" in finding["message"]
    assert Path(name).read_bytes() == content


def test_our_own_earlier_output_is_replaced_whatever_its_name(plan):
    for seed in ("1", "2"):
        plan("recipe.yaml", "--html", "page", "--save-recipe", "saved", "--seed", seed)
    assert yaml.safe_load(Path("saved").read_text())["seed"] == 2


@pytest.mark.parametrize("command", [["train.py"], ["--", "bash", "train.sh"]])
def test_settings_that_only_the_script_can_read_are_not_replaced(plan, command):
    Path("train.py").write_text("import sys, yaml\nprint(yaml.safe_load(open(sys.argv[2])))\n")
    [finding] = plan("--save-recipe", "recipe.yaml", *command, "--settings", "recipe.yaml", status=2)["findings"]
    assert "already uses it" in finding["message"]


def test_a_bad_path_stops_a_launch_before_it_starts_anything(tmp_path):
    with MockRun(tmp_path) as run:
        run.start("--save-recipe", "missing/saved.yaml").check(2)
    assert not (tmp_path / "out").exists()


def test_the_page_is_there_during_the_run_and_gains_the_measurements_after_it(tmp_path):
    with MockRun(tmp_path) as run:
        run.start("--html", "plan.html").told("step-of-0")
        assert "measured peak" not in (tmp_path / "plan.html").read_text()
        run.finish()
        run.check(0)
    page = (tmp_path / "plan.html").read_text()
    assert "finished, exit status 0" in page
    assert page.count("measured peak") == page.count("<polygon") == 2
