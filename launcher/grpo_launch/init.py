"""From a model and a dataset to the plan of a new recipe."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from grpo_launch.config.job import Job
from grpo_launch.config.request import Request
from grpo_launch.errors import InputError
from grpo_launch.facts import Facts
from grpo_launch.gather import USUAL_MOST_GPUS, Target, gather_job, gather_machine, with_models, with_text
from grpo_launch.planner.layout import fastest_layout
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.planner.starting_points import with_defaults


@dataclass(frozen=True)
class NewRecipe:
    given: Job
    plan: Plan  # as a launch would make it
    has_layout: bool  # if not, the plan says why


def plan_new_recipe(request: Request, target: Target, progress: Callable[[int], None] | None = None) -> NewRecipe:
    given = gather_job(request, target)
    job = with_defaults(given, {"output_dir": _output_dir(given), **_machines(target)})
    facts = _facts(job, target, progress)
    if facts.model is None:
        raise InputError("the model is not known, so nothing can be sized", help="Name a model that GRPO can train.")
    layout = fastest_layout(job, facts)
    if layout.verdict is Verdict.REFUSED:
        return NewRecipe(given, layout, has_layout=False)
    # The reward and the engine were not known when the facts were read.
    return NewRecipe(given, make_plan(layout.job, _facts(layout.job, target, progress), fix="none"), has_layout=True)


def _facts(job: Job, target: Target, progress: Callable[[int], None] | None) -> Facts:
    return with_text(with_models(gather_machine(job, target), job), job, progress)


def _output_dir(job: Job) -> str:
    name = re.split(r"[/\\]", str(job.written("model_name_or_path")).rstrip("/\\"))[-1]
    return f"outputs/{name}-grpo"


def _machines(target: Target) -> dict[str, int]:
    """`--gpus 32xH100` means four machines."""
    described = target.described() if target.gpus else None
    count, remainder = divmod(len(described.gpus) if described else 0, USUAL_MOST_GPUS)
    return {"launch.num_machines": count} if count > 1 and not remainder else {}
