import io
import json
import math
import os
import random
import socket
from datetime import datetime, timedelta, timezone

import pytest

from grpo_launch.cli import main
from grpo_launch.protocol.output_lock import take_lock
from grpo_launch.report.html import status_page
from grpo_launch.report.status import TimeLeft, print_status, status_json
from grpo_launch.run.record import Ending, FindingRecord, GpuRecord, RankRecord, Record
from grpo_launch.run.status import read_status
from grpo_launch.units import GIB
from tests.browser import evaluate
from tests.learning.trainings import GOOD, logged, watched

START = datetime(2026, 1, 1, tzinfo=timezone.utc)
MARKUP = "</title>\"'><img src=x onerror=document.title='ran'>{{7*7}}"
PLANNED = {"time": {"steps": 50, "seconds_per_step": {"expected": 7}}}

MEASURE = """() => {
    const plot = document.querySelector('.gl-curve'), line = plot.querySelector('polyline');
    const end = line.points[line.points.length - 1].matrixTransform(line.getScreenCTM());
    const labelled = (selector, text) => [...plot.querySelectorAll(selector)].find(each => each.innerText == text);
    const level = text => labelled('.gl-grid', text).getBoundingClientRect().bottom;
    const step = text => (box => box.left + box.width / 2)(labelled('.gl-step', text).getBoundingClientRect());
    const bar = document.querySelector('.gl-progress');
    return {
        text: document.body.innerText, images: document.images.length,
        requests: performance.getEntriesByType('resource').length,
        overflow: document.documentElement.scrollWidth - innerWidth,
        lastStep: 100 * (end.x - step('0')) / (step('100') - step('0')),
        lastReward: 0.8 * (level('0') - end.y) / (level('0') - level('0.8')),
        done: bar.firstElementChild.offsetWidth / bar.offsetWidth,
        charts: document.querySelectorAll('.gl-curve').length,
    };
}"""


def write_record(folder, steps=None, written_after=0, **fields):
    """Each step takes 10 s."""
    training = None if steps is None else watched(folder, steps, max_steps=500, start=START.timestamp())[0].training
    fields = {"host": "node-7", "written_at": START + timedelta(seconds=written_after), **fields}
    record = Record(started_at=START, versions={}, training=training, **fields)
    (folder / "record.json").write_text(record.model_dump_json())


def status_after(folder, seconds):
    return read_status(folder, START + timedelta(seconds=seconds))


def write_long_run(folder, name):
    draws, steps = random.Random(0), []
    for step in range(1, 241):
        accuracy = 0.7 * (1 - math.exp(-step / 90)) + draws.gauss(0, 0.03)
        others = {f"rewards/{name}/mean": min(step / 200, 0.3), "completions/mean_length": draws.gauss(700 + step, 40)}
        others |= {"reward": accuracy + min(step / 200, 0.3), "grad_norm": draws.lognormvariate(-2, 0.4)}
        steps.append(logged(accuracy, cut_off=0.3 * draws.random(), entropy=math.exp(-step / 200)) | others)
    steps[-1]["reward"] = 0.9
    sizes = {"total_bytes": 80 * GIB, "free_bytes": 79 * GIB, "planned_peak_bytes": 71 * GIB}
    series = [(seconds, draws.randint(55, 68) * GIB) for seconds in range(40, 2400, 40)]
    write_record(
        folder,
        steps,
        written_after=2400,
        gpus=[GpuRecord(index=0, name="H100", role="colocated", measured_peak_bytes=68 * GIB, series=series, **sizes)],
        ranks=[RankRecord(rank=0, phase="generate", step=240, phase_seconds={"generate": 1800, "backward": 600})],
        findings=[FindingRecord(code="hang", severity="warning", message=name, help=name, notes=[name])],
    )


