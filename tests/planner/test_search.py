from dataclasses import replace

import pytest

from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Script
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.findings import Dependency
from grpo_launch.planner.options import PlanOptions, footprint_of
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.units import GIB
from tests.builders import make_job
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

FULL_LOGITS = stack_of(trl="1.9.2", vllm="0.23.0")
LONG = {
    "per_device_train_batch_size": 16,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 4096,
    "vllm_max_model_length": 4352,
}


def test_a_share_that_is_too_large_is_the_only_thing_changed():
    plan = plan_of(vllm_gpu_memory_utilization=0.95)
    assert list(corrections(plan)) == ["vllm_gpu_memory_utilization"]
    assert plan.budget.keeps_margin
    assert plan.budget.concurrent_sequences == plan.budget.engine_sequences


def test_a_corrected_error_stays_listed_with_its_change():
    finding = problems(plan_of(vllm_gpu_memory_utilization=0.95))["out-of-memory"]
    assert not finding.blocks
    assert "vllm_gpu_memory_utilization" in finding.fixed_by[0].sets


def test_a_split_keeps_the_completions_per_step_and_per_generation():
    plan = plan_of(stack=FULL_LOGITS, steps_per_generation=2, **LONG)
    assert plan.job.batch.micro_sequences < 16
    assert (plan.job.batch.completions_per_step, plan.job.batch.completions_per_generation) == (16, 32)


def test_sleep_is_never_turned_on_where_it_is_unsound():
    facts = make_facts("qwen3-4b", "1xA100-40GB")
    keys = {
        "use_peft": True,
        "per_device_train_batch_size": 8,
        "max_completion_length": 4096,
        "vllm_max_model_length": 4352,
    }
    assert "vllm_enable_sleep_mode" not in corrections(plan_of(facts, FULL_LOGITS, **keys))


@pytest.mark.parametrize(
    ("model", "gpus", "sharding"), [("qwen3-8b", 8, ("zero1", "none")), ("qwen2.5-32b", 16, ("zero3", "none"))]
)
def test_the_least_sharding_that_fits_is_chosen(model, gpus, sharding):
    plan = plan_of(make_facts(model, f"{gpus}xH100"), dtype="float32")
    assert plan.verdict is Verdict.CORRECTED
    assert (plan.job.sharding.strategy.value, plan.job.sharding.offload) == sharding


def test_offload_is_the_last_resort():
    assert plan_of(make_facts("qwen3-8b"), dtype="float32").job.sharding.offload == "optimizer"


def test_master_weights_are_never_given_up():
    assert plan_of(make_facts("qwen3-4b")).verdict is Verdict.READY  # in bfloat16, without them
    plan = plan_of(make_facts("qwen3-4b"), launch={"strategy": "zero2"})
    assert plan.corrections
    assert plan.budget.trainer.has_master_weights


def test_gaining_master_weights_is_said():
    plan = plan_of(make_facts("qwen3-14b", "8xH100"))
    assert "master weights" in next(each.reason for each in plan.corrections if each.key == "launch.strategy")


def test_a_refusal_says_what_would_work_and_fix_all_takes_it():
    facts = make_facts("qwen3-8b", "1xA100-40GB")
    job = replace(make_job(), launcher_config=LauncherConfig(launcher_is_fixed=True))
    help = problems(make_plan(job, facts))["out-of-memory"].help
    assert "use_peft: true" in help
    assert "GPUs of this kind" in help
    taken = make_plan(job, facts, fix="all")
    assert (taken.verdict, corrections(taken)["use_peft"]) == (Verdict.CORRECTED, True)


def test_a_strategy_that_only_a_new_launch_can_change_comes_as_advice():
    job = replace(make_job(), launcher_config=LauncherConfig(launcher_is_fixed=True))
    plan = make_plan(job, make_facts("qwen3-14b", "8xH100"))
    assert plan.verdict is Verdict.REFUSED
    assert "a new launch under zero" in problems(plan)["out-of-memory"].help


