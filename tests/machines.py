"""Plans on a machine of which everything is known, and nothing is wrong until a test changes it."""

from dataclasses import replace

from grpo_launch.facts.machine import Builds, Driver, Host, Toolchain
from grpo_launch.units import GIB
from tests.builders import NEWEST
from tests.planning import make_facts, plan_of, problems

PACKAGES = {**NEWEST, "datasets": "5.2.0"}
HOST = Host(
    1000 * GIB, 64 * GIB, 10_000 * GIB, listening_ports=frozenset(), toolchain=Toolchain("c++", "nvcc", (13, 0))
)
SOUND = {
    "host": HOST,
    "packages": PACKAGES,
    "packages_are_complete": True,
    "driver": Driver("580.65.06", (13, 0)),
    "builds": Builds("cuda", (13, 0)),
}


def facts_on(gpus="1xH100", model="qwen3-0.6b", **fields):
    """`gpus` is as for --gpus, or the GPUs themselves."""
    facts = make_facts(model, gpus) if isinstance(gpus, str) else make_facts(model)
    chosen = facts.machine.gpus if isinstance(gpus, str) else gpus
    return replace(facts, machine=replace(facts.machine, gpus=chosen, **{**SOUND, **fields}))


def with_host(gpus="1xH100", model="qwen3-0.6b", **fields):
    return facts_on(gpus, model, host=replace(HOST, **fields))


def found(code, facts, stack=None, **keys):
    """The error or warning of that code for the recipe as written, or None."""
    return problems(plan_of(facts, stack, fix="none", **keys)).get(code)


def skipped(facts, **keys):
    return {each.check for each in plan_of(facts, fix="none", **keys).skipped}