@pytest.mark.parametrize(
    ("steps", "seconds", "left"),
    [
        (None, 0, TimeLeft(350, "estimated")),
        ([], 0, TimeLeft(3500, "estimated")),
        ([GOOD] * 5, 54, TimeLeft(4946, "measured")),
        ([GOOD] * 5, 110, TimeLeft(4925, "measured")),  # it is stuck
    ],
)
def test_the_time_left_comes_from_the_plan_until_there_are_steps(tmp_path, steps, seconds, left):
    (tmp_path / "plan.json").write_text(json.dumps(PLANNED))
    write_record(tmp_path, steps)
    assert status_after(tmp_path, seconds).time_left == left


@pytest.mark.parametrize("plan", [{}, {"time": None}, {"time": {"steps": None, "seconds_per_step": {"expected": 7}}}])
def test_without_either_the_time_left_is_unknown(tmp_path, plan):
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    write_record(tmp_path)
    assert status_json(status_after(tmp_path, 1))["time_left"] is None


def test_on_another_machine_a_silent_launcher_is_lost(tmp_path):
    write_record(tmp_path, [GOOD] * 5)
    take_lock(tmp_path, 0).close()  # as where locks do not reach other machines
    assert status_after(tmp_path, 100).state == "running"
    assert (status_after(tmp_path, 200).state, status_after(tmp_path, 200).time_left) == ("lost", None)


def test_on_this_machine_the_launchers_lock_decides(tmp_path):
    write_record(tmp_path, host=socket.gethostname())
    assert status_after(tmp_path, 1).state == "running"  # a file system without locks
    with take_lock(tmp_path, 0):
        assert status_after(tmp_path, 1000).state == "running"
    assert status_after(tmp_path, 1).state == "lost"


def test_a_record_without_metrics_has_a_status_and_a_page(tmp_path):
    fields = {"ending": Ending.FAILED, "exit_status": 1, "ended_at": START, "written_at": None}
    write_record(tmp_path, ranks=[RankRecord(rank=0, phase="save", step=12)], **fields)
    print_status(status := status_after(tmp_path, 7200), text := io.StringIO())
    assert text.getvalue().startswith("failed: the run has failed (exit status 1), 2 h ago\n")
    assert "steps    12\n" in text.getvalue()
    assert "No step has been recorded" in status_page(status)


def test_the_command_finds_the_latest_run_and_writes_nothing_but_its_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["status"]) == 2
    for name in ("001", "002"):
        (folder := tmp_path / "runs/math/_launch" / name).mkdir(parents=True)
        write_record(folder, [GOOD] * int(name))
    os.utime(folder.with_name("001") / "record.json", (0, 0))
    before = set(tmp_path.rglob("*"))
    for named, step in [((), 2), (("runs/math",), 2), (("runs/math/_launch/001",), 1)]:
        capsys.readouterr()
        assert main(["status", *named, "--json", "--html", "run.html"]) == 0
        shown = json.loads(capsys.readouterr().out)
        assert (shown["state"], shown["record"]["training"]["step"]) == ("lost", step)
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "run.html"}
    for wrong in (["a", "b"], ["--resume"], ["--html", str(folder / "record.json")]):
        assert main(["status", *wrong]) == 2


@pytest.mark.parametrize("reward", [0.0, -3.0, 1e-30, 1e30, math.nan])
def test_a_single_step_of_any_size_can_be_drawn(tmp_path, reward):
    write_record(tmp_path, [logged(reward)])
    assert ("<b>Reward</b>" in status_page(status_after(tmp_path, 1))) == math.isfinite(reward)


@pytest.mark.parametrize(("dark", "width"), [(False, 1100), (True, 500)])
def test_a_browser_draws_the_curves_where_their_axes_say_and_shows_text_as_text(tmp_path, dark, width):
    write_long_run(tmp_path, MARKUP)
    seen = evaluate(status_page(status_after(tmp_path, 2400)), MEASURE, tmp_path, dark=dark, width=width)

    assert "About 43 min left" in seen["text"]
    assert "peak 68.0 GiB, planned 71.0 GiB" in seen["text"]
    assert seen["text"].count(MARKUP) == 4
    assert (seen["requests"], seen["images"], seen["charts"]) == (0, 0, 7)
    assert seen["overflow"] <= 0
    assert (seen["lastStep"], seen["lastReward"], seen["done"]) == pytest.approx((240, 0.9, 0.48), rel=0.02)
