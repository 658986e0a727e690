"""The README and the manual: their commands run, their examples are valid and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from datetime import datetime, timezone
from pathlib import Path

import pytest
import yaml

from grpo_launch.cli import main
from grpo_launch.cli.arguments import own_flags, parse_arguments
from grpo_launch.config.launch import Launch
from grpo_launch.run.record import Record
from grpo_launch.system.machine import read_machine_file
from tests.builders import make_recipe
from tests.model_configs import write_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NO_PLAN = {"status", "explain", "doctor", "schema", "completion"}
STARTS_CODE = {"--inspect", "--rehearse", "--trial"}
MODELS = {
    "model": "qwen3-0.6b",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "qwen3-0.6b",
    "Qwen/Qwen3-0.6B": "qwen3-0.6b",
    "Qwen/Qwen3-8B": "qwen3-8b",
}

SCRIPT = """
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config
from trl.scripts.grpo import GRPOScriptArguments
script, config, model = TrlParser((GRPOScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
GRPOTrainer(model.model_name_or_path, args=config, peft_config=get_peft_config(model), dtype=model.dtype).train()
"""


def blocks(language):
    found = (re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES)
    return [block for page in found for block in page]


def commands(program):
    lines = (line for block in blocks("sh") for line in block.replace("\\\n", " ").splitlines())
    pipelines = (part for line in lines for part in line.split(" | "))
    argv = (shlex.split(part.partition(" > ")[0], comments=True) for part in pipelines)
    return [command[1:] for command in argv if command[:1] == [program]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Every file that the pages' commands name. Folders stand in for models on the Hub."""
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    shutil.copy(ROOT / "configs" / "zero3.yaml", tmp_path)
    for name, shape in MODELS.items():
        write_model(tmp_path / name, shape)
    record = Record(started_at=datetime.now(timezone.utc), host="node-7", versions={})
    files = {
        "recipe.yaml": yaml.safe_dump(make_recipe()),
        "rewards.py": next(block for block in blocks("python") if "def correct(" in block),
        "outputs/sums/_launch/001/record.json": record.model_dump_json(),
        "machine.json": blocks("json")[0],
        "zero3.json": '{"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": "auto"}',
        "train.py": SCRIPT,
        "my_project/__init__.py": "",
        "my_project/grpo.py": SCRIPT,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


@pytest.mark.parametrize("argv", commands("grpo-launch"), ids=" ".join)
def test_a_command_is_accepted(project, argv):
    """What would train is only planned here, on GPUs that are described; tests/real trains in each form."""
    parse_arguments(argv)
    if argv[0] == "explain":
        argv = ["explain", "train.py", *argv[2:]]
    elif argv[0] not in NO_PLAN:
        hardware = [] if {"--gpus", "--machine", "--use_cpu"} & set(argv) else ["--gpus", "8xH100"]
        argv = [*hardware, "--stack", "trl=1.20.0", *(argument for argument in argv if argument not in STARTS_CODE)]
    assert main(argv) == 0


@pytest.mark.parametrize("argv", commands("make"), ids=" ".join)
def test_a_make_target_exists(argv):
    assert subprocess.run(["make", "--dry-run", *argv], cwd=ROOT, capture_output=True).returncode == 0


def test_the_examples_of_files_are_valid(project):
    examples = [example["launch"] for example in map(yaml.safe_load, blocks("yaml")) if "launch" in (example or {})]
    assert examples
    for example in examples:
        Launch.model_validate(example)
    assert len(read_machine_file("machine.json").gpus) == 2


def anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return {*slugs, *re.findall(r'<a id="([^"]+)">', text)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [("commands.md", own_flags()), ("recipes.md", Launch.model_fields), ("runs.md", Record.model_fields)],
    ids=["flags", "launch keys", "record fields"],
)
def test_a_page_names_every_one(page, names):
    named = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))))
    assert set(names) - {"-h"} <= named


@pytest.mark.parametrize("page", ["contributing.md", "memory-model.md"])
def test_the_contributors_paths_exist(page):
    package = ROOT / "launcher/grpo_launch"
    paths = re.findall(r"`([\w/]+(?:\.py|\.txt|/))`", (ROOT / "docs" / page).read_text())
    assert paths
    roots = (ROOT, package, package / "estimate/memory")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
