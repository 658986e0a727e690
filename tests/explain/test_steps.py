import io

import pytest

from grpo_launch.explain import explanation_of
from tests.explain.logs import FINISH, explained
from tests.learning.trainings import EMPTY, GOOD, logged


def printed(metrics, as_text=False):
    return f"{ {name: f'{value:.4g}' if as_text else value for name, value in {'loss': 0.0, **metrics}.items()} }\n"


@pytest.mark.parametrize("as_text", [False, True])
def test_a_constant_reward_is_named_and_longer_completions_are_not_advised(as_text):
    [finding] = explained(printed(logged(1.0, 0.0, cut_off=1.0), as_text) * 3 + FINISH)
    assert finding.code == "rewards-never-differ"
    assert "max_completion_length" not in repr(finding)


def test_a_log_that_is_still_growing_is_judged_no_sooner_than_a_run():
    assert [each.code for each in explained(printed(EMPTY) * 63)] == ["no-failure-shown"]
    assert [each.code for each in explained(printed(EMPTY) * 64)] == ["rewards-never-differ"]


def test_one_step_with_a_signal_anywhere_in_a_short_log_is_enough():
    assert explained(printed(GOOD) + printed(logged(0.0, 0.0, cut_off=1.0)) * 100 + FINISH) == []


def test_a_log_is_summed_up():
    log = "{'learning_rate': 1e-06, 'reward': 7}\n" + printed(EMPTY) + printed(GOOD, as_text=True) + FINISH
    log += "Training completed.\n"
    assert dict(explanation_of(io.BytesIO(log.encode())).summary) == {
        "steps": "2 logged steps",
        "reward": "from 0 to 0.5",
        "signal": "in 1 of 2 logged steps that generated",
        "cut off": "10% of completions",
        "time": "12 s of training",
    }


def test_the_launchers_own_report_of_nan_weights_is_understood():
    log = "error[diverged]: step 3 left NaN or infinity in the weights, so the run was\n"
    assert [each.code for each in explained(printed(GOOD) + log)] == ["diverged"]
