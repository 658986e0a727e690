"""Plans for scripts with tools, an environment or a rollout_func."""

from dataclasses import replace

import pytest

from grpo_launch.config.script import Rollouts, Script
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.facts.text import Data, Split, Text
from grpo_launch.facts.tools import ToolUse
from grpo_launch.planner.planning import make_plan
from grpo_launch.report.wording import summary
from grpo_launch.script import examine_script
from tests.builders import make_job
from tests.checks.judging import COLOCATED
from tests.planning import corrections, make_facts, problems, stack_of

TOOLS, ENVIRONMENT = Rollouts(has_tools=True, tool_names=("add",)), Rollouts(has_environment=True)
SERVER = {"use_vllm": True, "vllm_mode": "server"}


def plan_with(rollouts, trl="1.20.0", text=None, gpus="1xH100", **keys):
    """At the trainer check, with prompts of 128 tokens."""
    job = make_job(stack_of(trl=trl), **{"max_completion_length": 512, **keys})
    script = Script("train.py", False, rollouts=rollouts, has_built_its_trainer=True)
    job = replace(job, recipe={**job.recipe, **keys}, script=script)  # with the keys that are None
    facts = make_facts(gpus=gpus, prompt_tokens=128)
    return make_plan(job, replace(facts, text=text or facts.text))


@pytest.mark.parametrize("has_built_its_trainer", [False, True])
def test_the_template_is_listed_as_skipped_until_the_trainer_check(has_built_its_trainer):
    script = Script("train.py", False, rollouts=TOOLS, has_built_its_trainer=has_built_its_trainer)
    plan = make_plan(replace(make_job(), script=script), make_facts())
    assert any("chat template" in each.check for each in plan.skipped) is not has_built_its_trainer


def test_a_colocated_engine_gets_room_for_the_turn_after_a_full_completion():
    keys = {**COLOCATED, "vllm_max_model_length": 256}
    assert corrections(plan_with(Rollouts(), **keys))["vllm_max_model_length"] == 640
    assert corrections(plan_with(TOOLS, **keys))["vllm_max_model_length"] == 704


@pytest.mark.parametrize(("rollouts", "length"), [(Rollouts(), None), (TOOLS, 128 + 2 * 512)])
def test_vllms_own_server_needs_room_for_a_whole_turn_after_the_history(rollouts, length):
    plan = plan_with(rollouts, gpus="2xH100", **SERVER, launch={"server": {"max_model_len": 704}})
    assert corrections(plan).get("launch.server.max_model_len") == length
    assert ("server-rejects-later-turn" in problems(plan)) == bool(length)


@pytest.mark.parametrize(("trl", "is_lowered"), [("1.1.0", False), ("1.2.0", True)])
def test_the_length_is_not_lowered_where_it_decides_what_becomes_of_a_result(trl, is_lowered):
    keys = {**COLOCATED, "vllm_gpu_memory_utilization": 0.15}
    plan = plan_with(TOOLS, trl, gpus="1xL4", **keys, vllm_max_model_length=40960)
    assert ("vllm_max_model_length" in corrections(plan)) == is_lowered
    assert (
        "tool-result-overflows" in problems(plan_with(TOOLS, trl, **keys, vllm_max_model_length=2048))
    ) != is_lowered


def test_without_vllm_the_last_turn_is_generated_after_a_whole_completion():
    def cache(rollouts, **keys):
        plan = plan_with(rollouts, max_completion_length=4096, use_vllm=False, **keys)
        return plan.budget.gpus[0].phases[Phase.GENERATE]["generation_cache"]

    assert cache(TOOLS) / cache(Rollouts()) == pytest.approx((128 + 2 * 4096) / (128 + 4096))
    assert cache(TOOLS, max_tool_calling_iterations=0) == cache(Rollouts())


@pytest.mark.parametrize(("trl", "fate"), [("1.1.0", "is cut"), ("1.20.0", "is dropped")])
def test_the_plan_shows_the_turns_and_what_becomes_of_a_long_result(trl, fate):
    rows = dict(summary(plan_with(TOOLS, trl, max_tool_calling_iterations=3)))
    assert rows["tools"] == "add"
    assert rows["turns"].startswith("up to 4, in 512 tokens")
    assert fate in rows["turns"]
    assert "turns" not in dict(summary(plan_with(Rollouts(), trl)))


@pytest.mark.parametrize(("observed", "assumed"), [(None, 900 + 512), (2000, 900 + 2000)])
def test_a_first_observation_is_assumed_on_top_of_what_was_counted(observed, assumed):
    text = Text(tool_use=ToolUse(preamble_tokens=900, prompts_are_whole=False, observation_tokens=observed))
    lengths = plan_with(ENVIRONMENT, text=text).budget.lengths
    assert (lengths.prompt_tokens, lengths.prompt_is_assumed) == (assumed, True)


@pytest.mark.parametrize(("trl", "is_refused"), [("1.8.0", True), ("1.9.0", False)])
def test_an_environment_may_supply_the_prompts(trl, is_refused):
    text = Text(data=Data("d", None, (), Split("train", 64, ("seed",))))
    assert ("prompt-column-missing" in problems(plan_with(ENVIRONMENT, trl, text))) == is_refused


def test_tools_need_chats_and_a_completion_limit():
    text = Text(128, 128, data=Data("d", None, (), Split("train", 64, ("prompt",), text_prompts=64)))
    assert problems(plan_with(TOOLS, text=text))["tools-cannot-run"].blocks
    assert "tools-cannot-run" in problems(plan_with(TOOLS, max_completion_length=None))
    assert "tools-cannot-run" not in problems(plan_with(ENVIRONMENT, text=text))  # it has no tools


@pytest.mark.parametrize(
    ("code", "trl", "keys"),
    [
        ("generation-crawls", "1.20.0", {"use_vllm": False, "generation_kwargs": {"use_cache": False}}),
        ("identical-completions", "1.20.0", {**COLOCATED, "generation_kwargs": {"seed": 1}}),
        ("importance-ratio-bias", "1.20.0", {**COLOCATED, "repetition_penalty": 1.1}),
        ("known-crash", "0.28.0", {**SERVER, "gpus": "2xH100"}),
    ],
)
def test_what_a_rollout_func_bypasses_is_not_warned_of(code, trl, keys):
    assert code in problems(plan_with(Rollouts(), trl, **keys))
    assert code not in problems(plan_with(Rollouts(is_custom=True), trl, **keys))


@pytest.mark.parametrize(
    ("arguments", "trl", "rollouts"),
    [
        ("tools=[add]", "1.20.0", TOOLS),
        ("tools=TOOLS", "1.20.0", TOOLS),
        ("tools=None", "1.20.0", Rollouts()),
        ("tools=[add]", "0.24.0", Rollouts()),
        ("environment_factory=Game", "1.20.0", ENVIRONMENT),
        ("rollout_func=add", "1.20.0", Rollouts(is_custom=True)),
    ],
)
def test_the_source_shows_them_before_the_script_runs(tmp_path, arguments, trl, rollouts):
    path = tmp_path / "train.py"
    path.write_text(f"from trl import GRPOTrainer\ndef add(): pass\nTOOLS = [add]\nGRPOTrainer('m', {arguments})")
    assert examine_script(Script(str(path), False), stack_of(trl=trl), installed=False).rollouts == rollouts
