"""Many kinds of secret go into a launch whose script prints them all. Then every byte of every output is searched."""

import json
import subprocess
import sys

import pytest
import yaml

import grpo_launch
from tests.mock_run import RECIPE, WAIT_SECONDS, MockRun

MARK = "q7Zx"  # in every secret, so that one search finds any of them, however it is quoted
ENV = {
    "PGPASSWORD": f"{MARK}-postgres",
    "HF_TOKEN_WRITE": f"{MARK}-write",
    "ALERTS": f"https://chat.invalid/hook/{MARK}",
    "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer {MARK}-otel",
    "DATABASE_URL": f"postgres://me:{MARK}-url@db.invalid/runs",
    "JUDGE": f'a "quoted" \\ {MARK} phrase',
    "SIGNING_KEY": f"-----BEGIN-----\n{MARK}{MARK}\n-----END-----",
    "VLLM_API_KEY": f"{MARK}-engine",
}
HARMLESS = {"NCCL_DEBUG": "WARN", "VERBOSE": "1", "STRICT": "true"}
KEYS = {
    "judge_api_key": f"{MARK}-judge",
    "judge_url": f"https://me:{MARK}-password@judge.invalid/v1?sig={MARK}-signed",
    "run_name": f"sk-{MARK * 8}",
}
FLAGS = {"wandb_key": f"{MARK}-wandb"}
HUB_TOKEN, EXPORTED = f"{MARK}-hub", {"OPENAI_API_KEY": f"{MARK}-exported"}
COMMENTS = f"# OLD_HOOK: https://chat.invalid/{MARK}\n# log in with {ENV['PGPASSWORD']}\n"
SCRIPT = """
import json, os, sys
from dataclasses import dataclass

if "NEVER" in os.environ:  # only for the launcher to read
    from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser

    @dataclass
    class Arguments(ScriptArguments):
        reward_funcs: list[str] | None = None
        judge_api_key: str | None = None
        judge_url: str | None = None
        wandb_key: str | None = None

    arguments, config, model = TrlParser((Arguments, GRPOConfig, ModelConfig)).parse_args_and_config()
    GRPOTrainer(model=model.model_name_or_path, args=config).train()

import stage, yaml
recipe = yaml.safe_load(open(sys.argv[sys.argv.index("--config") + 1]))
os.environ.update(recipe.pop("env"))
got = {**recipe, **{name.lstrip("-"): value for name, value in zip(sys.argv, sys.argv[1:])}, **os.environ}
stage.tell("got", got)
print("step 1 is true", got, json.dumps(got), *got.values(), os.environ["DATABASE_URL"].split(":")[2].split("@")[0])
raise ConnectionError(f"{os.environ['ALERTS']} refused {got['wandb_key']}")
"""


def command(run, *arguments, **env):
    argv = [sys.executable, "-m", "grpo_launch", *arguments]
    done = subprocess.run(argv, cwd=run.folder, env=run.env | env, capture_output=True, timeout=WAIT_SECONDS)
    return done.stdout + done.stderr


def received(run):
    got = json.loads((run.stage / "got").read_text())
    (run.stage / "got").unlink()
    return {name: got.get(name) for name in (*ENV, *HARMLESS, *KEYS, *FLAGS, *EXPORTED, "HF_TOKEN")}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with MockRun(tmp_path_factory.mktemp("secrets"), gpus=1) as run:
        recipe = {**RECIPE, **KEYS, "hub_token": HUB_TOKEN, "env": ENV | HARMLESS}
        (run.folder / "recipe.yaml").write_text(COMMENTS + yaml.safe_dump(recipe))
        (run.folder / "train.py").write_text(SCRIPT)
        run.env |= EXPORTED
        line = ["--ignore", "cpu-build", "train.py", "--config", "recipe.yaml", "--wandb_key", FLAGS["wandb_key"]]
        outputs = {"launch": command(run, "--html", "plan.html", "--save-recipe", "saved.yaml", *line)}
        got = received(run)
        outputs["json"] = command(run, "--json", "--dry-run", *line)
        outputs["refusal"] = command(run, "--dry-run", *line, "--env.A", f"{MARK}-flag", "--beta", f"hf_{MARK * 6}")
        outputs["explain"] = command(run, "explain", str(run.attempt() / "trainer.log"))
        yield run, outputs, got


def test_the_run_gets_every_value(launched):
    assert launched[2] == ENV | HARMLESS | KEYS | FLAGS | EXPORTED | {"HF_TOKEN": HUB_TOKEN}


def test_no_output_holds_a_secret(launched, monkeypatch):
    run, outputs, _ = launched
    monkeypatch.chdir(run.folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", run.env["XDG_CACHE_HOME"])
    plan = grpo_launch.plan("recipe.yaml", gpus="1xH100")
    python = f"{plan!r} {plan._repr_html_()} {plan.to_dict()} {plan.recipe} {plan.job!r} {plan.findings}"
    files = [path for path in run.folder.rglob("*") if path.is_file() and path != run.folder / "recipe.yaml"]
    assert {"plan.json", "trainer.log", "plan.html", "saved.yaml", "recipe.yaml"} <= {path.name for path in files}
    outputs = {**outputs, "python": python.encode(), **{str(path): path.read_bytes() for path in files}}
    lines = [(name, line) for name, data in outputs.items() for line in data.splitlines()]
    assert [(name, line[:at][-80:]) for name, line in lines if (at := line.find(MARK.encode())) >= 0] == []


def test_the_rest_of_the_output_is_whole(launched):
    run, outputs, _ = launched
    for shown in (outputs["launch"], (run.attempt() / "trainer.log").read_bytes()):
        assert b"step 1 is true" in shown
        assert b"ConnectionError: <redacted> refused <redacted>" in shown
    assert b"ConnectionError" in outputs["explain"]
    assert b"beta" in outputs["refusal"]
    assert b'"NCCL_DEBUG": "WARN"' in outputs["json"]


def test_the_saved_recipe_runs_with_the_variables_that_it_names(launched):
    run, outputs, first = launched
    variables = {
        **ENV,
        "HF_TOKEN": HUB_TOKEN,
        "GRPO_SECRET_JUDGE_API_KEY": KEYS["judge_api_key"],
        "GRPO_SECRET_JUDGE_URL": f"{MARK}-password",
        "GRPO_SECRET_JUDGE_URL_": f"{MARK}-signed",
        "GRPO_SECRET_RUN_NAME": KEYS["run_name"],
        "GRPO_SECRET_WANDB_KEY": FLAGS["wandb_key"],
    }
    assert f"set {', '.join(sorted(variables))} in the environment".encode() in outputs["launch"]
    assert b"no secrets" not in outputs["launch"]
    output = command(run, "saved.yaml", "--ignore", "cpu-build", "--output_dir", "again", **variables)
    assert received(run) == first
    assert MARK.encode() not in output
