"""Generated recipes, held both ways against TRL's own parser and configs.

DIFFERENTIAL_RECIPES sets how many are generated for each release, for a longer search than the suite has time for.
"""

import json
import os
import random
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import pytest
import yaml

from grpo_launch.config.read import read_job
from grpo_launch.config.request import Request
from grpo_launch.errors import LaunchError
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Machine
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Ports
from grpo_launch.upstream.compatibility import resolve_stack
from grpo_launch.upstream.keys import keys_for
from grpo_launch.upstream.ranges import RANGES
from grpo_launch.upstream.trl.settings import CONSTRAINTS, SPELLINGS

pytestmark = pytest.mark.stack

COUNT = int(os.environ.get("DIFFERENTIAL_RECIPES", "150"))
ORACLE = Path(__file__).with_name("trl_oracle.py")
BASE = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "reward_funcs": ["think_format_reward"],
    "output_dir": "out",
    "report_to": "none",
    "use_cpu": True,
}
# Whether these are accepted depends on the machine, a login or a file, and not on the recipe alone.
NOT_VARIED = {
    "ddp_backend", "deepspeed", "fsdp", "fsdp_config", "no_cuda", "push_to_hub_model_id", "tf32", "use_cpu",
    "use_mps_device",
}  # fmt: skip
ANY_VALUE = [None, True, False, 0, 1, -1, 2.5, "8", "1e3", "1e-6", "no", "false", "word", ["a"], [], {"a": "1e-7"}]
PLAUSIBLE = {
    "bool": [True, True, False],
    "int": [0, 1, 2, 3, 4, 8, 16, 100],
    "float": [0, 0.1, 0.25, 0.5, 1.0, 1.5, 10, 20],
    "str": ["word"],
    "dict": [{}, {"min_lr": "1e-7"}, '{"split_batches": true}'],
}
MISSPELT = ["learning_rte", "warmup_ratio", "overwrite_output_dir", "vllm_device", *(names[0] for names in SPELLINGS)]
# The configs turn these into another form, or fill them from another key.
NORMALIZED = {
    "accelerator_config", "datasets", "debug", "do_eval", "eval_steps", "include_num_input_tokens_seen",
    "lora_target_modules", "pad_to_multiple_of", "report_to", "scale_rewards", "local_rank", "torch_compile",
    "dataloader_pin_memory", "gradient_checkpointing", "gradient_checkpointing_kwargs",
}  # fmt: skip


@dataclass(frozen=True)
class Trial:
    recipe: dict
    plan: Plan | None  # None: refused on reading
    written: dict  # what TRL makes of the recipe
    emitted: dict | None  # and of the one that would run

    @property
    def verdict(self):
        return self.plan.verdict if self.plan else Verdict.REFUSED


def generate(keys, chance):
    """A few keys at random, or those of one rule together, since chance alone rarely breaks a rule."""
    names = (
        chance.choice(CONSTRAINTS).keys if chance.random() < 0.5 else chance.sample(sorted(keys), chance.randint(1, 3))
    )
    recipe = {**BASE, "use_vllm": chance.random() < 0.3, "vllm_mode": "colocate"}
    for key in (keys[name] for name in names if name in keys and name not in NOT_VARIED):
        plausible = key.choices or [value for kind in key.types for value in PLAUSIBLE.get(kind, [])]
        recipe[key.name] = chance.choice(plausible if plausible and chance.random() < 0.75 else ANY_VALUE)
    if chance.random() < 0.1 and (name := chance.choice(MISSPELT)) not in NOT_VARIED:
        recipe[name] = chance.choice(ANY_VALUE)
    return recipe


def _is_read(job, name):
    """A value behind a switch that is off may be anything."""
    return name not in RANGES or not RANGES[name].only_with or job.value(RANGES[name].only_with)


def plan_of(path, stack):
    try:
        job = read_job(Request(str(path)), stack, lambda script: script)
    except LaunchError:
        return None
    return make_plan(job, Facts(Machine(())))


@pytest.fixture(scope="module", params=["newest", "2025"])
def release(request):
    """The stack, and the folder that holds it if it is not the installed one."""
    overlay = request.getfixturevalue("stack_2025") if request.param == "2025" else None
    found = distributions(path=[str(overlay)] if overlay else sys.path)
    return resolve_stack({one.name: one.version for one in found if one.name in ("trl", "transformers")}), overlay


@pytest.fixture(scope="module")
def trials(release, make_workspace):
    stack, overlay = release
    workspace, chance = make_workspace(overlay=overlay), random.Random(0)
    recipes = [BASE, *(generate(keys_for(stack), chance) for _ in range(COUNT))]
    plans = []
    for number, recipe in enumerate(recipes):
        plans.append(plan := plan_of(workspace.write(f"written-{number}.yaml", yaml.safe_dump(recipe)), stack))
        if plan and plan.verdict is not Verdict.REFUSED:
            workspace.write(
                f"emitted-{number}.yaml", invocation_for(plan, workspace.folder, Ports()).files["recipe.yaml"]
            )
    workspace.run(sys.executable, ORACLE, workspace.folder).check()
    results = json.loads((workspace.folder / "results.json").read_text())
    return [
        Trial(recipe, plan, results[f"written-{number}"], results.get(f"emitted-{number}"))
        for number, (recipe, plan) in enumerate(zip(recipes, plans, strict=True))
    ]


def described(trial, result):
    return {name: value for name, value in trial.recipe.items() if name not in BASE or BASE[name] != value}, result


def test_what_trl_rejects_is_refused_or_corrected(trials):
    rejected = [trial for trial in trials if "error" in trial.written]
    assert len(rejected) > COUNT // 10
    assert [described(trial, trial.written) for trial in rejected if trial.verdict is Verdict.READY] == []


def test_what_is_emitted_is_accepted(trials):
    emitted = [trial for trial in trials if trial.emitted]
    assert len(emitted) > COUNT // 3
    assert any(trial.verdict is Verdict.CORRECTED for trial in emitted)
    assert [described(trial, trial.emitted) for trial in emitted if "error" in trial.emitted] == []


def test_trl_sees_the_values_that_were_planned(trials):
    differences = [
        (name, trial.plan.job.value(name), trial.emitted["values"][name])
        for trial in trials
        if trial.emitted and "values" in trial.emitted
        for name in trial.plan.job.recipe.keys() & trial.emitted["values"].keys() - NORMALIZED
        if _is_read(trial.plan.job, name)
        if trial.plan.job.value(name) and trial.plan.job.value(name) != trial.emitted["values"][name]
    ]
    assert differences == []


def test_the_tables_hold_the_keys_and_defaults_of_the_release(release, trials):
    keys, parsed = keys_for(release[0]), trials[0].written["values"]
    assert keys.keys() == {name for name in parsed if not name.startswith("_")}
    planned = {name: key.default for name, key in keys.items() if key.default is not None and name not in BASE}
    assert {name for name, default in planned.items() if parsed[name] != default} - NORMALIZED <= {"optim"}
