import socket
from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.errors import InputError
from grpo_launch.run.folders import create_folder, next_folder
from grpo_launch.script import examine_script
from tests.builders import make_job


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_attempts_are_numbered_and_looking_writes_nothing(tmp_path):
    assert next_folder(make_job()) == tmp_path / "out/_launch/001"
    assert not list(tmp_path.iterdir())
    assert [create_folder(make_job()).name for _ in range(2)] == ["001", "002"]


def test_machines_that_share_a_file_system_keep_apart(monkeypatch):
    names = []
    for host in ("a", "b", "a"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        names.append(create_folder(make_job(launch={"num_machines": 2})).name)
    assert names == ["001-a", "001-b", "002-a"]


def test_a_script_that_wants_an_empty_output_folder_gets_one(tmp_path):
    (tmp_path / "train.py").write_text("if os.listdir(args.output_dir):\n    raise ValueError('not empty')\n")
    script = examine_script(Script("train.py", is_module=False), make_job().stack, installed=False)
    folder = create_folder(replace(make_job(), script=script))
    assert folder == tmp_path / "out_launch/001"
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(InputError, match="cannot write the run's files"):
        create_folder(make_job())