def test_ignore_turns_an_error_into_a_warning_and_leaves_it_uncorrected():
    plan = plan_of(vllm_gpu_memory_utilization=0.95, ignore=["out-of-memory"])
    assert plan.verdict is Verdict.READY
    assert "out-of-memory" in problems(plan)


@pytest.mark.parametrize(
    "script",
    [
        Script("train.py", False, overrides={Dependency.LORA: "it builds a LoraConfig"}),
        Script("train.py", False, assigns=frozenset({"vllm_gpu_memory_utilization"})),
    ],
)
def test_what_the_script_overrides_neither_refuses_nor_corrects(script):
    plan = make_plan(replace(make_job(vllm_gpu_memory_utilization=0.95), script=script), make_facts())
    assert plan.verdict is Verdict.READY
    assert "may not apply" in problems(plan)["out-of-memory"].notes[-1]


def test_running_out_while_training_splits_the_micro_batch():
    failed = plan_of()
    plan = make_plan(
        failed.job, failed.facts, options=PlanOptions(failed=footprint_of(failed), failed_phase=Phase.BACKWARD)
    )
    assert corrections(plan) == {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}


def test_running_out_elsewhere_frees_at_least_the_margin_and_keeps_locked_keys():
    failed = plan_of(make_facts(gpus="2xH100"))
    options = PlanOptions(
        failed=footprint_of(failed), failed_phase=Phase.GENERATE, locked_keys=frozenset({"launch.strategy"})
    )
    plan = make_plan(failed.job, failed.facts, options=options)
    assert list(corrections(plan)) == ["vllm_gpu_memory_utilization"]
    assert plan.budget.engine.share < failed.budget.engine.share


def test_an_unset_length_is_lowered_before_the_trainer_is_slowed():
    facts = make_facts("llama-3.1-8b", "1xL40S")
    plan = plan_of(facts, use_peft=True, vllm_max_model_length=None, vllm_gpu_memory_utilization=0.9)
    assert corrections(plan).keys() == {"vllm_max_model_length", "vllm_gpu_memory_utilization"}


def test_an_unset_length_that_fits_is_left_alone():
    plan = plan_of(make_facts("qwen2.5-1.5b"), vllm_max_model_length=None, vllm_gpu_memory_utilization=0.95)
    assert corrections(plan).keys() == {"vllm_gpu_memory_utilization"}


def test_a_server_that_outgrows_one_gpu_takes_spare_ones_or_else_the_trainers():
    recipe = {"use_peft": True, "vllm_mode": "server", "vllm_max_model_length": None}
    launch = {"num_processes": 4, "strategy": "fsdp2"}
    plan = plan_of(make_facts("qwen3-32b", "8xA100-40GB"), launch=launch, **recipe)
    assert plan.job.engine.arguments.tensor_parallel_size == len(plan.placement.engine_gpus) > 1
    plan = plan_of(make_facts("qwen3-32b", "9xA100-40GB"), launch={**launch, "num_processes": 8}, **recipe)
    assert corrections(plan)["vllm_mode"] == "colocate"


def test_a_server_that_needs_the_trainers_gpus_is_only_suggested_since_the_batch_shrinks():
    facts = make_facts("llama-3.1-70b", "8xH100")
    recipe = {"use_peft": True, "vllm_mode": "server", "vllm_max_model_length": None}
    refused, taken = (plan_of(facts, fix=fix, **recipe) for fix in ("safe", "all"))
    assert "launch.server.tensor_parallel_size: 2, launch.num_processes: 6" in problems(refused)["out-of-memory"].help
    assert (taken.verdict, len(taken.placement.engine_gpus), taken.job.ranks) == (Verdict.CORRECTED, 2, 6)


