"""What `init` writes, read back and planned as a launch would plan it."""

import json
from dataclasses import replace

import pytest
import yaml

from grpo_launch.cli import main
from grpo_launch.config.job import Job
from grpo_launch.facts.text import Token, Tokenizer
from grpo_launch.findings import Change
from grpo_launch.planner.layout import fastest_layout
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.report.new_recipe import new_recipe
from tests.builders import make_stack
from tests.machines import PACKAGES, facts_on
from tests.model_configs import write_model
from tests.planning import make_facts, problems, stack_of

GIVEN = {"model_name_or_path": "model", "dataset_name": "data", "reward_funcs": ["mine.score"], "output_dir": "out"}
PAIRS = [  # the model, each machine's GPUs, the machines, and whether it takes LoRA
    ("qwen2.5-0.5b", "1xT4", 1, False),
    ("qwen2.5-1.5b", "1xT4", 1, True),
    ("qwen3-0.6b", "1xRTX4090", 1, False),
    ("qwen2.5-3b", "1xRTX4090", 1, True),
    ("llama-3.2-1b", "3xL4", 1, False),
    ("qwen3-1.7b", "1xH100", 1, False),
    ("qwen2.5-7b", "1xH100", 1, True),
    ("qwen3-4b", "4xL40S", 1, False),
    ("qwen3-8b", "8xH100", 1, False),
    ("qwen3-30b-a3b", "8xH200", 1, False),
    ("qwen3-32b", "8xH100", 2, False),
    ("llama-3.1-70b", "8xH100", 1, True),
    ("llama-3.1-70b", "8xH100", 4, False),
]


def written_for(facts, stack=None, **keys):
    given = Job({**GIVEN, **keys}, stack or make_stack())
    text = new_recipe(fastest_layout(given, facts), given)
    plan = make_plan(Job(yaml.safe_load(text), given.stack), facts)
    assert (plan.verdict, problems(plan)) == (Verdict.READY, {}), text
    return text, plan


@pytest.mark.parametrize(("model", "gpus", "machines", "takes_lora"), PAIRS)
def test_the_recipe_is_ready_with_no_warning(model, gpus, machines, takes_lora):
    text, plan = written_for(make_facts(model, gpus), launch={"num_machines": machines})
    assert plan.job.settings.use_peft == ("LoRA" in text) == takes_lora
    assert plan.job.engine
    assert takes_lora or plan.budget.trainer.has_master_weights or plan.budget.trainer.load_dtype == "float32"
    assert "faster-setting" not in {finding.code for finding in plan.findings}
    assert len(text.splitlines()) < 45


@pytest.mark.parametrize(
    "keys",
    [
        {"per_device_train_batch_size": 3, "num_generations": 5, "learning_rate": 3e-6},
        {"gradient_accumulation_steps": 6, "use_vllm": False, "run_name": "a: b\n# c"},
        {"vllm_mode": "server", "use_peft": True, "generation_batch_size": 96},
        {"vllm_gpu_memory_utilization": 0.5, "dtype": "bfloat16", "gradient_checkpointing": True},
    ],
    ids=" ".join,
)
def test_the_users_keys_are_fixed(keys):
    _, plan = written_for(make_facts("qwen3-1.7b", "4xH100"), **keys)
    assert {key: plan.job.written(key) for key in keys} == keys


@pytest.mark.parametrize("trl", ["0.19.1", "0.24.0", "1.0.0"])
def test_it_follows_the_release(trl):
    _, plan = written_for(make_facts("qwen2.5-3b", "4xH100"), stack_of(trl=trl))
    assert plan.budget.trainer.load_dtype == "float32" or plan.budget.trainer.has_master_weights


def test_fsdp_is_corrected_without_the_split_that_would_keep_whole_gradients():
    facts = make_facts("llama-3.1-70b", "8xH100")
    _, written = written_for(facts, launch={"num_machines": 4, "strategy": "fsdp2"})
    plan = make_plan(written.job.changed(Change("", {"activation_checkpointing": False})), facts)
    assert plan.verdict is not Verdict.REFUSED
    assert (plan.job.settings.use_peft, plan.job.batch.accumulation_steps) == (False, 1)


