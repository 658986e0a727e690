"""A job inside a Slurm step. The step ranks below flags and `launch:`, and above the accelerate file."""

from dataclasses import dataclass, replace
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.rendezvous import FLAG_NAMES, flag_value, rendezvous_of, with_flags
from grpo_launch.errors import BadValueError
from grpo_launch.findings import Rule, Severity
from grpo_launch.units import plural

SLURM_TASK_PER_GPU = Rule(
    "slurm-task-per-gpu",
    Severity.ERROR,
    cause="srun started several launchers on one node. Each would start ranks of its own, and all would write to one "
    "output folder.",
    fix="Start one task on each node and give it all the GPUs: srun --ntasks-per-node=1 --gpus-per-node=N, without "
    "--gpus-per-task. If the tasks are separate runs, pass --num_machines 1 (to torchrun, --standalone).",
)
SLURM_NODES_DIFFER = Rule(
    "slurm-nodes-differ",
    Severity.ERROR,
    cause="The job is written for another number of machines than srun started it on, so they would never all meet.",
    fix="Give srun that many nodes, or leave num_machines out to train on all the nodes of the step.",
)

_FIRST_PORT, _PORT_COUNT = 20000, 9000  # below the range that outgoing connections draw on
_PORTS_PER_JOB = 7


@dataclass(frozen=True)
class Step:
    """What one `srun` started. The job may have more nodes, such as one for vLLM."""

    nodes: tuple[str, ...]
    node_rank: int
    tasks: int
    job_id: int = 0
    step_id: int = 0

    @property
    def port(self) -> int:
        """The same on every node, and another for a neighbouring job or step that shares the first node."""
        return _FIRST_PORT + (self.job_id * _PORTS_PER_JOB + self.step_id) % _PORT_COUNT


def in_step(job: Job, step: Step) -> Job:
    stated = _stated_machines(job)
    if job.launcher not in FLAG_NAMES or stated == 1:
        return job
    nodes = len(step.nodes)
    if step.tasks > nodes:
        message = (
            f"srun started {step.tasks:,} tasks on {plural(nodes, 'node')}, and grpo-launch starts the ranks itself"
        )
        raise BadValueError(SLURM_TASK_PER_GPU.found(message))
    if stated and stated != nodes:
        is_elastic = ":" in (flag_value(job, "nnodes") or "")
        if is_elastic or (stated > nodes and rendezvous_of(job)):  # other steps may bring the other machines
            return job
        message = f"the job is for {stated:,} machines, but this Slurm step has {plural(nodes, 'node')}"
        key = "launch.num_machines"
        raise BadValueError(SLURM_NODES_DIFFER.found(message, keys=[key], place=job.places.get(key)))
    if nodes == 1 and job.num_machines > 1 and rendezvous_of(job):
        return job
    job = job if job.num_machines == nodes else _spread_over(job, nodes)
    return job if nodes == 1 else _rendezvous_at_the_first_node(job, step)


def _stated_machines(job: Job) -> int | None:
    if any(flag.name in ("nnodes", "standalone") for flag in job.launcher_config.command.flags):
        return job.num_machines
    return job.launch.num_machines


def _spread_over(job: Job, nodes: int) -> Job:
    """A launcher's own count of ranks was written for its own count of machines, so each node gets one's share."""
    launcher_config = job.launcher_config
    ranks = launcher_config.num_processes and max(1, launcher_config.num_processes // job.num_machines) * nodes
    sets = {"launch.num_machines": nodes}
    if ranks and flag_value(job, "nproc_per_node") and job.launch.num_processes == launcher_config.num_processes:
        sets["launch.num_processes"] = ranks
    return replace(job, launcher_config=replace(launcher_config, num_processes=ranks)).with_values(sets)


def _rendezvous_at_the_first_node(job: Job, step: Step) -> Job:
    names = FLAG_NAMES[job.launcher]
    if flag_value(job, names.host) or flag_value(job, "rdzv_endpoint"):
        # The address may be any node's, so the user's numbering stands. If it repeats, the rendezvous settles it.
        return job
    port = job.launcher_config.port or step.port
    flags: dict[str, Any] = {names.rank: step.node_rank}
    if job.launcher is Launcher.TORCHRUN:
        flags["rdzv_endpoint"] = f"{step.nodes[0]}:{port}"  # which every backend reads
    else:
        flags |= {names.host: step.nodes[0], names.port: port}
    return with_flags(job, flags, machine_rank=step.node_rank, port=port)
