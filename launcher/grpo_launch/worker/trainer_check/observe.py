"""What a script hands to its trainer, as values that the planner can work on."""

import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.estimate.memory.engine.choice import USE_V1_VARIABLE
from grpo_launch.facts import Facts
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Dependency, Skipped
from grpo_launch.gather import installed_stack, server_is_there
from grpo_launch.protocol.environment import LAST, RESUME_VARIABLE
from grpo_launch.run.trainer_check import CheckRequest, Observed, stated_versions
from grpo_launch.system.checkpoint_files import last_complete, read_checkpoint
from grpo_launch.system.host import this_host
from grpo_launch.upstream.compatibility import resolve_stack
from grpo_launch.upstream.releases import Stack
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.facts import with_live_objects
from grpo_launch.worker.trainer_check.job import config_keys, live_job, live_sharding
from grpo_launch.worker.trainer_check.tools import LiveTools

_LOCAL_RANKS_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")  # torchrun, deepspeed, mpirun


def observe(
    given: TrainerArguments, request: CheckRequest, overrides: Mapping[Dependency, str], *, may_reset: bool = False
) -> Observed:
    """`overrides` are those that the trainer's class gives rise to. `may_reset`: environments may be started."""
    installed = installed_stack()
    stack = resolve_stack(request.versions) if request.versions else installed
    live_tools = LiveTools(given, stack, may_reset=may_reset)
    job = live_job(
        given,
        stack,
        request.launch,
        _how_it_was_started(given.args, request, installed),
        overrides,
        live_tools.rollouts,
    )

    facts = Facts(_machine(job, request), overrun=request.overrun, trials=request.trials)
    if ordered := os.environ.get(RESUME_VARIABLE):
        facts = replace(facts, checkpoint=_checkpoint(ordered, given.args))
    if stack.label("trl") != installed.label("trl"):
        reason = f"the script built its config on {installed.label('trl')}, whose defaults stand"
        facts = replace(facts, skipped=(Skipped(f"the defaults of {stack.label('trl')}", reason),))
    if not request.server_gpus:
        facts = replace(facts, server_answers=server_is_there(job, facts.machine))
    with _random_state_kept():
        processing_class = given.processing_class or _default_processing_class(given)
        if processing_class is None:
            unread = Skipped("tokenizer", "it could not be loaded ahead of the trainer")
            facts = replace(facts, skipped=(*facts.skipped, unread))
        facts = with_live_objects(facts, job, given, processing_class, live_tools)
    facts = replace(facts, text=replace(facts.text, implied_prompt_tokens=request.implied_prompt_tokens))

    # Only the config can still be changed: the model is loaded, and the ranks and any server are running.
    locked_keys = {"launch", "env", *job.keys} - set(config_keys(given.args)) | {"model_init_kwargs"}
    return Observed(job.recipe, stated_versions(stack), job.script, job.launcher_config, facts, frozenset(locked_keys))


def _checkpoint(ordered: str, config: Any) -> Checkpoint | None:
    if ordered == LAST:  # before the launch, its output folder was not known
        return last_complete(Path(config.output_dir), several_machines=config.save_on_each_node)
    return read_checkpoint(Path(ordered), config.save_on_each_node)


def _how_it_was_started(config: Any, request: CheckRequest, installed: Stack) -> LauncherConfig:
    ranks, num_machines = request.ranks or config.world_size, request.num_machines
    local_ranks = next(filter(None, map(os.environ.get, _LOCAL_RANKS_VARIABLES)), None)
    if local_ranks and not request.ranks:
        num_machines = max(1, ranks // int(local_ranks))
    chosen = live_sharding(config, installed)
    sharding = chosen or (request.sharding if request.ranks else None)
    is_set_in_code = bool(config.deepspeed or config.fsdp) and chosen and chosen.strategy != request.sharding.strategy
    return LauncherConfig(sharding, ranks, num_machines, typed_line="" if is_set_in_code else request.typed_line)


def _machine(job: Job, request: CheckRequest) -> Machine:
    """With just the GPUs that the run has, so that the planner cannot hand out others."""
    machine, visible = request.machine, _visible_gpus(request, job.ranks_per_machine)
    engine_takes_a_visible_gpu = job.engine_mode is EngineMode.RANK_ZERO
    gpus = visible if engine_takes_a_visible_gpu else visible[: job.ranks_per_machine] + request.server_gpus
    host = machine.host
    if machine.is_here and job.settings.output_dir:
        now = this_host(Path(job.settings.output_dir))
        host = replace(host, disk_free_bytes=now.disk_free_bytes, output_problem=now.output_problem)
    # The recipe's `env:`, or the script itself, may have chosen vLLM's engine.
    chosen = {USE_V1_VARIABLE: os.environ[USE_V1_VARIABLE]} if USE_V1_VARIABLE in os.environ else {}
    return replace(machine, gpus=gpus, host=host, env={**machine.env, **chosen})


def _visible_gpus(request: CheckRequest, ranks: int) -> tuple[Gpu, ...]:
    """A shell script, or the training script itself, may have chosen others than the launcher did."""
    known = {name: gpu for gpu in request.machine.gpus for name in (str(gpu.index), gpu.uuid)}
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    shows_every_rank = len(names) >= ranks  # some launchers show each rank only its own
    if request.machine.is_here and shows_every_rank and all(name in known for name in names):
        return tuple(known[name] for name in names)
    return request.trainer_gpus or tuple(gpu for gpu in request.machine.gpus if gpu.index not in request.withheld_gpus)


def _default_processing_class(given: TrainerArguments) -> Any:
    from transformers import AutoProcessor, AutoTokenizer  # the launcher imports this module too

    revision = given.loading_arguments.get("revision")
    for loader in (AutoProcessor, AutoTokenizer):
        with suppress(Exception):  # TRL is about to try the same, and its error is the one to show
            return loader.from_pretrained(given.model_name, revision=revision, trust_remote_code=False)
    return None


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A dataset may draw random numbers as it is read, and the run must draw the same ones as it would without us."""
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
