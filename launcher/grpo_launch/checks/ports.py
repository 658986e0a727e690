"""The ports that the run was told to use."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.checks.server import starts_a_server
from grpo_launch.config.job import Job
from grpo_launch.config.rendezvous import backend_of
from grpo_launch.config.server import named_server_port
from grpo_launch.findings import Rule, Severity, Skipped, Workaround

PORT_IN_USE = Rule(
    "port-in-use",
    Severity.ERROR,
    cause="Something already listens on a port that the run was told to use; often an earlier run that is still alive.",
    fix="End that process, or name no port: a free one is then taken.",
)


@check
def ports_are_free(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    named = list(_named_ports(context))
    listening = context.facts.machine.host.listening_ports
    if named and listening is None:
        yield Skipped(PORT_IN_USE.code, "the machine's ports are not known")
    for key, port in named:
        if port not in (listening or ()):
            continue
        message = f"port {port} ({key}) is already in use"
        place = job.launcher_config.places.get(key)
        if key == "main_process_port" and job.num_machines == 1:  # no other machine needs to know it
            workaround = Workaround("a free port is taken instead")
            yield PORT_IN_USE.found(message, keys=[key], place=place, severity=Severity.WARNING, workaround=workaround)
        else:
            yield PORT_IN_USE.found(message, keys=[key], place=place)


def _named_ports(context: CheckContext) -> Iterator[tuple[str, int]]:
    job = context.job
    if job.launcher_config.port and _hosts_the_rendezvous(job):
        names = ("main_process_port", "rdzv_endpoint", "master_port")
        yield next((name for name in names if name in job.launcher_config.places), names[0]), job.launcher_config.port
    if starts_a_server(context):
        if named := named_server_port(job):
            yield named
        if "vllm_group_port" in job.recipe and (port := job.value("vllm_group_port")):
            yield "vllm_group_port", port


def _hosts_the_rendezvous(job: Job) -> bool:
    is_open_to_all = job.num_machines > 1 and backend_of(job) != "static"  # the first to come hosts it, and others join
    return job.launcher_config.machine_rank == 0 and not is_open_to_all
