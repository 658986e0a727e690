"""The geometry of a GPU's memory over time, in percent of the chart's width and height."""

from dataclasses import dataclass

from grpo_launch.run.record import GpuRecord, Record

_HEADROOM = 1.08  # above a timeline's highest line, for its label


@dataclass(frozen=True)
class Timeline:
    gpu: GpuRecord
    outline: str  # the points of an SVG polygon, from the top left
    planned_percent: float  # from the bottom
    capacity_percent: float
    duration: str


def timelines(record: Record) -> list[Timeline]:
    run_seconds = ((record.ended_at or record.written_at or record.started_at) - record.started_at).total_seconds()
    return [_timeline(gpu, max(run_seconds, gpu.series[-1][0], 1)) for gpu in record.gpus if gpu.series]


def _timeline(gpu: GpuRecord, run_seconds: float) -> Timeline:
    scale_bytes = _HEADROOM * max(gpu.free_bytes, gpu.planned_peak_bytes, *(used for _, used in gpu.series), 1)
    ends = [*(seconds for seconds, _ in gpu.series[1:]), run_seconds]
    steps = [(at, used) for (start, used), end in zip(gpu.series, ends, strict=True) for at in (start, end)]
    corners = [(gpu.series[0][0], 0), *steps, (run_seconds, 0)]
    return Timeline(
        gpu,
        " ".join(f"{percent(at, run_seconds)},{percent(scale_bytes - used, scale_bytes)}" for at, used in corners),
        percent(gpu.planned_peak_bytes, scale_bytes),
        percent(gpu.free_bytes, scale_bytes),
        _duration(run_seconds),
    )


def percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
