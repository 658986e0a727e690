"""From a recipe or a script to the plan after its rehearsal, with the trainer check inside."""

import json
import re
import shutil
import textwrap
from importlib import metadata
from itertools import filterfalse

import pytest
import yaml

import grpo_launch
from grpo_launch.config.launchers import Launcher, parse_launcher
from grpo_launch.config.request import Request
from grpo_launch.planner.basis import Basis
from grpo_launch.planner.plan import Verdict
from grpo_launch.upstream.torch import EFFICIENT_ATTENTION_SHARES_NO_KEYS
from tests.cpu_stack import tiny_vision
from tests.model_configs import make_config
from tests.planning import corrections, problems
from tests.rehearsal.attempts import plans_after_rehearsing
from tests.rehearsal.projects import shallow_gemma
from tests.rehearsal.scenes import PRELUDE, REPOSITORY, write_hollow_model

pytestmark = pytest.mark.stack

RECIPES = sorted(REPOSITORY.glob("recipes/*.yaml"))
QUICK = ("demo-zero3", "environment", "images")  # a recipe with one of these in its name; the others are slow tests
LAYERS = 1  # in place of each model's own, for the time that this takes
RECIPE = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "output_dir": "out",
    "dtype": "bfloat16",
    "bf16": True,
    "reward_funcs": ["think_format_reward"],
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 8,
    "num_generations": 4,
    "max_completion_length": 1024,
    "use_vllm": True,
    "vllm_mode": "colocate",
}
ON_A_T4 = """
    keys = dict(bf16=False, fp16=True, model_init_kwargs=dict(dtype="float32"), gradient_checkpointing=False)
    make(max_completion_length=1024, gradient_accumulation_steps=2, mask_truncated_completions={}, **keys).train()
    """
SCRIPTS = {
    "t4-full-group": ON_A_T4.format(False),
    "t4-masked": ON_A_T4.format(True),
    # The formulas train every weight, which needs 42 GiB.
    "frozen": """
        model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
        model.requires_grad_(False).model.norm.requires_grad_(True)
        make(model).train()
        """,
    "stuck": """
        import faulthandler, os, re, time

        def backtracks(completions, **_):
            # In place of the time limit, so that it does not depend on the load.
            stacks = open(os.environ["GRPO_LAUNCH_ATTEMPT"] + "/timed-out.txt", "w")
            faulthandler.dump_traceback_later(1, file=stacks, exit=True)
            return [float(bool(re.match(r"(.+)+!", each[0]["content"]))) for each in completions]  # backtracks

        make(rewards=backtracks).train()
        """,
}
SCRIPTS_RUN_ON = {  # a model, its layers, and the GPUs
    "t4": ("smollm2-135m", 2, "1xT4"),
    "frozen": ("qwen3-8b", 8, "1xRTX4090"),
    "stuck": ("qwen3-8b", 1, "1xH100"),
}


def write_stand_in_model(folder):
    name = folder.name.lower().removesuffix("-instruct")
    if "-vl-" in name:  # Qwen2.5-VL's processor needs torchvision, which the tests' stack lacks
        tiny_vision.write_processor(folder, shallow_gemma(LAYERS))
        return
    write_hollow_model(folder, make_config(name, num_hidden_layers=LAYERS))
    if name.startswith("qwen3"):  # its own template, which can call tools
        shutil.copy(
            metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja"), folder / "chat_template.jinja"
        )


