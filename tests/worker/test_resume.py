import sys
from types import SimpleNamespace

import pytest

from grpo_launch.worker import resume
from tests.checkpoints import write_checkpoint


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Calls `train` as a script would, and returns the checkpoint that reaches transformers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(resume.RESUME_VARIABLE, raising=False)
    monkeypatch.setenv(resume.ATTEMPT_VARIABLE, str(tmp_path))
    for step in (1, 2, 3):
        folder = write_checkpoint(tmp_path / "out", step)
    (folder / "trainer_state.json").unlink()

    class Trainer:
        def train(self, resume_from_checkpoint=None):
            return resume_from_checkpoint

        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    class TrainerState:
        load_from_json = None

    monkeypatch.setitem(
        sys.modules, "transformers.trainer", SimpleNamespace(Trainer=Trainer, TrainerState=TrainerState)
    )
    resume.install()

    def call(passed, **arguments):
        defaults = {"output_dir": "out", "resume_from_checkpoint": None, "num_generations": 8, "local_process_index": 0}
        defaults |= {"save_on_each_node": False, "should_save": False}
        trainer = Trainer()
        trainer.args = SimpleNamespace(auto_find_batch_size=True, save_total_limit=None, **defaults | arguments)
        return trainer.train(resume_from_checkpoint=passed)

    return call


@pytest.mark.parametrize(
    ("passed", "in_the_recipe", "resumed"),
    [
        (None, None, None),
        (False, "out/checkpoint-1", False),
        (None, "out/checkpoint-1", "out/checkpoint-1"),
        ("out/checkpoint-1", None, "out/checkpoint-1"),
        (True, None, "out/checkpoint-2"),
        ("out/checkpoint-3", None, "out/checkpoint-2"),  # as get_last_checkpoint answers
    ],
)
def test_the_scripts_choice_stands_unless_it_is_half_written(train, capsys, passed, in_the_recipe, resumed):
    assert train(passed, resume_from_checkpoint=in_the_recipe) == resumed
    assert ("passing over" in capsys.readouterr().err) == (resumed == "out/checkpoint-2")


def test_the_launchers_order_holds_for_the_first_training_only(train, monkeypatch):
    monkeypatch.setenv(resume.RESUME_VARIABLE, resume.LAST)
    assert [train(None), train(None)] == ["out/checkpoint-2", None]
