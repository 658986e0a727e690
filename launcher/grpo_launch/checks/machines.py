"""What only a job on several machines runs into."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.findings import Change, Dependency, Rule, Severity, Skipped
from grpo_launch.units import plural

OTHER_MACHINES = "the other machines"

ENGINE_ON_ANOTHER_MACHINE = Rule(
    "engine-on-another-machine",
    Severity.ERROR,
    cause="An engine inside rank 0 takes the GPU whose number is the count of all ranks, and on several machines the "
    "first has no such GPU.",
    fix="Name a spare GPU of the first machine in vllm_device, or move to a release of TRL that has a server mode.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
SERVER_ON_EVERY_MACHINE = Rule(
    "server-on-every-machine",
    Severity.WARNING,
    cause="Only rank 0 calls the vLLM server, but every machine keeps the same GPUs free for one.",
    fix="Start one server on a machine of its own and name it in vllm_server_host, or set vllm_mode: colocate.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)


@check
def several_machines(context: CheckContext) -> Iterator[Outcome]:
    job, placement = context.job, context.placement
    if job.num_machines == 1:
        return
    gpus = "" if job.settings.use_cpu else f", with {plural(len(context.facts.machine.gpus), 'GPU')}"
    yield Skipped(OTHER_MACHINES, f"each of the {job.num_machines:,} is taken to be like this one{gpus}")
    if job.engine is None:
        return
    if job.engine.mode is EngineMode.SERVER and placement.engine_gpus:
        idle = len(placement.engine_gpus) * (job.num_machines - 1)
        yield SERVER_ON_EVERY_MACHINE.found(
            f"each machine starts a vLLM server and only one is used, so {plural(idle, 'GPU')} would stand idle",
            keys=["vllm_mode"],
        )
    is_automatic = (job.settings.vllm_device or "auto") == "auto"
    if job.engine.mode is EngineMode.RANK_ZERO and is_automatic and placement.missing_gpus:
        spare = f"cuda:{job.ranks_per_machine}"
        yield ENGINE_ON_ANOTHER_MACHINE.found(
            f"{job.stack.label('trl')} would put vLLM on cuda:{job.ranks} of the first machine",
            keys=["vllm_device"],
            suggestion=Change("the first GPU that no rank has", {"vllm_device": spare}),
        )
