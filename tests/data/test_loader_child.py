"""The child process itself, which most tests do without."""

import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from grpo_launch.data import probe_text
from tests.text_builders import chat, text_job, text_of, write, write_rows

pytestmark = pytest.mark.loader_child


@pytest.fixture
def scratch(project, monkeypatch):
    (project / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(project / "scratch"))
    return project / "scratch"


def test_it_runs_neither_torch_nor_the_projects_files_and_leaves_nothing(scratch, monkeypatch):
    trap = "open('imported', 'w')"
    write("datasets.py", trap)
    write("traps/torch.py", trap)
    write("traps/torch-2.9.dist-info/METADATA", "Name: torch\nVersion: 2.9\n")
    monkeypatch.setattr(sys, "path", [str(Path("traps").resolve()), *filter(None, sys.path)])
    assert text_of(datasets=[{"path": "data"}], streaming=True).longest_prompt_tokens == 8
    assert not [*Path().glob("imported"), *scratch.iterdir(), *Path().glob("hf/datasets/*")]


def test_an_interrupt_ends_it_and_removes_its_files(scratch):
    write_rows([chat(100)] * 5000)
    before = set(psutil.Process().children())

    def interrupt(rows):
        assert list(scratch.rglob("*.arrow"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        probe_text(text_job(), is_here=True, progress=interrupt)
    assert (set(psutil.Process().children()) - before, list(scratch.iterdir())) == (set(), [])


def test_its_death_is_a_skipped_check(monkeypatch):
    monkeypatch.syspath_prepend(write("broken/datasets.py", "import os; os._exit(9)").parent.resolve())
    text, [skipped] = probe_text(text_job(), is_here=True)
    assert text.data is None
    assert "ended with status 9" in skipped.reason


def test_an_older_release_of_datasets_names_the_row_too(stack_2025, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(stack_2025), *sys.path])
    write_rows([chat(), chat(id=1)], "data/test.jsonl")
    assert "row 2 of" in text_of().data.obstacle.message
