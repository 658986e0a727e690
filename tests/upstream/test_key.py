import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_launch.upstream.keys import keys_for
from tests.builders import make_stack

KEYS = keys_for(make_stack())


@pytest.mark.parametrize(
    ("name", "written", "meant", "is_misread"),
    [
        ("num_generations", "8", 8, False),
        ("max_steps", "1e3", 1000, True),
        ("max_steps", 1000.0, 1000, True),
        ("learning_rate", "1e-6", 1e-6, False),
        ("learning_rate", 0, 0, False),
        ("use_vllm", "false", False, False),
        ("use_vllm", 1, True, False),
        ("save_strategy", False, "no", True),
        ("run_name", 2025, "2025", True),
        ("reward_funcs", "think_format_reward", ["think_format_reward"], True),
        ("reward_weights", ["1e-1", 2], [0.1, 2], True),
        ("lora_target_modules", "all-linear", "all-linear", False),
        ("scale_rewards", False, False, False),
        ("report_to", ["wandb"], ["wandb"], False),
        ("lr_scheduler_kwargs", {"min_lr": "1e-7"}, {"min_lr": 1e-7}, True),
        (
            "chat_template_kwargs",
            {"enable_thinking": "false", "day": "7"},
            {"enable_thinking": False, "day": "7"},
            True,
        ),
        ("model_init_kwargs", {"revision": "123e4"}, {"revision": "123e4"}, False),
        ("model_init_kwargs", '{"dtype": "auto"}', {"dtype": "auto"}, False),
        ("max_grad_norm", "inf", float("inf"), False),
    ],
)
def test_a_value_is_read_as_it_was_meant(name, written, meant, is_misread):
    parsed = KEYS[name].parse(written)
    assert (parsed, type(parsed)) == (meant, type(meant))
    assert KEYS[name].is_misread(written) is is_misread


@pytest.mark.parametrize(
    ("name", "written", "cause"),
    [
        ("num_generations", 2.5, "a whole number"),
        ("num_generations", True, "a whole number"),
        ("num_generations", 10**400, "too large"),
        ("learning_rate", "nan", "finite"),
        ("learning_rate", None, "no value"),
        ("use_vllm", "maybe", "true or false"),
        ("vllm_mode", "colocated", "one of colocate, server"),
        ("loss_type", "ppo", "dr_grpo"),
        ("model_init_kwargs", "{dtype: auto}", "not valid JSON"),
        ("reward_weights", ["a"], "a list of numbers"),
    ],
)
def test_a_value_that_means_nothing_is_rejected_with_the_cause(name, written, cause):
    with pytest.raises(ValueError, match=cause):
        KEYS[name].parse(written)


def test_flags_take_the_type_of_their_key():
    assert KEYS["reward_funcs"].from_flag(["a"]) == ["a"]
    assert KEYS["reward_weights"].from_flag(["1", "0.5"]) == [1, 0.5]
    assert KEYS["use_peft"].from_flag([]) is True
    assert KEYS["save_strategy"].from_flag(["no"]) == "no"
    assert KEYS["max_steps"].from_flag(["many"]) == "many"


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.sampled_from(["1e-7", "no", "8", "{}"]),
)
VALUES = st.one_of(SCALARS, st.lists(SCALARS, max_size=2), st.dictionaries(st.sampled_from("ab"), SCALARS))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(sorted(KEYS)), VALUES)
def test_a_value_that_was_rewritten_is_never_misread(name, written):
    try:
        meant = KEYS[name].parse(written)
    except ValueError:
        return
    assert not KEYS[name].is_misread(meant)
