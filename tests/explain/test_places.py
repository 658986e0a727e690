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
        ("RuntimeError: expected scalar type Half but found Float", [*SCORING, (TRAINER, "_generate")], "trainer-failed", "differ in precision"),
        ("AttributeError: no optimizer", [*SCORING, (TRAINER, "unwrap_model_for_generation")], "trainer-failed", "zero2"),
        ("AssertionError: {'id': 0, 'active_sub_modules': {3}}", [*SCORING, (TRAINER, "unwrap_model_for_generation"), ("/env/site-packages/deepspeed/p.py", "free_param")], "known-crash", "trl 0.16"),
        ("RuntimeError: The size of tensor a (4) must match the size of tensor b (6) at non-singleton dimension 1", [*TRAINING, (TRAINER, "_compute_loss")], "trainer-failed", "differ in length"),
        ("AttributeError: 'GRPOTrainer' object has no attribute 'current_gradient_accumulation_steps'", [*TRAINING, (TRAINER, "_compute_loss")], "unsupported-versions", "transformers 4.55"),
        ("AttributeError: 'GRPOTrainer' object has no attribute 'current_gradient_accumulation_steps'", [*TRAINING, (TRAINER, "prediction_step"), (TRAINER, "_compute_loss")], "known-crash", "eval_on_start"),
        ("AttributeError: 'MyGRPOTrainer' object has no attribute 'llm'", [*SCORING, ("mine.py", "_generate")], "unsupported-versions", "another release of TRL"),
        ("AttributeError: type object 'TrainingArguments' has no attribute 'X'", [("train.py", "<module>"), (TRAINER, "<module>"), (TRAINER, "GRPOConfig")], "unsupported-versions", "do not go together"),
        ("AttributeError: 'TrainingArguments' object has no attribute 'beta'", [("train.py", "<module>"), (TRAINER, "__init__")], "trainer-failed", "own config"),
        ("TypeError: GRPOTrainer.__init__() got an unexpected keyword argument 'tokenizer'", [("train.py", "<module>")], "rejected-settings", "processing_class"),
        ("AttributeError: 'list' object has no attribute 'lower'", [("train.py", "<module>")], "unknown-failure", "line shown"),
    ],
)  # fmt: skip
def test_a_common_exception_is_read_by_where_it_was_raised(exception, frames, code, advice):
    [finding] = explained(raised(exception, frames))
    assert finding.code == code
    assert advice in finding.help


JUPYTER = f"""\
IndexError                                Traceback (most recent call last)
Cell In[12], line 1
----> 1 trainer.train()

File {TRAINER}:9, in GRPOTrainer._calculate_rewards(self, inputs)
      8 # or ValueError: no reward
----> 9 rewards = reward_func(

Cell In[3], line 4, in score(completions, **kwargs)
----> 4 return completions[9]
"""
COLAB = f"""\
IndexError                                Traceback (most recent call last)
<ipython-input-12-a1> in <cell line: 0>()
---> 10 trainer.train()

2 frames
{TRAINER} in _calculate_rewards(self, inputs)
-> 1000 rewards = reward_func(

/tmp/ipython-input-77.py in score(completions, **kwargs)
      3 def score(completions, **kwargs):
----> 4     return completions[9]
"""
RICH = f"""\
╭──────── Traceback (most recent call last) ────────╮
│ train.py:1 in <module>                            │
│ {TRAINER}:9 in _calculate_rewards │
│ rewards.py:4 in score                             │
│ ❱ 4 │   return completions[9]                     │
╰───────────────────────────────────────────────────╯"""


@pytest.mark.parametrize("frames", [JUPYTER, COLAB, RICH], ids=["jupyter", "colab", "rich"])
def test_a_notebooks_or_a_boxed_traceback_is_read_like_pythons(frames):
    [finding] = explained(f"{frames}\nIndexError: list index out of range\n")
    assert finding.code == "reward-failed"
    assert finding.message.endswith("IndexError: list index out of range")
    assert finding.notes[0].endswith(":4, in score")


def test_an_error_of_torchs_without_its_traceback_still_gets_its_likely_cause():
    [finding] = explained("RuntimeError: expected scalar type Half but found Float\n")
    assert "differ in precision" in finding.help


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
