# ruff: noqa: E501
import pytest

from tests.explain.logs import explained

TRAINER = "/env/site-packages/trl/trainer/grpo_trainer.py"
WRAPPER = "/src/launcher/grpo_launch/worker/heartbeat.py"
TRAINING = [("train.py", "<module>"), (WRAPPER, "in_phase"), ("/env/site-packages/transformers/trainer.py", "train")]
SCORING = [*TRAINING, (TRAINER, "_prepare_inputs"), (TRAINER, "_generate_and_score_completions")]
REWARDING = [*SCORING, (WRAPPER, "in_phase"), (TRAINER, "_calculate_rewards")]
IN_A_REWARD = [*REWARDING, ("rewards.py", "score")]


def raised(exception, frames):
    lines = "".join(f'  File "{path}", line 7, in {function}\n    call(it)\n' for path, function in frames)
    return f"Traceback (most recent call last):\n{lines}{exception}\n"


@pytest.mark.parametrize(
    ("exception", "frames", "code", "advice"),
    [
        ("AttributeError: 'list' object has no attribute 'lower'", IN_A_REWARD, "reward-failed", "list of messages"),
        ("TypeError: expected string or bytes-like object, got 'list'", [*IN_A_REWARD, ("/usr/lib/python3.12/re/__init__.py", "search")], "reward-failed", "list of messages"),
        ("TypeError: expected string or bytes-like object, got 'NoneType'", IN_A_REWARD, "reward-failed", "expected format"),
        ("TypeError: string indices must be integers", [*SCORING, ("rewards.py", "score")], "reward-failed", "plain text"),
        ("KeyError: 'answer'", IN_A_REWARD, "reward-failed", "column"),
        ("TypeError: 'NoneType' object is not iterable", REWARDING, "bad-rewards", "return rewards"),
        ("TypeError: 'float' object is not iterable", REWARDING, "bad-rewards", "not one for the batch"),
        ("RuntimeError: shape '[-1, 8]' is invalid for input of size 12", SCORING, "completions-miscounted", "num_generations"),
        ("IndexError: index 5 is out of bounds", [*TRAINING, (TRAINER, "shuffle_sequence_dict"), (TRAINER, "permute")], "completions-miscounted", "rollout_func"),
        ("KeyError: 'base_model.model'", [*SCORING, (TRAINER, "_generate"), (TRAINER, "_move_model_to_vllm")], "trainer-failed", "names or shapes"),
        ("KeyError: 'x'", [*SCORING, ("mine.py", "_generate")], "trainer-failed", "generation_kwargs"),
        ("AttributeError: 'TrainingArguments' object has no attribute 'beta'", [("train.py", "<module>"), (TRAINER, "__init__")], "trainer-failed", "own config"),
        ("TypeError: GRPOTrainer.__init__() got an unexpected keyword argument 'tokenizer'", [("train.py", "<module>")], "rejected-settings", "processing_class"),
        ("AttributeError: 'list' object has no attribute 'lower'", [("train.py", "<module>")], "unknown-failure", "line shown"),
    ],
)  # fmt: skip
def test_a_common_exception_is_read_by_where_it_was_raised(exception, frames, code, advice):
    [finding] = explained(raised(exception, frames))
    assert finding.code == code
    assert advice in finding.help


def test_the_users_frame_is_named_above_a_librarys():
    [finding] = explained(raised("ValueError: no", [*IN_A_REWARD, ("/env/site-packages/sympy/core.py", "parse")]))
    assert finding.notes == (
        "your code: rewards.py:7, in score",
        "raised at /env/site-packages/sympy/core.py:7, in parse",
    )


def test_neither_our_wrapper_nor_the_call_of_train_is_blamed():
    [finding] = explained(raised("TypeError: 'NoneType' object is not iterable", REWARDING))
    assert finding.notes == (f"raised at {TRAINER}:7, in _calculate_rewards",)


def test_a_fault_of_our_own_is_not_laid_on_the_user():
    [finding] = explained(raised("KeyError: 'phase'", [*TRAINING, (WRAPPER, "_mark")]))
    assert finding.notes == (f"raised at {WRAPPER}:7, in _mark",)


def test_a_chain_is_followed_to_its_root_and_placed_by_the_whole_stack():
    root = raised("ZeroDivisionError: division by zero", [("rewards.py", "score"), ("rewards.py", "ratio")])
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    [finding] = explained(root + link + raised("RuntimeError: scoring failed", IN_A_REWARD))
    assert finding.message.startswith("in a reward function: ZeroDivisionError: division by zero, which led to")
    assert finding.notes == ("your code: rewards.py:7, in ratio",)


def test_a_data_loaders_worker_is_the_root():
    noticed = raised(
        "KeyError: Caught KeyError in DataLoader worker process 0.", [*TRAINING, (TRAINER, "get_batch_samples")]
    )
    [finding] = explained(f"{noticed}Original " + raised("KeyError: 'image'", [("data.py", "transform")]))
    assert finding.message.startswith("as a batch was read from the dataset: KeyError: 'image'")
    assert finding.notes == ("your code: data.py:7, in transform",)


def test_an_excerpt_that_starts_within_its_traceback_is_placed_too():
    [finding] = explained(raised("KeyError: 'answer'", IN_A_REWARD[-2:]).partition("\n")[2])
    assert (finding.code, finding.notes) == ("reward-failed", ("your code: rewards.py:7, in score",))
