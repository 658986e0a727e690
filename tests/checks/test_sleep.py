import pytest

from tests.planning import corrections, plan_of, problems, stack_of

EXPANDABLE = "expandable_segments:True,max_split_size_mb:64"


@pytest.mark.parametrize(
    ("trl", "keys", "is_stale"),
    [
        ("0.27.2", {}, False),
        ("0.27.2", {"steps_per_generation": 2}, True),
        ("0.27.2", {"eval_strategy": "epoch"}, True),
        ("0.28.0", {}, True),
        ("1.9.2", {}, True),
        ("1.10.0", {"eval_strategy": "epoch"}, False),
    ],
)
def test_sleep_is_turned_off_where_it_samples_stale_weights(trl, keys, is_stale):
    plan = plan_of(stack=stack_of(trl=trl), vllm_enable_sleep_mode=True, **keys)
    assert ("sleep-stale-weights" in problems(plan)) == is_stale
    assert plan.job.settings.vllm_enable_sleep_mode != is_stale


def test_expandable_segments_give_way_to_sleep_and_other_options_stay():
    stack = stack_of(trl="1.10.0", vllm="0.19.0", transformers="4.57.6")
    plan = plan_of(stack=stack, vllm_enable_sleep_mode=True, env={"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE})
    assert corrections(plan) == {"env.PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False,max_split_size_mb:64"}
    assert "sleep-expandable-segments" in problems(plan)


def test_a_vllm_that_suspends_expandable_segments_is_left_alone():
    assert not problems(plan_of(vllm_enable_sleep_mode=True, env={"PYTORCH_CUDA_ALLOC_CONF": EXPANDABLE}))
