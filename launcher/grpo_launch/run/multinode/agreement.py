"""One recipe for all the machines of a job.

Each machine plans alone, and reports the GPUs that it would use. All then plan again for the same tightest machine,
check the result against their own, and compare digests. Nothing that another machine says goes into a recipe.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, Field

from grpo_launch.checks.devices import GPU_LEFT_OUT
from grpo_launch.checks.machines import OTHER_MACHINES
from grpo_launch.config.rendezvous import as_machine
from grpo_launch.errors import ExitStatus
from grpo_launch.facts.checkpoint import RESUME_KEY
from grpo_launch.facts.machine import Gpu, Machine, MajorMinor
from grpo_launch.findings import Finding, Rule, Severity, gravest_first
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.run.multinode.link import Text
from grpo_launch.run.multinode.node_group import NodeGroup
from grpo_launch.run.trainer_check import needs_trainer_check
from grpo_launch.secrets import is_secret_key
from grpo_launch.units import GIB, gib, plural

MACHINES_DISAGREE = Rule(
    "machines-disagree",
    Severity.ERROR,
    cause="The machines of one job would run different recipes or releases, or resume from different steps. The ranks "
    "would hang, or train something that none of them was given.",
    fix="Give every machine the same recipe, flags, packages, data and checkpoints.",
)
TIGHTEST_MACHINE = Rule(
    "tightest-machine",
    Severity.NOTE,
    cause="All machines run one recipe, so it is made for the GPU with the least free memory among them.",
    fix="Free that GPU, or leave its machine out, to make use of the room on the others.",
)

# These may differ between the machines without changing what is learned.
_EACH_MACHINES_OWN = ("output_dir", "logging_dir", "run_name", "env", "launch.config_file", RESUME_KEY)
_WORTH_A_NOTE_BYTES = GIB

Size = Annotated[int, Field(ge=0, lt=2**60)]


class GpuModel(BaseModel):
    index: int
    name: Text
    total_bytes: Annotated[Size, Field(gt=0)]
    free_bytes: Size
    compute_capability: MajorMinor | None


class Offer(BaseModel):
    gpus: list[GpuModel]  # those that it would use if it had the choice, the freest first
    busy_gpus: int
    memory_bytes: Size | None


class Digests(BaseModel):
    by_name: dict[Text, str]


class Agreement:
    def __init__(self, own: Plan, nodes: NodeGroup) -> None:
        """Exchanges offers. The caller then plans for `tightest_machine`, if there is one, and has that confirmed."""
        self._nodes, self._machine, self._ranks_are_open = nodes, own.facts.machine, own.written.stated_ranks is None
        gpus = sorted(own.placement.visible_gpus, key=lambda gpu: -gpu.free_bytes)
        offer = Offer(
            gpus=[GpuModel.model_validate(gpu, from_attributes=True) for gpu in gpus],
            busy_gpus=len(own.placement.busy_gpus),
            memory_bytes=self._machine.host.memory_bytes,
        )
        self._offers = offers = dict(zip(nodes.names, nodes.exchange(offer), strict=True))
        fewest = min((len(each.gpus) for each in offers.values() if each.gpus), default=0)
        self._count = count = fewest if self._ranks_are_open else len(gpus)
        fullest = [(name, each.gpus[:count][-1]) for name, each in offers.items() if each.gpus[:count]]
        self._tightest = min(fullest, key=lambda pair: pair[1].free_bytes, default=None)
        tightest = _as_the_tightest(self._machine, gpus[:count], self._tightest[1] if self._tightest else None, offers)
        # A machine that lacks GPUs for the stated ranks refuses by itself, with its own message.
        self.tightest_machine = None if own.placement.missing_gpus else tightest

    def confirm(self, plan: Plan) -> Plan:
        """The job's plan. If that is refused here, the others are told why."""
        nodes = self._nodes
        if self.tightest_machine:
            plan = _with(_checked_here(plan, self._machine), list(self._remarks(plan)))
        if self.tightest_machine and plan.verdict is not Verdict.REFUSED:
            digests = nodes.exchange(Digests(by_name={name: _digest(value) for name, value in _shared(plan).items()}))
            plan = _with(plan, list(_disagreement(plan, dict(zip(nodes.names, digests, strict=True)))))
        if refusal := next((finding for finding in plan.findings if finding.blocks), None):
            nodes.leave(ExitStatus.REFUSED, f"{refusal.message} [{refusal.code}]")
        skipped = tuple(each for each in plan.skipped if each.check != OTHER_MACHINES)
        return replace(plan, job=as_machine(plan.job, nodes.rank), skipped=skipped)

    def _remarks(self, plan: Plan) -> Iterator[Finding]:
        if self._ranks_are_open:
            yield from _fewer_ranks(plan, self._offers, self._count)
        if self._tightest:
            name, gpu = self._tightest
            most_bytes = max(each.free_bytes for offer in self._offers.values() for each in offer.gpus[: self._count])
            if most_bytes - gpu.free_bytes > _WORTH_A_NOTE_BYTES:
                message = f"every GPU is planned as GPU {gpu.index} of {name}, which has {gib(gpu.free_bytes)} free"
                yield TIGHTEST_MACHINE.found(message)


