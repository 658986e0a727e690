"""The recipes that ship, each on the hardware that its first line names."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import grpo_launch
from grpo_launch.facts.text import Text
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from tests.builders import NEWEST
from tests.model_configs import write_model
from tests.planning import problems

RECIPES = sorted(path for path in Path(__file__).parents[1].glob("recipes/*.yaml") if not path.name.startswith("demo"))
LONG_PROMPT_TOKENS = 1024


@pytest.fixture(params=RECIPES, ids=lambda path: path.stem)
def plan(request, tmp_path, monkeypatch):
    """Offline: a folder that holds the model's config stands under its Hub id."""
    text = request.param.read_text()
    hardware = re.match(r"# Hardware: (\d+x[\w-]+)", text)
    assert hardware, "the first line must name the GPUs as --gpus does: # Hardware: 8xH100"
    model = yaml.safe_load(text)["model_name_or_path"]
    write_model(tmp_path / model, model.split("/")[1].lower().removesuffix("-instruct"))
    (tmp_path / "recipes").symlink_to(request.param.parent)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    return grpo_launch.plan(request.param, gpus=hardware[1], stack={"trl": NEWEST["trl"]})


def faults(plan):
    """A workaround is for a fault of upstream's, which no recipe can avoid."""
    return [code for code, finding in problems(plan).items() if not finding.workaround]


def test_a_recipe_is_ready_on_its_hardware(plan):
    assert not faults(plan)
    assert plan.verdict is Verdict.READY
    assert plan.budget.gpus


def test_a_recipe_stays_ready_when_the_prompts_are_long(plan):
    longer = make_plan(plan.written, replace(plan.facts, text=Text(LONG_PROMPT_TOKENS, LONG_PROMPT_TOKENS)))
    assert longer.budget.lengths.prompt_tokens == LONG_PROMPT_TOKENS
    assert not faults(longer)
    assert longer.verdict is Verdict.READY
