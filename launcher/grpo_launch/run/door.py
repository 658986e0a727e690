"""What the launcher and the ranks tell each other about the trainer's door, through the attempt's folder."""

from dataclasses import field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo_launch.facts import Overrun
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.frozen import frozen
from grpo_launch.planner.circumstances import Footprint
from grpo_launch.planner.plan import Fix, Plan
from grpo_launch.recipe.sharding import Sharding
from grpo_launch.worker.environment import DOOR_REQUEST_NAME

DOOR_NAME = "door.json"

_STILL_APPLIES = ("margin_gib", "reserve_gib", "server")


@frozen
class DoorRequest:
    machine: Machine  # as it was before the run, with the GPUs that the trainer's command sees, in that order
    launch: dict[str, Any]
    fix: Fix
    ignored_codes: tuple[str, ...]
    server_gpus: tuple[Gpu, ...] = ()  # of a server that the launcher started
    shown_codes: tuple[str, ...] = ()  # findings that the user has already seen
    has_shown_a_budget: bool = False
    script_words: tuple[str, ...] = ()  # the script and its arguments, for advice on a new launch
    overrun: Overrun | None = None
    # Only where one process stands for all the ranks:
    ranks: int | None = None
    num_machines: int = 1
    sharding: Sharding | None = None

    def as_json(self) -> str:
        return TypeAdapter(DoorRequest).dump_json(self, indent=2).decode() + "\n"


def needs_the_door(plan: Plan) -> bool:
    """TRL's own script holds no surprise, unless its data could not be read."""
    return not plan.job.script.is_trls_own or plan.facts.text.longest_prompt_tokens is None


def door_request(plan: Plan, visible_gpus: tuple[Gpu, ...], starts_server: bool) -> DoorRequest:
    machine = plan.facts.machine
    host = replace(machine.host, listening_ports=None)  # by then the run itself holds its ports
    return DoorRequest(
        machine=replace(machine, gpus=visible_gpus, host=host),
        server_gpus=plan.placement.engine_gpus if starts_server else (),
        launch=plan.job.launch.model_dump(include=set(_STILL_APPLIES), exclude_none=True),
        fix=plan.fix,
        ignored_codes=tuple(sorted(plan.ignored_codes)),
        shown_codes=tuple(finding.code for finding in plan.findings),
        has_shown_a_budget=plan.budget is not None,
        script_words=plan.job.script_words,
        overrun=plan.facts.overrun,
    )


def read_request(folder: Path) -> DoorRequest:
    return TypeAdapter(DoorRequest).validate_json((folder / DOOR_REQUEST_NAME).read_bytes())


@frozen
class DoorAnswer:
    verdict: str
    plan: dict[str, Any] = field(default_factory=dict)  # the JSON of the contract
    footprint: Footprint | None = None

    def as_json(self) -> str:
        return TypeAdapter(DoorAnswer).dump_json(self, indent=2).decode() + "\n"


def read_answer(folder: Path) -> DoorAnswer | None:
    """None if no rank came to the door."""
    try:
        return TypeAdapter(DoorAnswer).validate_json((folder / DOOR_NAME).read_bytes())
    except (OSError, ValueError):
        return None
