"""One stacked bar for each phase, against the GPU's free memory."""

from rich.text import Text

from grpo_launch.estimate.memory.budget import GpuBudget
from grpo_launch.estimate.memory.phases import Usage
from grpo_launch.report.parts import OVERHEADS, bytes_by_part, legend
from grpo_launch.report.screen import Screen
from grpo_launch.report.wording import describe_free, describe_gpus
from grpo_launch.units import GIB

_LABEL_COLUMNS = 17
_FIGURE_COLUMNS = 14


def gpu_lines(screen: Screen, budget: GpuBudget) -> list[Text]:
    columns = screen.width - _LABEL_COLUMNS - _FIGURE_COLUMNS
    bytes_per_column = max(budget.peak_bytes, budget.gpu.free_bytes, 1) / columns
    capacity_column = round(budget.gpu.free_bytes / bytes_per_column)
    lines = screen.wrapped("", f"{describe_gpus(budget)}; {describe_free(budget.gpu)}", style="bold")
    for phase, usage in budget.phases.items():
        total_bytes = sum(usage.values())
        bar = _bar(usage, bytes_per_column, columns)
        figure = f"{total_bytes / GIB:6.1f}{' peak' if phase is budget.peak_phase else ''}"
        style = "bold red" if total_bytes > budget.gpu.free_bytes else "bold" if phase is budget.peak_phase else ""
        label = f"  {phase.value.replace('_', ' ')}".ljust(_LABEL_COLUMNS)
        lines.append(Text.assemble(label, "|", bar[:capacity_column], "|", bar[capacity_column:], (figure, style)))
    return [*lines, *_legend(screen, budget)]


def _bar(usage: Usage, bytes_per_column: float, columns: int) -> Text:
    bar = Text()
    length = round(sum(usage.values()) / bytes_per_column)
    for part, size_bytes in bytes_by_part(usage).items():
        # The last part takes up the rounding, so that the others keep their width from one phase to the next.
        width = length if part is OVERHEADS else round(size_bytes / bytes_per_column)
        bar.append(part.letter * min(width, length - len(bar)), f"black on {part.colour}")
    bar.pad_right(columns - len(bar))
    return bar


def _legend(screen: Screen, budget: GpuBudget) -> list[Text]:
    lines = [Text("  GiB at peak:")]
    for part, size_bytes in legend(budget).items():
        figure = f"{size_bytes / GIB:.1f}" if size_bytes else "-"
        entry = Text.assemble("  ", (part.letter, f"black on {part.colour}"), f" {part.name} {figure}")
        if len(lines[-1]) + len(entry) > screen.width:
            lines.append(Text())
        lines[-1].append(entry)
    return lines