@pytest.mark.parametrize("takes_lora", [False, True])
def test_a_model_that_overflows_in_float16_gets_float32_without_bf16(takes_lora):
    _, plan = written_for(make_facts("gemma-3-1b", "1xT4" if takes_lora else "4xV100-32GB"), use_peft=takes_lora)
    assert (plan.budget.trainer.load_dtype, plan.job.settings.fp16) == ("float32", False)


def test_a_model_that_reasons_gets_room_to():
    facts = make_facts()
    text = replace(facts.text, tokenizer=Tokenizer(9, 9, Token("<pad>", 0), eos=Token("<eos>", 1), thinks=True))
    assert written_for(replace(facts, text=text))[1].job.settings.max_completion_length == 4096


def test_a_named_server_is_used_and_none_is_started():
    _, plan = written_for(make_facts("qwen3-1.7b", "4xH100"), vllm_server_host="generator")
    assert (plan.job.written("vllm_mode"), plan.job.launch.server, plan.job.ranks) == ("server", None, 4)


def test_a_key_of_vllms_is_never_met_by_turning_vllm_off():
    plan = fastest_layout(Job({**GIVEN, "vllm_mode": "server"}, make_stack()), make_facts("qwen3-0.6b", "1xH100"))
    assert plan.job.settings.use_vllm


def test_it_needs_only_what_is_installed():
    packages = {name: version for name, version in PACKAGES.items() if name not in ("vllm", "deepspeed")}
    _, plan = written_for(facts_on("2xH100", packages=packages))
    assert not plan.job.engine
    assert not plan.job.sharding.deepspeed


def test_offload_comes_before_lora_where_the_ram_is_known():
    facts = facts_on("1xH100", "qwen2.5-7b")
    assert written_for(facts)[1].job.sharding.offload != "none"
    small_host = replace(facts.machine.host, memory_bytes=48 * 2**30)
    machine = replace(facts.machine, host=small_host, packages={**PACKAGES, "peft": "0.20.0"})
    assert written_for(replace(facts, machine=machine))[1].job.settings.use_peft


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    def run(*flags, model="qwen3-0.6b", column="answer"):
        write_model(tmp_path / "model", model)
        (tmp_path / "data").mkdir(exist_ok=True)
        row = {"prompt": [{"role": "user", "content": "2 + 2?"}], column: "4"}
        (tmp_path / "data" / "train.jsonl").write_text(f"{json.dumps(row)}\n" * 300)
        status = main(["init", "model", "data", "--stack", "trl=1.20.0", *flags])
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_without_a_reward_it_is_refused_until_the_example_is_followed(init, tmp_path):
    status, text, errors = init("--gpus", "1xH100")
    assert status == 0
    assert "You have to supply the reward" in errors
    assert "The prompts were not measured (model has no tokenizer.json)" in errors
    launch = ["recipe.yaml", "--gpus", "1xH100", "--stack", "trl=1.20.0", "--fix", "none"]
    (tmp_path / "recipe.yaml").write_text(text)
    assert main(launch) == 3

    example = "\n".join(line[4:] for line in text.splitlines() if line.startswith("#   "))
    exec(example, names := {})
    assert names["score"]([[{"content": "4"}], [{"content": "5"}]], answer=["4", "4"], prompts=[]) == [1, 0]
    (tmp_path / "rewards.py").write_text(example)
    (tmp_path / "recipe.yaml").write_text(text.replace("# reward_funcs:", "reward_funcs:"))
    assert main(launch) == 0


def test_a_guessed_reward_is_said_and_a_token_is_left_out(init):
    token = "hf_" + "a1B2" * 9
    _, text, errors = init("--gpus", "16xH100", "--hub_token", token, column="solution")
    recipe = yaml.safe_load(text)
    assert (recipe["reward_funcs"], recipe["launch"]["num_machines"]) == (["accuracy_reward"], 2)
    assert "The reward is a guess" in errors
    assert token not in text + errors


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [("llama-3.1-70b", (), "out-of-memory"), ("qwen3-0.6b", ("--learnin_rate", "1"), "learning_rate")],
)
def test_no_recipe_is_written_if_none_would_run(init, model, flags, said):
    status, text, errors = init("--gpus", "1xT4", *flags, model=model)
    assert (status, text) == (3, "")
    assert said in errors
    assert ("out-of-memory" in errors) == ("even with LoRA" in errors) == (not flags)
