"""The plan at the trainer check, from TRL's real config in this process."""

import inspect
from dataclasses import replace
from pathlib import Path

import pytest

import grpo_launch
from grpo_launch.facts.trial import Overrun
from grpo_launch.findings import Dependency
from grpo_launch.protocol.environment import LAST, RESUME_VARIABLE
from grpo_launch.report.wording import verdict_sentence
from grpo_launch.run.trainer_check import CheckRequest
from grpo_launch.upstream.trainers import GRPO
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.hook import overrides_of_subclass
from grpo_launch.worker.trainer_check.observe import observe
from tests.checkpoints import write_checkpoint
from tests.planning import corrections, make_facts, problems

pytestmark = pytest.mark.stack


@pytest.fixture
def config(tmp_path):
    from trl import GRPOConfig

    return GRPOConfig(str(tmp_path), bf16=False, max_completion_length=16)


@pytest.fixture
def look(tiny_model, config):
    from datasets import Dataset

    def plan(column="prompt", overrides=None, machine=None, trainers=(), **fields):
        data = Dataset.from_dict({column: ["two"] * 8})
        given = TrainerArguments(**{"model": str(tiny_model), "args": config, "train_dataset": data, **dict(trainers)})
        request = CheckRequest(machine or make_facts(gpus="2xL4").machine, {}, "safe", (), **fields)
        return observe(given, request, overrides or {}).plan("safe", ())

    return plan


def test_server_mode_without_a_server_becomes_colocate(look, config):
    config.use_vllm, config.vllm_mode = True, "server"
    assert corrections(look())["vllm_mode"] == "colocate"


def test_a_correction_that_is_not_safe_for_the_scripts_config_is_not_made(look, config):
    config.use_vllm, config.vllm_mode, config.generation_kwargs = True, "server", {"seed": 1}
    assert "vllm_mode" not in corrections(look())


@pytest.mark.parametrize(("name", "is_split"), [("AdamW", True), ("LBFGS", False)])
def test_a_split_needs_an_optimizer_of_the_scripts_that_is_known(look, name, is_split):
    import torch

    optimizer = getattr(torch.optim, name)([torch.zeros(1, requires_grad=True)])
    plan = look(trainers={"optimizers": (optimizer, None)}, overrun=Overrun(0, 8, True))
    assert ("gradient_accumulation_steps" in corrections(plan)) == is_split


@pytest.mark.parametrize(
    ("name", "value", "strategy"),
    [("deepspeed", {"zero_optimization": {"stage": 3}}, "zero3"), ("fsdp", True, "fsdp2")],
)
def test_sharding_chosen_in_code_is_planned_and_no_flag_is_offered_against_it(look, config, name, value, strategy):
    assert look(ranks=2, typed_line="train.py").job.launcher_config.typed_line
    setattr(config, name, value)
    job = look(ranks=2, typed_line="train.py").job
    assert (job.sharding.strategy, job.launcher_config.typed_line) == (strategy, "")


def test_the_unfused_adam_is_not_taken_for_the_default(look, config):
    config.optim = "adamw_torch"
    assert look().budget.trainer.phases["optimizer_step"]["optimizer_buffers"] > 0


def test_the_gpu_is_the_one_that_the_process_sees(look, monkeypatch):
    machine = replace(make_facts(gpus="2xL4", free_gib={0: 0.5}).machine, is_here=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "out-of-memory" in problems(look(machine=machine))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "out-of-memory" not in problems(look(machine=machine))


def test_named_releases_are_planned_for_and_their_defaults_are_skipped(look):
    plan = look(ranks=1, versions={"trl": "0.24.0"})
    assert plan.job.stack.label("trl") == "trl 0.24.0"
    assert "the defaults of trl 0.24.0" in [each.check for each in plan.skipped]


def test_data_is_not_refused_for_a_subclass_that_makes_its_own_prompts(look):
    from trl import GRPOTrainer

    plain = type("Plain", (GRPOTrainer,), {"log": print})
    own = type("Own", (GRPOTrainer,), {"_generate_and_score_completions": print})
    plans = [look("question", overrides_of_subclass(each, GRPOTrainer, GRPO)) for each in (plain, own)]
    assert [plan.verdict for plan in plans] == ["refused", "ready"]
    assert "it runs" not in verdict_sentence(plans[1])


@pytest.mark.parametrize("env", [{"LOCAL_SIZE": "2"}, {"LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0"}])
def test_ranks_that_this_process_cannot_see_are_not_taken_to_lack_a_gpu(look, config, monkeypatch, env):
    monkeypatch.setattr(type(config), "world_size", 4)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    plan = look(machine=replace(make_facts(gpus="2xL4").machine, is_here=True))
    assert plan.job.num_machines == 2
    assert "not-enough-gpus" not in problems(plan)


def test_a_reward_with_a_config_of_its_own_is_no_model(look):
    judge = type("Judge", (), {"config": {"url": "here"}, "__call__": lambda self, **columns: [0.0]})()
    assert look(trainers={"reward_funcs": [judge]}).facts.reward_models == ()


def test_prompts_that_tools_will_lengthen_are_not_taken_as_measured(look):
    assert look().facts.text.longest_prompt_tokens
    assert look(trainers={"rollout_func": print}).facts.text.longest_prompt_tokens is None


def test_a_budget_for_a_model_that_is_mostly_frozen_is_overridden_by_the_script(look, tiny_model):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.model.norm.requires_grad_(False)
    assert not look(trainers={"model": model}).job.script.overrides
    model.model.requires_grad_(False)
    assert set(look(trainers={"model": model}).job.script.overrides) == {Dependency.LORA}


def test_resuming_in_a_folder_that_only_the_script_knows_needs_the_checkpoints_ranks(look, config, monkeypatch):
    write_checkpoint(Path(config.output_dir), 3, ranks=2)
    assert look().verdict == "ready"
    monkeypatch.setenv(RESUME_VARIABLE, LAST)
    assert look(ranks=2).verdict == "ready"
    assert problems(look())["checkpoint-ranks-differ"].blocks


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"temperature": 0.0}, "out-of-range"),
        ({"sync_ref_model": True, "beta": 0.0}, "rejected-settings"),
        ({"loss_type": "dr-grpo"}, "rejected-settings"),
        ({"importance_sampling_level": "seq"}, "rejected-settings"),
    ],
)
def test_values_that_the_config_let_through_are_refused(look, config, values, code):
    vars(config).update(values)
    assert problems(look())[code].blocks