def write_recipe_project(folder, recipe):
    """A folder that holds the model's config stands under its Hub id, and one of sums under a Hub dataset's."""
    keys = yaml.safe_load(recipe.read_text())
    write_stand_in_model(folder / keys["model_name_or_path"])
    shutil.copytree(recipe.parent, folder / "recipes")
    if not (data := folder / keys["dataset_name"]).exists():
        rows = (
            {"prompt": [{"role": "user", "content": f"{i} + 1?"}], "solution": f"${i + 1}$", "answer": f"{i + 1}"}
            for i in range(256)
        )
        data.mkdir(parents=True)
        (data / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    hardware = re.match(r"# Hardware: (\d+x[\w-]+)", recipe.read_text())
    return Request(str(recipe)), hardware[1] if hardware else "2xRTX4090"


def is_quick(recipe):
    return any(part in recipe.stem for part in QUICK)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    return rehearsed_plans(tmp_path_factory.mktemp("whole"), filter(is_quick, RECIPES), SCRIPTS)


@pytest.fixture(scope="module")
def other_plans(tmp_path_factory):
    return rehearsed_plans(tmp_path_factory.mktemp("others"), filterfalse(is_quick, RECIPES), {})


def rehearsed_plans(folder, recipes, scripts):
    launches = {recipe.stem: write_recipe_project(folder / recipe.stem, recipe) for recipe in recipes}
    for name, script in scripts.items():
        model, layers, gpus = SCRIPTS_RUN_ON[name.partition("-")[0]]
        write_hollow_model(folder / name / "model", make_config(model, num_hidden_layers=layers))
        (folder / name / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        command = parse_launcher(Launcher.ACCELERATE, (), ["train.py"])
        launches[name] = Request(None, (), command), gpus
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(folder / "huggingface"))
        return plans_after_rehearsing(folder, launches)


@pytest.mark.parametrize(("name", "is_unpadded"), [("t4-full-group", True), ("t4-masked", False)])
def test_a_script_on_a_t4_is_counted_with_the_kernel_of_its_worst_batch(plans, name, is_unpadded):
    plan = plans[name]
    takes_math = is_unpadded and plan.job.stack.has(EFFICIENT_ATTENTION_SHARES_NO_KEYS)
    assert ("backward" in plan.budget.trainer.math_phases) == takes_math
    peak = plan.facts.rehearsal.memory.peak
    assert 0.98 <= peak.formula_bytes / peak.counted_bytes <= 1.05


def test_trls_own_script_is_counted_as_it_is_planned(tmp_path, monkeypatch):
    """Under the real supervisor, so that the rehearsal is installed before any import."""
    write_hollow_model(tmp_path / "model", make_config("qwen3-8b", num_hidden_layers=4))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(
        (json.dumps({"prompt": [{"role": "user", "content": "a" * 237}]}) + "\n") * 64
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    plan = grpo_launch.rehearse(RECIPE, gpus="1xH100", completions=["<think>mine</think>"])

    rehearsal = plan.facts.rehearsal
    assert (plan.basis, len(rehearsal.memory.peaks)) == (Basis.REHEARSED, 3), plan
    for each in (rehearsal.memory.resting, *rehearsal.memory.peaks.values()):
        assert each.counted_bytes == pytest.approx(each.formula_bytes, rel=0.03)
    assert rehearsal.peak_resident_bytes < 1.5 * 2**30 < rehearsal.memory.peak.counted_bytes
    scores = {score.completion_kind: score.values for score in rehearsal.scores}
    assert (scores["prose"], scores["boxed answer"], scores["yours, 1"]) == ((0.0,), (1.0,), (1.0,))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "recipe", [pytest.param(each, id=each.stem, marks=() if is_quick(each) else pytest.mark.slow) for each in RECIPES]
)
def test_every_recipe_rehearses(request, recipe):
    plan = request.getfixturevalue("plans" if is_quick(recipe) else "other_plans")[recipe.stem]
    rehearsal = plan.facts.rehearsal
    assert (rehearsal.steps, rehearsal.findings, plan.basis) == (2, (), Basis.REHEARSED), rehearsal
    assert plan.verdict is not Verdict.REFUSED
    assert plan.time.counts_rewards


def test_the_count_of_a_model_that_the_script_froze_replaces_the_formulas(plans):
    plan = plans["frozen"]
    peak = plan.facts.counted_memory.peak
    assert (
        peak.counted_bytes
        == sum(plan.budget.trainer.phases["backward"].values())
        < plan.budget.gpus[0].gpu.free_bytes
        < peak.formula_bytes
    )
    assert (plan.verdict, plan.basis, problems(plan), corrections(plan)) == (Verdict.READY, Basis.REHEARSED, {}, {})


def test_a_reward_that_holds_the_gil_is_ended_and_refuses_nothing(plans):
    plan = plans["stuck"]
    assert "was reached in backtracks" in plan.facts.rehearsal.not_rehearsed[-1].reason
    assert (plan.verdict, plan.basis) == (Verdict.READY, Basis.ASSUMED)
