"""From the user's request to the job and the facts about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.read import read_job
from grpo_launch.config.request import Request
from grpo_launch.config.server import server_is_local, server_url
from grpo_launch.config.slurm import Step, in_step
from grpo_launch.errors import InputError
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Machine
from grpo_launch.facts.model import Model
from grpo_launch.findings import Dependency, Skipped
from grpo_launch.log import log
from grpo_launch.models import probe_model
from grpo_launch.script import examine_script
from grpo_launch.system.gpu_catalog import estimated_totals
from grpo_launch.system.machine import described_machine, read_machine_file, this_machine
from grpo_launch.system.output_folder import checkpoint_to_resume, output_folder_of
from grpo_launch.system.packages import installed_versions
from grpo_launch.system.server import answers, is_starting
from grpo_launch.units import gib
from grpo_launch.upstream.compatibility import PACKAGES, resolve_stack
from grpo_launch.upstream.releases import Stack

USUAL_MOST_GPUS = 8  # in one machine


@dataclass(frozen=True)
class Target:
    """The hardware and releases to plan for. What is not named is this machine's."""

    gpus: str | None = None
    machine_file: str | Path | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    is_dry_run: bool = True
    step: Step | None = None  # the Slurm step whose nodes are the job's machines

    def described(self) -> Machine | None:
        if self.machine_file is not None:
            return read_machine_file(self.machine_file)
        return None if self.gpus is None else described_machine(self.gpus)


def gather_job(request: Request, target: Target) -> Job:
    described = target.described()
    named = target.versions or _of_the_stack(described.packages if described else {})
    stack = resolve_stack(named) if named else installed_stack()
    job = read_job(request, stack, partial(examine_script, stack=stack, installed=not named))
    origin = "named" if named else "installed"
    for package in stack.versions:
        log.debug("%s: %s", stack.label(package), origin if package in stack.stated else "assumed")
    for key, place in {**job.launcher_config.places, **job.places}.items():
        log.debug("%s: read from %s", key, place)
    log.debug("script: %s, which may override %s", job.script.target, [*job.script.overrides.values()] or "nothing")
    return in_step(job, target.step) if target.step else job


def installed_stack() -> Stack:
    packages = _of_the_stack(installed_versions(PACKAGES))
    if "trl" not in packages:  # then `datasets` came with the launcher, and says nothing of which TRL will run
        packages.pop("datasets", None)
    return resolve_stack(packages)


def server_is_there(job: Job, machine: Machine) -> bool:
    """Whether the user runs a server at the recipe's address on this machine. It may still be loading its model."""
    is_wanted = job.engine_mode is EngineMode.SERVER and job.launch.server is None
    if not (is_wanted and machine.is_here and server_is_local(job)):
        return False
    return answers(server_url(job)) or is_starting(server_url(job))


def gather_machine(job: Job, target: Target) -> Facts:
    """What can change from one moment to the next, and so is read again before each attempt."""
    output_dir = Path(job.settings.output_dir) if job.settings.output_dir else None
    machine = target.described() or this_machine(output_dir, dry_run=target.is_dry_run)
    machine = _one_of_several(machine, job) if target.gpus else machine
    origin = target.machine_file or ("--gpus" if target.gpus else "NVML")
    for gpu in machine.gpus:
        log.debug("GPU %d: %s with %s free, from %s", gpu.index, gpu.name, gib(gpu.free_bytes), origin)
    return Facts(
        machine,
        checkpoint=checkpoint_to_resume(job),
        output_folder=output_folder_of(job) if machine.is_here else None,
        server_answers=server_is_there(job, machine),
        skipped=() if machine.is_here else tuple(estimated_totals(machine.gpus)),
    )


def with_models(facts: Facts, job: Job) -> Facts:
    if job.script.other_trainer:  # without a model there is no budget, which would be another trainer's
        return facts
    revision = (job.settings.model_init_kwargs or {}).get("revision") or job.settings.model_revision
    policy, skipped = _model(job, "model_name_or_path", revision)
    reward, reward_skipped = _model(job, "reward_model_name_or_path", None)
    for model in filter(None, (policy, reward)):
        log.debug("model: %s is a %s of %d parameters", model.name, model.architecture, model.parameters)
    return replace(
        facts,
        model=policy,
        reward_models=(reward,) if reward else (),
        skipped=(*facts.skipped, *skipped, *reward_skipped),
    )


def with_text(facts: Facts, job: Job, progress: Callable[[int], None] | None = None) -> Facts:
    if job.script.other_trainer:
        return facts
    from grpo_launch.data import probe_text  # a refusal that needs no data does not wait for its readers

    text, skipped = probe_text(job, is_here=facts.machine.is_here, progress=progress)
    for split in text.data.splits if text.data else ():
        longest = max(split.prompts_by_tokens, default="an unknown number of")
        log.debug("data: %d rows of %s were read; the longest has %s tokens", split.rows, split.name, longest)
    return replace(facts, text=text, skipped=(*facts.skipped, *skipped))


def _one_of_several(machine: Machine, job: Job) -> Machine:
    """`--gpus` describes each machine, but 16xH100 on two surely means eight in each, unless the ranks need more."""
    share, remainder = divmod(len(machine.gpus), job.num_machines)
    is_the_total = len(machine.gpus) > USUAL_MOST_GPUS and not remainder and job.ranks_per_machine <= share
    return replace(machine, gpus=machine.gpus[:share]) if is_the_total else machine


def _model(job: Job, key: str, revision: str | None) -> tuple[Model | None, list[Skipped]]:
    name = job.value(key)
    if not name:
        return None, []
    try:
        return probe_model(str(name), revision, key=key, token=job.launcher_config.secret_env.get("HF_TOKEN")), []
    except InputError as error:
        if key in job.script.assigns or job.script.overrides.keys() & {Dependency.MODEL, Dependency.SETTINGS}:
            return None, [Skipped(key, error.finding.message)]
        error.finding = replace(error.finding, place=error.finding.place or job.places.get(key))
        raise


def _of_the_stack(packages: Mapping[str, str]) -> dict[str, str]:
    return {name: version for name, version in packages.items() if name in PACKAGES}
