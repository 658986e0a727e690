"""The user's line, where no traceback shows it."""

import pytest

from grpo_launch.protocol.rehearsal import Place
from grpo_launch.worker.rehearsal import places

SCRIPT = """\
@decorated
def one(completions):
    def score(each):
        return {}
    return [score(each) for each in completions]
def two(completions):
    if not completions:
        return []
    return None
model = peft.PeftModel.from_pretrained(AutoModel.from_pretrained("base"), "adapter")
print(sum(each.requires_grad for each in model.parameters()))
model.head.requires_grad = False
config = Config(
    metric_for_best_model="reward", model="m", max_steps=1)
Trainer(optimizers=(optimizer, None),
    other=Config(max_steps=2))
"""


@pytest.fixture
def script(tmp_path):
    (file := tmp_path / "train.py").write_text(SCRIPT)
    return str(file)


@pytest.mark.parametrize(("definition", "line"), [(1, 5), (6, 6)])
def test_a_wrong_value_is_shown_at_the_only_return(script, definition, line):
    assert places.only_return_of(Place.at(script, definition)).line == line


@pytest.mark.parametrize(
    ("message", "line"),
    [("eval_reward is no `metric_for_best_model`", 14), ("the model failed", None), ("max_steps is wrong", None)],
)
def test_a_setting_is_shown_where_it_alone_is_given(script, message, line):
    assert getattr(places.setting_named_in(message, [script]), "line", None) == line


@pytest.mark.parametrize(
    ("reason", "line"),
    [("frozen, without is_trainable=True", 10), ("all is frozen", 12), ("the optimizer holds none", 15)],
)
def test_nothing_to_train_is_shown_at_its_cause(script, reason, line):
    assert places.cause_of_freezing(reason, [script]).line == line
