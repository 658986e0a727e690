"""What `--inspect` does with a script that never comes to the trainer check. None of it needs the training stack."""

import os

from tests.planning import run_cli
from tests.processes import kill_all, processes_with

REJECTION = "generation_batch_size (6) must be divisible by num_generations (4)."


def inspect(folder, script, **options):
    (folder / "train.py").write_text(script)
    return run_cli(folder, "--gpus", "2xL4", "--inspect", "train.py", **options)


def test_a_batch_that_the_config_rejects_is_a_refusal(tmp_path):
    done = inspect(tmp_path, f"raise SystemExit('ValueError: {REJECTION}')")
    assert done.returncode == 3
    assert REJECTION in done.stderr
    assert "error[batch-not-divisible]" in done.stdout + done.stderr


def test_a_trainer_that_the_trainer_check_does_not_know_never_trains(tmp_path):
    (tmp_path / "trl.py").write_text("")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("")
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n  def train(self): open('trained', 'w')")
    done = inspect(tmp_path, "import trl\nfrom transformers.trainer import Trainer\nTrainer().train()")
    assert done.returncode == 2
    assert "A dry run stops here" in done.stderr
    assert not (tmp_path / "trained").exists()


def test_what_the_script_has_started_ends_with_it(tmp_path):
    script = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
    inspect(tmp_path, script, env={**os.environ, "STARTED_FROM": str(tmp_path)})
    left = processes_with("STARTED_FROM", str(tmp_path))
    kill_all(left)
    assert left == []
