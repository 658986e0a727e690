"""The trainer check on real tools and environments, against TRL's own rendering."""

import functools
from pathlib import Path

import pytest

from grpo_launch.run.trainer_check import CheckRequest
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.observe import observe
from tests.planning import make_facts, problems

pytestmark = pytest.mark.stack


def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


def undocumented(a: int) -> int:
    return a


class Silent:
    events = None

    def __init__(self):
        self.events.append("built")

    def reset(self, **_):
        self.events.append("reset")

    def look(self) -> str:
        """Looks around."""
        return "a room"


class Talkative(Silent):
    def reset(self, size, **_):
        self.events.append("reset")
        return "x" * size


class Picky(Silent):
    def reset(self, seed):
        pass


class ReturnsAPair(Silent):
    def reset(self, **_):
        return "a room", {}


@pytest.fixture(autouse=True)
def events(monkeypatch):
    monkeypatch.setattr(Silent, "events", [])
    return Silent.events


@pytest.fixture
def given(tiny_model, tmp_path):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = Path(trl.__path__[0], "chat_templates/qwen3.jinja").read_text()
    return {
        "model": str(tiny_model),
        "args": trl.GRPOConfig(str(tmp_path), bf16=False, max_completion_length=16, use_cpu=True, report_to="none"),
        "reward_funcs": lambda completions, **_: [0.0] * len(completions),
        "train_dataset": Dataset.from_list([{"prompt": [{"role": "user", "content": "?"}], "size": 700}] * 8),
        "processing_class": tokenizer,
    }


def plan_of(arguments, may_reset=False):
    request = CheckRequest(make_facts().machine, {}, "safe", ())
    return observe(TrainerArguments(**arguments), request, {}, may_reset=may_reset).plan("safe", ())


def trls_prompt_tokens(arguments, observation=""):
    from trl import GRPOTrainer

    trainer = GRPOTrainer(**arguments)
    trainer._batch_environments = [None]
    return len(trainer._tokenize_prompts([[{"role": "user", "content": f"?{observation}"}]])[0][0])


@pytest.mark.parametrize("more", [{"tools": [add]}, {"tools": [add], "environment_factory": functools.partial(Silent)}])
def test_prompts_are_measured_as_trl_renders_them_and_nothing_is_disturbed(given, events, more):
    before = dict(vars(given["processing_class"]))
    lengths = plan_of(given | more).budget.lengths
    assert not events
    assert vars(given["processing_class"]) == before
    assert (lengths.prompt_tokens, lengths.prompt_is_assumed) == (trls_prompt_tokens(given | more), False)


def test_only_a_dry_run_sees_the_first_observation(given, events):
    given["environment_factory"] = Talkative
    assert plan_of(given).budget.lengths.prompt_is_assumed
    assert not events
    assert plan_of(given, may_reset=True).budget.lengths.prompt_tokens == trls_prompt_tokens(given, "x" * 700)


def test_a_factory_that_is_a_function_is_not_called_in_a_run(given, events):
    plan = plan_of(given | {"environment_factory": lambda: Silent()})
    assert plan.budget.lengths.prompt_is_assumed
    assert "the environment's tools" in {each.check for each in plan.skipped}
    assert not events


@pytest.mark.parametrize(
    ("more", "code", "named"),
    [
        ({"tools": [undocumented]}, "unusable-tool", "undocumented"),
        ({"tools": [functools.partial(add)]}, "unusable-tool", "partial"),
        ({"tools": [add], "processing_class": None}, "template-cannot-call-tools", "cannot render"),
        ({"environment_factory": dict}, "unusable-environment", "no reset"),
        ({"environment_factory": Picky}, "unusable-environment", "seed"),
        ({"environment_factory": ReturnsAPair}, "unusable-environment", "tuple"),
    ],
)
def test_what_trl_would_raise_is_refused(given, more, code, named):
    finding = problems(plan_of(given | more, may_reset=True))[code]
    assert finding.blocks
    assert named in finding.message


def test_a_reset_that_plainly_returns_a_pair_is_refused_without_being_called(given):
    finding = problems(plan_of(given | {"environment_factory": ReturnsAPair}))["unusable-environment"]
    assert (finding.blocks, finding.place.source) == (True, __file__)


def test_the_template_is_checked_although_the_environment_is_not_seen(given):
    plan = plan_of(given | {"environment_factory": lambda: Silent(), "processing_class": None})
    assert problems(plan)["template-cannot-call-tools"].blocks


def test_a_template_whose_responses_trl_cannot_parse_is_refused(given):
    given["processing_class"].chat_template += "{# edited #}"
    assert "Unrecognized" in problems(plan_of(given | {"tools": [add]}))["template-cannot-call-tools"].message
