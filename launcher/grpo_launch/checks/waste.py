"""Time and GPUs that a run which works leaves unused."""

from collections.abc import Iterator

from grpo_launch.checks.memory import MEMORY_DEPENDS_ON
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.server import starts_a_server
from grpo_launch.config.engine import EngineMode
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.units import index_ranges

# Found by the planner, which can try other settings.
FASTER_SETTING = Rule(
    "faster-setting",
    Severity.NOTE,
    cause="A setting works and is kept, but another also fits and should take a third less time, or better.",
    fix="Change it, unless you have a reason that the plan cannot see.",
    depends_on=MEMORY_DEPENDS_ON,
)
IDLE_GPUS = Rule(
    "idle-gpus",
    Severity.NOTE,
    cause="The run leaves free GPUs unused. Beside a vLLM server this is a warning, as the ranks wait for the server.",
    fix="Start more ranks, with less accumulation to keep the batch. A server is given them if its size is unset.",
)


@check
def idle_gpus(context: CheckContext) -> Iterator[Finding]:
    job, placement = context.job, context.placement
    if not placement.idle_gpus or placement.missing_gpus:
        return
    verb = "stands" if len(placement.idle_gpus) == 1 else "stand"
    message = f"GPU {index_ranges(gpu.index for gpu in placement.idle_gpus)} {verb} idle"
    more_ranks = "Start more ranks, with less accumulation to keep the batch"
    if starts_a_server(context):
        yield IDLE_GPUS.found(
            f"{message}, while vLLM serves on GPU {index_ranges(gpu.index for gpu in placement.engine_gpus)}",
            help=f"{more_ranks}, or raise launch.server's tensor_parallel_size or data_parallel_size.",
            keys=["launch.num_processes"],
            severity=Severity.WARNING,
        )
    elif job.engine_mode is not EngineMode.SERVER:  # the user's own server may be on them
        yield IDLE_GPUS.found(message, help=f"{more_ranks}.", keys=["launch.num_processes"])
