import re
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.findings import Place, Skipped
from grpo_launch.planner.planning import make_plan
from grpo_launch.report.html import plan_fragment, plan_page
from grpo_launch.run.record import Ending, FindingRecord, GpuRecord, Record
from grpo_launch.units import GIB
from tests.browser import evaluate
from tests.builders import make_job
from tests.planning import make_facts, plan_of

MARKUP = "</title></pre>\"'><img src=x onerror=document.title='ran'><script>document.title='ran'</script>{{7*7}}"
SHARE = "vllm_gpu_memory_utilization"

MEASURE = """() => {
    const box = selector => document.querySelector(selector).getBoundingClientRect();
    const peak = box('.gl-peak'), plot = box('.gl-plot'), area = box('polygon');
    return {
        title: document.title, text: document.body.innerText, colour: getComputedStyle(document.body).color,
        requests: performance.getEntriesByType('resource').length, images: document.images.length,
        scripts: document.scripts.length, overflow: document.documentElement.scrollWidth - innerWidth,
        peakOverCapacity: (box('.gl-peak span:last-of-type').right - peak.left) / box('.gl-peak i').width,
        measuredOverPlanned: area.height / (plot.bottom - box('.gl-planned').bottom),
    };
}"""


def make_record(plan, peak_fraction=0.9):
    [budget] = plan.budget.gpus
    peak_bytes, start = int(peak_fraction * budget.peak_bytes), datetime(2026, 1, 1, tzinfo=timezone.utc)
    gpu = GpuRecord(
        index=0,
        name="H100",
        role="colocated",
        total_bytes=budget.gpu.total_bytes,
        free_bytes=budget.gpu.free_bytes,
        planned_peak_bytes=budget.peak_bytes,
        measured_peak_bytes=peak_bytes,
        series=[(0, GIB), (60, peak_bytes), (500, peak_bytes // 2)],
    )
    return Record(
        ending=Ending.FAILED,
        exit_status=1,
        started_at=start,
        ended_at=start + timedelta(minutes=10),
        host=MARKUP,
        versions={},
        findings=[FindingRecord(code="killed", severity="error", message=MARKUP, help=MARKUP)],
        gpus=[gpu],
    )


@pytest.mark.parametrize(("dark", "width", "fix"), [(False, 1100, "safe"), (True, 500, "none")])
def test_a_browser_draws_the_page_to_scale_and_shows_text_as_text(tmp_path, dark, width, fix):
    job = make_job(model_name_or_path=MARKUP, run_name=MARKUP, **{SHARE: 0.95})
    job = replace(job, places={SHARE: Place(MARKUP, 14, MARKUP)})
    plan = make_plan(job, make_facts("qwen3-1.7b", skipped=(Skipped(MARKUP, "x" * 500),)), fix=fix)
    seen = evaluate(plan_page(plan, None, make_record(plan)), MEASURE, tmp_path, dark=dark, width=width)

    assert seen["title"] == f"{MARKUP}: {plan.verdict.value}"
    assert seen["text"].count(MARKUP) >= 6
    assert (seen["requests"], seen["images"], seen["scripts"]) == (0, 0, 1)  # the one that measures
    assert seen["colour"] == ("rgb(255, 255, 255)" if dark else "rgb(0, 0, 0)")
    assert seen["overflow"] <= 0
    [budget] = plan.budget.gpus
    assert (budget.spare_bytes < 0) == (fix == "none")
    assert seen["peakOverCapacity"] == pytest.approx(budget.peak_bytes / budget.gpu.free_bytes, abs=0.01)
    assert seen["measuredOverPlanned"] == pytest.approx(0.9, abs=0.02)


def test_a_fragment_styles_nothing_outside_itself():
    fragment = plan_fragment(plan_of())
    css = re.sub(r"/\*.*?\*/", "", re.search("<style>(.*)</style>", fragment, re.DOTALL)[1])
    selectors = [one.strip() for rule in re.findall(r"([^{}]+)\{", css) for one in rule.split(",")]
    assert {selector.split()[0] for selector in selectors} == {".grpo-launch"}
    assert fragment.startswith('<div class="grpo-launch">')


def test_the_page_has_the_verdict_the_corrections_and_the_recipe():
    plan = plan_of(make_facts("qwen3-1.7b"), **{SHARE: 0.95})
    page = plan_page(plan)
    assert ">corrected<" in page
    assert f"<code>{SHARE}: 0.95 &rarr; <b>{plan.job.recipe[SHARE]}</b>" in page
    assert f"\n{SHARE}: {plan.job.recipe[SHARE]}\n" in page


def test_a_plan_without_a_model_has_a_page():
    assert ">refused<" in plan_page(plan_of(replace(make_facts(), model=None), model_name_or_path=None))


def test_secrets_and_unprintable_text_stay_off_the_page():
    token = "hf_" + "a" * 30
    job = make_job(run_name=f"open-sesame {token} \udcff\x1b", vllm_server_base_url="http://me:hunter22@localhost")
    page = plan_page(
        make_plan(replace(job, launcher_config=LauncherConfig(secret_env={"KEY": "open-sesame"})), make_facts())
    )
    assert "run_name" in page
    for secret in (token, "open-sesame", "hunter22", "\x1b"):
        assert secret.encode() not in page.encode()
