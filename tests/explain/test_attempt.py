from datetime import datetime

import pytest

from grpo_launch.errors import InputError
from grpo_launch.explain import explanation_of
from grpo_launch.run.record import Ending, FindingRecord, RankRecord, Record
from tests.explain.logs import OVERFLOW, STEP, torchrun_ends, traceback


def explain_path(path):
    return explanation_of(path).findings


def attempt(folder, ending, status, log=STEP, log_name="trainer.log", **fields):
    folder.mkdir(parents=True)
    record = Record(ending=ending, exit_status=status, started_at=datetime(2026, 1, 1), host="h", versions={}, **fields)
    (folder / "record.json").write_text(record.model_dump_json())
    (folder / log_name).write_text(log)
    return folder


@pytest.mark.parametrize("log", [STEP, STEP + torchrun_ends(-9)])
@pytest.mark.parametrize("named", ["", "_launch", "_launch/002", "_launch/002/trainer.log"])
def test_a_signalled_run_is_not_sent_to_dmesg(tmp_path, named, log):
    attempt(tmp_path / "_launch/001", Ending.FAILED, 1, traceback(OVERFLOW))
    attempt(tmp_path / "_launch/002", Ending.SIGNALLED, 143, log, ranks=[RankRecord(rank=0, phase="train", step=7)])
    [finding] = explain_path(tmp_path / named)
    assert (finding.code, finding.message) == ("killed", "the run was stopped by SIGTERM at step 7")


def test_a_hang_is_told_by_the_record(tmp_path):
    hang = FindingRecord(code="hang", severity="error", message="rank 1 is stuck", help="Look there.")
    [finding] = explain_path(attempt(tmp_path / "001", Ending.HUNG, 1, torchrun_ends(-9), findings=[hang]))
    assert (finding.code, finding.message) == ("hang", "rank 1 is stuck")


@pytest.mark.parametrize(("ending", "log_name"), [(Ending.FAILED, "trainer.log"), (Ending.SERVER_DIED, "server.log")])
def test_a_failure_is_read_from_the_log_of_what_failed(tmp_path, ending, log_name):
    [finding] = explain_path(attempt(tmp_path / "001", ending, 1, traceback(OVERFLOW), log_name))
    assert finding.code == "out-of-memory"
    assert finding.place.source.endswith(log_name)


def test_the_record_settles_a_log_that_shows_no_end(tmp_path):
    assert explain_path(attempt(tmp_path / "a", Ending.FINISHED, 0)) == []
    assert "with status 4" in explain_path(attempt(tmp_path / "b", Ending.FAILED, 4))[0].message
    assert "still going" in explain_path(attempt(tmp_path / "c", Ending.RUNNING, None))[0].help


def test_a_folder_without_a_run_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        explain_path(tmp_path)
