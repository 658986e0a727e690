"""The plan for what a script hands to `GRPOTrainer`, by the same planner as before the launch."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_launch.checks import config_rules, ignored_keys, keys, values
from grpo_launch.checks.registry import kinds_in
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Machine
from grpo_launch.findings import Premise, Skipped
from grpo_launch.planner.circumstances import Circumstances
from grpo_launch.planner.plan import Plan
from grpo_launch.planner.planning import make_plan
from grpo_launch.probe.gather import installed_stack, server_is_there
from grpo_launch.probe.host import this_host
from grpo_launch.probe.live.arguments import TrainerArguments
from grpo_launch.probe.live.facts import with_live_objects
from grpo_launch.probe.live.job import config_keys, live_job, live_sharding
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.inherited import Inherited
from grpo_launch.recipe.job import Job
from grpo_launch.run.door import DoorRequest

# How keys are spelt and typed no longer matters once TRL has built a config from them.
_SETTLED_BY_THE_CONFIG = (keys, values, ignored_keys, config_rules)
_DOUBTS_ABOUT_A_FORK = dict.fromkeys((Premise.SETTINGS, Premise.DATA), "the trainer does not run TRL's constructor")


def plan_at_the_door(given: TrainerArguments, request: DoorRequest, *, is_a_fork: bool = False) -> Plan:
    ranks = request.ranks or given.args.world_size
    num_machines = (
        request.num_machines if request.ranks else max(1, ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    )
    inherited = Inherited(live_sharding(given.args) or request.sharding, ranks, num_machines)
    job = live_job(given, installed_stack(), request.launch, inherited)
    doubts = {**job.script.doubts, **(_DOUBTS_ABOUT_A_FORK if is_a_fork else {})}
    job = replace(job, script=replace(job.script, words=request.script_words, doubts=doubts))

    facts = Facts(_machine(job, request), overrun=request.overrun)
    if not request.server_gpus:
        facts = replace(facts, server_answers=server_is_there(job, facts.machine))
    with _random_state_kept():
        processing_class = given.processing_class or _default_processing_class(given)
        if processing_class is None:
            facts = replace(facts, skipped=(Skipped("tokenizer", "it could not be loaded ahead of the trainer"),))
        facts = with_live_objects(facts, job, given, processing_class)

    # Only the config can still be changed: the model is loaded, and the ranks and any server are running.
    locked_keys = {"launch", "env", *job.keys} - set(config_keys(given.args)) | {"model_init_kwargs"}
    settled_codes = frozenset(kind.code for module in _SETTLED_BY_THE_CONFIG for kind in kinds_in(module))
    circumstances = Circumstances(locked_keys=frozenset(locked_keys), settled_codes=settled_codes)
    return make_plan(job, facts, fix=request.fix, ignore=request.ignored_codes, circumstances=circumstances)


def _machine(job: Job, request: DoorRequest) -> Machine:
    """With just the GPUs that the run has, so that the planner cannot hand out others."""
    machine = request.machine
    engine_takes_a_visible_gpu = job.engine is not None and job.engine.mode is EngineMode.RANK_ZERO
    gpus = machine.gpus if engine_takes_a_visible_gpu else machine.gpus[: job.ranks_per_machine] + request.server_gpus
    host = machine.host
    if machine.is_here and job.settings.output_dir:
        now = this_host(Path(job.settings.output_dir))
        host = replace(host, disk_free_bytes=now.disk_free_bytes, output_problem=now.output_problem)
    return replace(machine, gpus=gpus, host=host)


def _default_processing_class(given: TrainerArguments) -> Any:
    from transformers import AutoTokenizer

    with suppress(Exception):  # TRL is about to try the same, and its error is the one to show
        revision = given.loading_arguments.get("revision")
        return AutoTokenizer.from_pretrained(given.model_name, revision=revision, trust_remote_code=False)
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