def test_a_correction_that_would_use_up_the_margin_frees_it():
    facts = make_facts("qwen3-0.6b", "1xA100-40GB")
    keys = {"use_peft": True, "per_device_train_batch_size": 16, "max_completion_length": 256}
    keys |= {"vllm_gpu_memory_utilization": 0.9, "vllm_max_model_length": None}
    as_the_user_wrote_it, corrected = (plan_of(facts, vllm_mode=mode, **keys) for mode in ("colocate", "server"))
    assert (list(problems(as_the_user_wrote_it)), corrections(as_the_user_wrote_it)) == (["tight-memory"], {})
    assert corrections(corrected)["vllm_mode"] == "colocate"
    assert corrected.budget.keeps_margin


def test_a_generation_batch_that_alone_overflows_is_suggested_smaller():
    facts = make_facts("qwen3-1.7b", "1xRTX4090", prompt_tokens=2000)
    keys = {"use_vllm": False, "use_peft": True, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 32}
    assert "steps_per_generation: " in problems(plan_of(facts, **keys))["out-of-memory"].help
    taken = plan_of(facts, fix="all", **keys)
    assert (taken.verdict, taken.job.batch.completions_per_step) == (Verdict.CORRECTED, 256)


def test_two_changes_are_suggested_together_where_neither_is_enough():
    plan = plan_of(make_facts("qwen3-8b", "1xRTX4090"), use_vllm=False, max_completion_length=32768)
    assert "use_peft: true, max_completion_length: " in problems(plan)["out-of-memory"].help


def test_a_fix_is_taken_with_the_correction_that_it_makes_necessary():
    stack = stack_of(trl="0.25.1", transformers="4.57.6")
    keys = {"use_peft": True, "gradient_checkpointing": False, "max_completion_length": 4096}
    keys |= {"vllm_max_model_length": None, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    plan = plan_of(make_facts("qwen3-1.7b", "2xRTX4090"), stack, **keys)
    assert corrections(plan)["gradient_checkpointing_kwargs"] == {"use_reentrant": False}
    assert (plan.verdict, plan.job.sharding.strategy) == (Verdict.CORRECTED, "ddp")


def test_a_share_out_of_range_is_not_guessed_at():
    plan = plan_of(vllm_gpu_memory_utilization=30)
    assert [finding.code for finding in plan.findings if finding.blocks] == ["out-of-range"]


def test_a_raised_share_holds_the_batch_even_if_the_pool_is_a_gib_smaller():
    budget = plan_of(make_facts("qwen3-8b"), use_peft=True, vllm_gpu_memory_utilization=0.15).budget
    smaller = replace(budget.engine, kv_cache_bytes=budget.engine.kv_cache_bytes - GIB)
    assert replace(budget, engine=smaller).concurrent_sequences == budget.engine_sequences


def test_an_overflow_that_rests_on_assumed_prompts_is_corrected_but_not_refused():
    facts = make_facts("qwen3-1.7b", "1xA100-40GB", prompt_tokens=None)
    keys = {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "max_completion_length": 64}
    as_written = plan_of(facts, fix="none", **keys)
    assert as_written.verdict is Verdict.READY
    assert "out-of-memory" in problems(as_written)
    assert plan_of(facts, **keys).budget.keeps_margin


def test_no_offload_is_chosen_that_no_host_could_hold(monkeypatch):
    monkeypatch.setattr("grpo_launch.planner.search._LARGEST_HOST_BYTES", 2**36)
    assert problems(plan_of(make_facts("qwen3-8b"), dtype="float32"))["out-of-memory"].blocks


def test_busy_gpus_are_named_as_what_stands_in_the_way():
    plan = plan_of(make_facts(gpus="2xH100", free_gib={0: 2, 1: 2}))
    assert "free of other work" in problems(plan)["out-of-memory"].help


def test_where_only_vllms_copy_does_not_fit_generating_without_it_is_suggested():
    plan = plan_of(make_facts("qwen2.5-32b", "1xL40S"), use_peft=True, load_in_4bit=True)
    assert plan.verdict is Verdict.REFUSED
    assert problems(plan)["out-of-memory"].suggestion.sets == {"use_vllm": False}
