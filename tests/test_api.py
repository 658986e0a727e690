import pytest

import grpo_launch
from tests.builders import make_recipe
from tests.planning import cli_json, write_project

NEWEST = {"trl": "1.20.0", "vllm": "0.35.0"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_plan_from_python_is_the_commands(tmp_path):
    plan = grpo_launch.plan(tmp_path / "recipe.yaml", gpus="2xH100", stack=NEWEST)
    printed = cli_json(tmp_path, "recipe.yaml", "--gpus", "2xH100", "--stack", "trl=1.20.0,vllm=0.35.0")
    for field in ("verdict", "recipe", "gpus", "engine"):
        assert plan.to_dict()[field] == printed[field]


def test_a_sweep_goes_on_past_a_refusal():
    plans = [grpo_launch.plan(make_recipe(num_generations=n), gpus="1xH100", stack=NEWEST) for n in (7, 8)]
    assert [plan.verdict for plan in plans] == ["refused", "ready"]


def test_unreadable_input_raises():
    with pytest.raises(grpo_launch.LaunchError, match=r"absent\.yaml"):
        grpo_launch.plan("absent.yaml", gpus="1xH100")


def test_a_plan_shows_itself_as_text_and_as_html():
    plan = grpo_launch.plan("recipe.yaml", gpus="1xH100", stack=NEWEST)
    assert "ready: it may run as written" in repr(plan)
    assert "H100" in plan._repr_html_()


def test_a_misspelt_fix_is_not_taken_for_the_default():
    with pytest.raises(grpo_launch.LaunchError, match="none, safe, all"):
        grpo_launch.plan("recipe.yaml", gpus="1xH100", fix="None")
