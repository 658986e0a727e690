"""Skipping, failures, the time budget and the table, on real processes."""

import sys
from pathlib import Path

import psutil
import pytest

from grpo_launch.estimate.memory import constants
from grpo_launch.units import GIB
from scripts.gpu_check import bare
from scripts.gpu_check.__main__ import lines_for
from scripts.gpu_check.runner import Case, Command, Figure, Result, run_cases

CHECKOUT = Path(__file__).parents[2]
NEVER = 600


def case(name, code="report(size=3)", needs=(), usual_seconds=0):
    argv = (sys.executable, "-c", f"from scripts.gpu_check.probes import report\n{code}")
    command = Command(argv, lambda readings: [Figure("size", 2, readings.get("size"))], {"PYTHONPATH": str(CHECKOUT)})
    return Case(name, needs, usual_seconds, lambda folder: command)


def results_of(cases, folder, budget_seconds=NEVER, case_seconds=NEVER, **options):
    return [result for result, _ in run_cases(cases, folder, budget_seconds, case_seconds, **options)]


def test_what_is_not_installed_is_skipped_and_named(tmp_path):
    skipped, measured = results_of([case("a", needs=("json", "no_such_module")), case("b", needs=("json",))], tmp_path)
    assert (skipped.status, skipped.reason) == ("skipped", "not installed: no_such_module")
    assert (measured.status, measured.figures) == ("measured", [Figure("size", 2, 3)])


def test_a_failure_keeps_its_readings_but_not_its_text_and_stops_nothing(tmp_path):
    cases = [
        case("crashes", "report(size=5)\nraise MemoryError('in /home/ada')"),
        Case("unprepared", (), 0, lambda folder: (folder / "absent").read_text()),
        case("works"),
    ]
    (crashed, output), (unprepared, _), (worked, _) = run_cases(cases, tmp_path, NEVER, NEVER)
    assert (crashed.status, crashed.reason, crashed.readings) == ("failed", "exit status 1 (MemoryError)", {"size": 5})
    assert "/home/ada" in output
    assert (unprepared.status, unprepared.reason) == ("failed", "FileNotFoundError in the check itself")
    assert worked.status == "measured"


@pytest.mark.parametrize(
    ("limits", "statuses"),
    [
        ({"case_seconds": 50}, ["failed", "measured", "measured"]),
        ({"budget_seconds": 130, "case_seconds": 50}, ["failed", "skipped", "measured"]),
        ({"budget_seconds": 70}, ["failed", "skipped", "skipped"]),
    ],
)
def test_a_hang_is_ended_with_its_children_and_the_time_left_goes_to_cases_that_fit_it(tmp_path, limits, statuses):
    hang = (
        "import subprocess\n"
        f"child = subprocess.Popen(['sleep', '{NEVER}'], start_new_session=True)\n"
        "report(child=child.pid)\n"
        "child.wait()"
    )
    cases = [case("hangs", hang), case("slow", usual_seconds=60), case("quick", usual_seconds=10)]
    # 100 seconds pass at the moment when it hangs.
    results = results_of(cases, tmp_path, **limits, clock=lambda: 100 * (tmp_path / "hangs/readings.json").exists())
    assert [result.status for result in results] == statuses
    assert results[0].reason == "stopped at its time limit"
    assert not psutil.pid_exists(results[0].readings["child"])


def test_the_table_gives_the_plan_s_error_and_never_a_figure_that_was_not_measured():
    figures = [Figure("GPU peak", 9 * GIB, 10 * GIB), Figure("pool", 1000, None, "tokens")]
    lines = lines_for(Result("colocate", "failed", "exit status 1", 12.2, figures, setting={"model": "tiny"}))
    assert [" ".join(line.split()) for line in lines] == [
        "colocate tiny: failed in 12 s, exit status 1",
        "GPU peak 9.00 GiB 10.00 GiB -10.0%",
        "pool 1,000 tokens not measured",
    ]


def test_other_processes_are_not_counted_as_the_context(tmp_path):
    readings = {"context_bytes": 3 * GIB, "tensor_peak_bytes": 10 * GIB, "reserved_peak_bytes": 12 * GIB}
    context, slack = bare.overheads(bare.Gpus(1, taken_bytes=2 * GIB), tmp_path).figures(readings)
    assert (context.planned, context.measured, slack.measured) == (constants.CUDA_CONTEXT_BYTES, GIB, 2 * GIB)