@pytest.mark.parametrize(("method", "is_split"), [("log", True), ("_compute_loss", False), ("create_optimizer", False)])
def test_a_subclass_with_its_own_loss_or_optimizer_is_not_split(look, method, is_split):
    from trl import GRPOTrainer

    subclass = type("Own", (GRPOTrainer,), {method: lambda self: None})
    plan = look(trainers={"trainer_class": subclass}, overrun=Overrun(0, 8, True))
    assert ("gradient_accumulation_steps" in corrections(plan)) == is_split


def test_a_choice_that_only_a_subclass_knows_or_nothing_reads_is_not_refused(look, config):
    from trl import GRPOTrainer

    config.vllm_mode = "unused"
    assert look().verdict == "ready"
    config.loss_type = "mine"
    subclass = type("Own", (GRPOTrainer,), {"_compute_loss": lambda self: None})
    assert look(trainers={"trainer_class": subclass}).verdict == "ready"


def test_gpus_that_other_launches_hold_are_not_planned_on(look):
    assert problems(look(withheld_gpus=frozenset({0, 1})))["not-enough-gpus"].blocks


def test_the_engine_that_the_script_chose_is_planned(look, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V1", "0")
    assert look().facts.machine.env["VLLM_USE_V1"] == "0"


def test_a_length_that_the_config_no_longer_holds_is_still_budgeted(look):
    assert look(trainers={"rollout_func": print}, implied_prompt_tokens=700).budget.lengths.prompt_tokens == 700


def test_no_row_of_a_stream_is_used_up(look, config):
    import datasets
    import torch

    class Queue(torch.utils.data.IterableDataset):
        def __len__(self):
            return 8

        def __iter__(self):
            return taken()

    def taken():
        while rows:
            yield rows.pop()

    rows = [{"prompt": "two"}] * 8
    config.max_steps, config.eval_strategy = 1, "steps"
    for stream in (taken(), Queue(), datasets.IterableDataset.from_generator(taken)):
        for name in ("train_dataset", "eval_dataset"):
            plan = look(trainers={name: stream})
            assert (len(rows), plan.verdict, plan.basis) == (8, "ready", "assumed")


def test_preflight_takes_every_argument_of_the_trainer_and_no_other(tiny_model, config):
    from trl import GRPOTrainer

    arguments = dict.fromkeys(inspect.signature(GRPOTrainer).parameters)
    arguments |= {"model": str(tiny_model), "args": config, "rollout_func": print}
    assert "rollout_func" in grpo_launch.preflight(**arguments, gpus="1xL4").assumptions[0].message
    with pytest.raises(TypeError, match="'gpu'"):
        grpo_launch.preflight(str(tiny_model), config, gpu="1xL4")


def test_preflight_names_an_argument_that_the_trainer_would_not_take(tiny_model, config):
    for model, args, data in ((tiny_model, config, None), ("model", {}, None), ("model", config, {"train": []})):
        with pytest.raises(grpo_launch.LaunchError, match="must be"):
            grpo_launch.preflight(model, args, train_dataset=data, gpus="1xL4")


def test_preflight_plans_for_named_gpus_from_a_config_that_was_built_without_one(tiny_model, config):
    config.use_cpu = True
    result = grpo_launch.preflight(str(tiny_model), config, gpus="2xL4")
    assert len(result.to_dict()["gpus"]) == 2
    assert result.config.use_cpu
    with pytest.raises(grpo_launch.LaunchError, match="zero3"):
        grpo_launch.preflight(str(tiny_model), config, launch={"strategy": "zero4"})


def test_a_healthy_model_gets_no_warning_whether_loaded_or_named(tiny_model, config):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(r=4, task_type="CAUSAL_LM"))
    plan = grpo_launch.preflight(adapted, config, gpus="1xL4")
    assert (problems(plan), plan.recipe["lora_r"]) == ({}, 4)
    config.model_init_kwargs = {"dtype": torch.bfloat16, "attn_implementation": None, "revision": "main"}
    plan = grpo_launch.preflight(str(tiny_model), config, gpus="1xL4")
    assert (problems(plan), plan.budget.trainer.load_dtype) == ({}, "bfloat16")


def test_checkpointing_that_is_on_in_the_model_is_budgeted(look, config, tiny_model):
    from transformers import AutoModelForCausalLM

    config.gradient_checkpointing = config.activation_checkpointing = False
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    without = look(trainers={"model": model}).budget.trainer.peak_bytes
    model.activation_checkpointing_enable()
    assert look(trainers={"model": model}).budget.trainer.peak_bytes < without
