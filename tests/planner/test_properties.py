"""What must hold of every plan, over generated recipes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_launch.estimate.memory.budget import budget_for
from grpo_launch.findings import Change
from grpo_launch.planner.devices import default_ranks, place
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from tests.builders import make_job
from tests.planning import make_facts, stack_of

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)

STACKS = [
    stack_of(),
    stack_of(trl="1.9.2", vllm="0.23.0"),
    stack_of(trl="0.26.2", vllm="0.10.2", transformers="4.57.6", torch="2.8.0"),
]
EXPERIMENT = ("num_generations", "max_completion_length", "beta", "use_peft", "use_vllm", "dtype", "optim")

facts = st.builds(
    make_facts,
    st.sampled_from(["qwen3-0.6b", "qwen2.5-3b", "llama-3.1-8b", "gemma-2-2b", "qwen3-30b-a3b"]),
    st.builds("{}x{}".format, st.sampled_from([1, 2, 4, 8]), st.sampled_from(["RTX4090", "A100-40GB", "H100"])),
    st.sampled_from([None, 60, 1500]),
)
keys = st.fixed_dictionaries(
    {
        "per_device_train_batch_size": st.sampled_from([2, 8, 12]),
        "max_completion_length": st.sampled_from([128, 1024, 4096]),
        "vllm_max_model_length": st.sampled_from([None, 1024, 8192]),
        "vllm_gpu_memory_utilization": st.sampled_from([None, 0.1, 0.4, 0.9]),
        "vllm_enable_sleep_mode": st.booleans(),
        "vllm_mode": st.sampled_from(["colocate", "colocate", "server"]),
        "use_vllm": st.sampled_from([True, True, False]),
        "dtype": st.sampled_from([None, "bfloat16"]),
        "beta": st.sampled_from([0.0, 0.04]),
        "use_peft": st.booleans(),
        "gradient_checkpointing": st.booleans(),
        "steps_per_generation": st.sampled_from([None, 8]),
        "launch": st.sampled_from([None, *({"strategy": name} for name in ("ddp", "zero2", "zero3", "fsdp2"))]),
    }
)
jobs = st.builds(lambda stack, keys: make_job(stack, **keys), st.sampled_from(STACKS), keys)


@seeded
@given(jobs, facts)
def test_an_accepted_plan_fits_keeps_the_experiment_and_is_not_corrected_again(job, facts):
    as_written, plan = make_plan(job, facts, fix="none"), make_plan(job, facts)
    assert not as_written.corrections
    if plan.verdict is Verdict.REFUSED:
        assert as_written.verdict is Verdict.REFUSED
        return
    if not plan.budget.lengths.prompt_is_assumed:
        assert all(gpu.spare_bytes >= 0 for gpu in plan.budget.gpus)
    assert plan.budget.engine is None or plan.budget.engine.holds_one_request()

    assert [plan.job.value(key) for key in EXPERIMENT] == [job.value(key) for key in EXPERIMENT]
    assert plan.job.batch.completions_per_step == as_written.job.batch.completions_per_step
    assert plan.job.batch.completions_per_generation == as_written.job.batch.completions_per_generation
    assert plan.budget.trainer.has_master_weights >= as_written.budget.trainer.has_master_weights

    if as_written.budget.keeps_margin and not plan.budget.lengths.prompt_is_assumed:
        assert plan.budget.keeps_margin

    again = make_plan(plan.job, facts)
    assert (again.verdict, again.job.recipe) == (Verdict.READY, plan.job.recipe)


@seeded
@given(st.sampled_from(STACKS), keys, facts, st.sampled_from(["per_device_train_batch_size", "max_completion_length"]))
def test_more_never_costs_less(stack, keys, facts, key):
    def peak_bytes(value):
        job = make_job(stack, **{**keys, key: value})
        job = job.changed(Change("", {"launch.num_processes": default_ranks(job, facts)}))
        return max(gpu.peak_bytes for gpu in budget_for(job, facts, place(job, facts)).gpus)

    # vLLM's pool is whole blocks, so its total moves by up to one block either way.
    assert peak_bytes(2 * keys[key]) >= peak_bytes(keys[key]) - 2**24
