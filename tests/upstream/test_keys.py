import pytest

from grpo_launch.upstream.keys import absence_of, keys_for
from grpo_launch.upstream.ranges import RANGES
from grpo_launch.upstream.trl import settings
from grpo_launch.upstream.trl.settings import CONSTRAINTS
from tests.builders import make_stack


@pytest.mark.parametrize(
    ("trl", "name", "default"),
    [
        ("0.14.0", "gradient_accumulation_steps", 8),
        ("0.15.0", "gradient_accumulation_steps", 1),
        ("0.18.2", "beta", 0.04),
        ("0.19.0", "beta", 0.0),
        ("0.21.0", "gradient_checkpointing", False),
        ("0.22.0", "gradient_checkpointing", True),
        ("1.20.0", "gradient_checkpointing", True),
        ("0.29.1", "vllm_mode", "server"),
        ("1.0.0", "vllm_mode", "colocate"),
        ("0.16.0.dev0", "vllm_gpu_memory_utilization", 0.9),
        ("9.0", "dtype", "float32"),
    ],
)
def test_defaults_follow_the_release(trl, name, default):
    assert keys_for(make_stack(trl=trl, transformers="4.57.6"))[name].default == default


def test_choices_follow_the_release():
    assert "dapo" not in keys_for(make_stack(trl="0.21.0"))["loss_type"].choices
    assert "dapo" in keys_for(make_stack(trl="0.22.0"))["loss_type"].choices


def test_an_absent_key_is_traced_to_its_release():
    assert str(absence_of("warmup_ratio", make_stack())) == "was removed in transformers 5.15"
    assert str(absence_of("vllm_mode", make_stack(trl="0.17.0"))) == "arrived in trl 0.18.0"
    assert absence_of("learning_rate", make_stack()) is None
    assert absence_of("learning_rte", make_stack()) is None


def test_every_key_that_a_rule_names_exists_on_some_release():
    named = {
        *RANGES,
        *(name for rule in CONSTRAINTS for name in (*rule.keys, *rule.suggests)),
        *(name for names in settings.SPELLINGS for name in names),
        *settings.DROPPABLE,
        *settings.SCRIPT_IGNORES,
        *settings.TRAINER_IGNORES,
        *settings.SERVER_ARGUMENTS,
    }
    stack = make_stack()
    only_in_forks = {"vllm_enforce_eager"}
    assert {name for name in named if name not in keys_for(stack) and not absence_of(name, stack)} == only_in_forks
