"""Where the machines of a job find each other, in the terms of accelerate and of torchrun."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from grpo_launch.config.flags import flag_for, last_flag
from grpo_launch.config.job import Job
from grpo_launch.config.launchers import Launcher

# Sources: torch's distributed/run.py and distributed/elastic/rendezvous/.
_DEFAULT_PORT = 29500
_DEFAULT_C10D_PORT = 29400  # torchrun's; accelerate always names a port
_DEFAULT_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class FlagNames:
    machines: str
    rank: str
    host: str
    port: str


FLAG_NAMES = {
    Launcher.ACCELERATE: FlagNames("num_machines", "machine_rank", "main_process_ip", "main_process_port"),
    Launcher.TORCHRUN: FlagNames("nnodes", "node_rank", "master_addr", "master_port"),
}


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    is_static: bool = True  # machine 0 hosts it; under c10d, whichever machine has the address does
    timeout_seconds: int = _DEFAULT_TIMEOUT_SECONDS

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def why_no_rendezvous(job: Job) -> str | None:
    """The launchers can only meet if there is one on each of a fixed number of machines."""
    launcher = job.launcher
    if launcher not in FLAG_NAMES:
        return "only accelerate and torchrun are known to be started once on each machine"
    if job.sharding.deepspeed and _deepspeeds_launcher(job) != "standard":
        return "DeepSpeed starts the other machines itself"
    if len(set((flag_value(job, "nnodes") or "").split(":"))) > 1:
        return "the number of machines is elastic"
    if backend_of(job) not in ("static", "c10d"):
        return f"the rendezvous is {backend_of(job)}'s"
    if launcher is Launcher.TORCHRUN and rendezvous_of(job) is None:
        return "torchrun's flags name no address"
    return None


def rendezvous_of(job: Job) -> Rendezvous | None:
    is_static = backend_of(job) == "static"
    port = _DEFAULT_PORT
    if job.launcher is Launcher.ACCELERATE:
        host = flag_value(job, "main_process_ip") or job.launcher_config.accelerate.get("main_process_ip")
    elif endpoint := flag_value(job, "rdzv_endpoint"):
        host = endpoint.removesuffix(f":{job.launcher_config.port}")
        port = _DEFAULT_PORT if is_static else _DEFAULT_C10D_PORT
    else:
        host = flag_value(job, "master_addr") if is_static else None
    if not host:
        return None
    timeout = _options(job).get("timeout" if is_static else "join_timeout", "")
    seconds = int(timeout) if timeout.isdecimal() and len(timeout) < 8 else _DEFAULT_TIMEOUT_SECONDS
    return Rendezvous(str(host).strip("[]"), job.launcher_config.port or port, is_static, seconds)


def as_machine(job: Job, rank: int) -> Job:
    """The job as this machine starts it. Machine 0 is the one that has the rendezvous address."""
    flags: dict[str, Any] = {FLAG_NAMES[job.launcher].rank: rank}
    if backend_of(job) == "c10d":
        # Left to itself, c10d guesses its host from names, and accelerate finds machine 0's port taken by the winner.
        options = {"is_host": str(int(rank == 0)), **_options(job)}
        flags["rdzv_conf"] = ",".join(f"{name}={value}" for name, value in options.items())
    return with_flags(job, flags, machine_rank=rank)


def with_flags(job: Job, flags: Mapping[str, Any], **launcher_config: Any) -> Job:
    """With these flags for its launcher, and with what they mean."""
    command = job.launcher_config.command
    kept = (flag for flag in command.flags if flag.name not in flags)
    command = replace(command, flags=(*kept, *(flag_for(name, value) for name, value in flags.items())))
    return replace(job, launcher_config=replace(job.launcher_config, command=command, **launcher_config))


def flag_value(job: Job, name: str) -> str | None:
    flag = last_flag(job.launcher_config.command.flags, name)
    return flag.value if flag else None


def backend_of(job: Job) -> str:
    """accelerate never takes it from its file, since the flag has a default."""
    return flag_value(job, "rdzv_backend") or "static"


def _options(job: Job) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in (flag_value(job, "rdzv_conf") or "").split(",") if pair.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}


def _deepspeeds_launcher(job: Job) -> str:
    if job.launcher is not Launcher.ACCELERATE:
        return "standard"
    name = "deepspeed_multinode_launcher"
    written = flag_value(job, name) or (job.launcher_config.accelerate.get("deepspeed_config") or {}).get(name)
    return str(written or ("pdsh" if "deepspeed_hostfile" in job.launcher_config.places else "standard"))
