import json
from types import SimpleNamespace

import pytest

from grpo_launch.errors import InputError
from grpo_launch.run import meter
from grpo_launch.run.record import Ending, read_record

FORMAT_1 = {
    "format_version": 1,
    "ending": "failed",
    "exit_status": 1,
    "started_at": "2026-01-01T00:00:00Z",
    "host": "node",
    "versions": {"trl": "1.20.0"},
}


def test_a_record_with_fields_of_a_later_release_is_read(tmp_path):
    (tmp_path / "record.json").write_text(json.dumps({**FORMAT_1, "added_later": 1}))
    assert read_record(tmp_path).ending is Ending.FAILED


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot read"),
        ("{", "not a run record"),
        ("[]", "not a run record"),
        ('{"format_version": 2}', "Upgrade"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, said):
    if text:
        (tmp_path / "record.json").write_text(text)
    with pytest.raises(InputError, match=said):
        read_record(tmp_path)


def test_a_day_of_samples_is_thinned_and_keeps_its_peak(monkeypatch):
    now = 0
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(meter.nvml, "used_bytes_by_gpu", lambda: {0: 900 if now == 1230 else 100 + now % 7, 1: 5})
    measured = meter.Meter([0])
    for now in range(0, 86_400, 10):  # noqa: B007 (the clock reads it)
        measured.sample()
    assert measured.peak_bytes(0) == 800  # what was there before the run is not the run's
    assert 300 <= len(measured.series(0)) <= 600
    assert measured.peak_bytes(1) is None
