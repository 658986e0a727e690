from dataclasses import replace

from grpo_launch.config.script import Script
from grpo_launch.facts.text import Text
from grpo_launch.facts.trial import Overrun
from grpo_launch.findings import Dependency, Severity
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.units import GIB
from tests.builders import make_job
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

PEAK_GIB = plan_of().budget.gpus[0].peak_bytes / GIB


def test_a_peak_above_what_is_free_is_an_error():
    plan = plan_of(make_facts(free_gib={0: PEAK_GIB - 0.1}), fix="none")
    assert problems(plan)["out-of-memory"].blocks


def test_a_peak_within_the_margin_warns_and_changes_no_written_value():
    plan = plan_of(make_facts(free_gib={0: PEAK_GIB + 0.1}), vllm_gpu_memory_utilization=0.3)
    assert (plan.verdict, list(problems(plan))) == (Verdict.READY, ["tight-memory"])


def test_a_peak_within_the_margin_lowers_a_share_that_was_left_unset():
    plan = plan_of(make_facts(free_gib={0: PEAK_GIB + 0.1}))
    assert corrections(plan)["vllm_gpu_memory_utilization"] < 0.3
    assert plan.budget.keeps_margin


def test_the_margin_and_the_reserve_are_the_users_to_set():
    [gpu] = plan_of(launch={"margin_gib": 7, "reserve_gib": 3}).budget.gpus
    assert gpu.margin_bytes == 7 * GIB
    assert gpu.peak_bytes == (PEAK_GIB + 3) * GIB


def test_a_float32_load_is_named_as_a_cause():
    assert "float32" in problems(plan_of(make_facts("qwen3-4b"), fix="none", dtype=None))["out-of-memory"].message
    assert "float32" not in problems(plan_of(make_facts("qwen3-14b"), fix="none"))["out-of-memory"].message


def test_an_overflow_that_rests_on_an_assumed_prompt_is_corrected_but_only_warns():
    keys = {"per_device_train_batch_size": 64, "vllm_gpu_memory_utilization": 0.3}
    unread = make_facts(prompt_tokens=None)
    peak_gib = plan_of(unread, **keys).budget.gpus[0].peak_bytes / GIB
    tight = make_facts(prompt_tokens=None, free_gib={0: peak_gib - 0.1})
    assert problems(plan_of(tight, fix="none", **keys))["out-of-memory"].severity is Severity.WARNING
    corrected = plan_of(tight, **keys)
    assert corrected.corrections
    assert problems(corrected)["out-of-memory"].fixed_by

    builds_its_data = Script("train.py", False, overrides={Dependency.DATA: "it maps the dataset"})
    assert not make_plan(replace(make_job(**keys), script=builds_its_data), tight).corrections


def test_an_estimated_model_is_said_and_widens_the_margin():
    known = make_facts("qwen3-4b")
    estimated = replace(known, model=replace(known.model, estimate_reason="its architecture is new"))
    assert "estimated-model" in problems(plan_of(estimated))
    assert plan_of(estimated).budget.gpus[0].margin_bytes > 2 * plan_of(known).budget.gpus[0].margin_bytes


def test_images_are_listed_as_not_counted():
    facts = replace(make_facts(), text=Text(100, 100, has_images=True))
    assert "image memory" in [each.check for each in plan_of(facts).skipped]
    assert "image memory" not in [each.check for each in plan_of().skipped]


def test_bfloat16_without_master_weights_is_a_note():
    assert [finding.code for finding in plan_of().findings] == ["no-master-weights"]
    assert not plan_of(launch={"strategy": "zero2"}).findings


def test_the_whole_context_is_cut_to_what_the_data_needs_when_the_pool_cannot_hold_it():
    plan = plan_of(make_facts("llama-3.1-8b"), use_peft=True, vllm_max_model_length=None)
    assert "131,072" in problems(plan)["kv-cache-too-small"].message
    assert corrections(plan) == {"vllm_max_model_length": 384}


def test_a_share_smaller_than_the_weights_is_raised_until_the_batch_fits():
    plan = plan_of(make_facts("qwen3-8b"), use_peft=True, vllm_gpu_memory_utilization=0.1)
    assert list(corrections(plan)) == ["vllm_gpu_memory_utilization"]
    assert plan.budget.concurrent_sequences == 16


def test_a_pool_that_crawls_is_a_warning_if_written_and_enlarged_if_not():
    facts = make_facts("llama-2-7b")
    keys = {
        "use_peft": True,
        "gradient_accumulation_steps": 8,
        "max_completion_length": 3000,
        "vllm_max_model_length": 4096,
    }
    written = plan_of(facts, vllm_gpu_memory_utilization=0.3, **keys)
    assert (written.verdict, list(problems(written))) == (Verdict.READY, ["kv-cache-crawls"])
    assert plan_of(facts, **keys).budget.concurrent_sequences > 2 * written.budget.concurrent_sequences


def test_a_vllm_that_profiles_the_wrong_gpu_has_its_weights_on_top_of_its_share():
    keys = {"vllm_mode": None, "vllm_max_model_length": None, "dtype": None, "reward_funcs": None, "num_generations": 4}
    keys |= {"reward_model_name_or_path": "model", "use_peft": True, "vllm_gpu_memory_utilization": 0.9}

    def plan(vllm):
        stack = stack_of(trl="0.15.2", vllm=vllm, transformers="4.49.0")
        return plan_of(make_facts("llama-3.1-8b", "2xH100"), stack, **keys)

    assert "measures GPU 0" in problems(plan("0.7.2"))["out-of-memory"].notes[-1]
    assert "out-of-memory" not in problems(plan("0.7.3"))


def test_vllms_own_start_up_check_is_predicted():
    # vLLM asks for its whole share, though a pool of a fixed size takes less.
    server = {"gpu_memory_utilization": 0.9, "kv_cache_memory_bytes": 8 * GIB}
    keys = {"vllm_mode": "server", "vllm_max_model_length": None, "launch": {"num_processes": 1, "server": server}}
    stack = stack_of(trl="1.12.0", vllm="0.23.0")
    shared = plan_of(make_facts(gpus="2xH100", free_gib={0: 70, 1: 70}), stack, **keys)
    assert list(problems(shared)) == ["engine-share-not-free"]
    assert corrections(shared) == {"launch.server.gpu_memory_utilization": 0.87}
    assert not problems(plan_of(make_facts(gpus="2xH100"), stack, **keys))


def test_a_micro_batch_that_has_run_out_of_memory_is_not_tried_again():
    facts = make_facts(overrun=Overrun(excess_bytes=0, micro_sequences=4, while_training=True))
    assert problems(plan_of(facts, per_device_train_batch_size=4))["ran-out-of-memory"].fixed_by
    assert "ran-out-of-memory" not in problems(plan_of(facts, per_device_train_batch_size=2))