def _as_the_tightest(
    machine: Machine, gpus: Sequence[Gpu], fullest: GpuModel | None, offers: Mapping[str, Offer]
) -> Machine:
    """Its own GPUs, all with the same figures: then no order or tie can make two machines' plans differ."""
    figures = fullest.model_dump(exclude={"index"}) if fullest else {}
    memory_bytes = min((each.memory_bytes for each in offers.values() if each.memory_bytes), default=None)
    return replace(
        machine,
        gpus=tuple(replace(gpu, **figures) for gpu in machine.gpus if gpu in gpus),
        host=replace(machine.host, memory_bytes=memory_bytes),
    )


def _checked_here(plan: Plan, machine: Machine) -> Plan:
    """vLLM's share is of a GPU's total, so what fits the fullest GPU need not fit a GPU of another size.

    The budget becomes that of the real GPUs. The placement keeps the tightest figures, for the trainer check.
    """
    if plan.verdict is Verdict.REFUSED:
        return plan
    used = {gpu.index for gpu in plan.placement.visible_gpus}
    facts = replace(plan.facts, machine=replace(machine, gpus=tuple(gpu for gpu in machine.gpus if gpu.index in used)))
    here = make_plan(plan.job, facts, fix="none", ignore=plan.ignored_codes)
    known = {finding.code for finding in plan.findings if not finding.fixed_by}
    news = [finding for finding in here.findings if finding.blocks or finding.code not in known]
    return _with(replace(plan, budget=here.budget), news)


def _fewer_ranks(plan: Plan, offers: Mapping[str, Offer], count: int) -> Iterator[Finding]:
    fewest = next((name for name, each in offers.items() if len(each.gpus) == count), None)
    if fewest and any(len(each.gpus) > count or each.busy_gpus for each in offers.values()):
        yield GPU_LEFT_OUT.found(
            f"{fewest} has {plural(count, 'usable GPU')}, and every machine uses as many. With "
            f"{plural(plan.job.ranks, 'rank')}, a step has {plan.job.batch.completions_per_step:,} completions",
            keys=["launch.num_processes"],
        )


def _shared(plan: Plan) -> dict[str, Any]:
    """What must be the same everywhere, by the name that the user knows it by."""
    job, checkpoint = plan.job, plan.facts.checkpoint
    keys = {name: job.value(name) if name in job.keys else value for name, value in job.recipe.items()}
    keys |= {f"launch.{name}": value for name, value in (keys.pop("launch", None) or {}).items()}
    keys.pop("launch.num_machines", None)  # the rendezvous has compared it, wherever it was written
    return {
        **{
            name: value
            for name, value in keys.items()
            if not (name in _EACH_MACHINES_OWN or is_secret_key(name, value))
        },
        **{f"the release of {name}": str(version) for name, version in job.stack.versions.items()},
        "the strategy": (job.sharding.strategy.value, job.sharding.offload),
        "the step to resume from": checkpoint.step if checkpoint else None,
        "whether the data can be read": needs_trainer_check(plan),  # ranks wait for each other at the trainer check
    }


def _digest(value: Any) -> str:
    if isinstance(value, str) and value.startswith("/"):  # each machine may keep its copy in another place
        value = PurePath(value).name
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:12]


def _disagreement(plan: Plan, digests: Mapping[str, Digests]) -> Iterator[Finding]:
    (first_name, first), *others = digests.items()
    for name, other in others:
        if differing := sorted({key for key, _ in first.by_name.items() ^ other.by_name.items()}):
            yield MACHINES_DISAGREE.found(
                f"{name} differs from {first_name} in {', '.join(differing)}",
                keys=[key for key in differing if key in plan.job.places],
                place=next(filter(None, map(plan.job.places.get, differing)), None),
                severity=Severity.WARNING if MACHINES_DISAGREE.code in plan.ignored_codes else None,
            )
            return


def _with(plan: Plan, findings: Sequence[Finding]) -> Plan:
    return replace(plan, findings=tuple(gravest_first([*plan.findings, *findings])))
