"""Plans for tests, from values in memory or from files through the real command."""

import json
import subprocess
import sys
from dataclasses import replace

import yaml

from grpo_launch.facts import Facts
from grpo_launch.facts.text import Text
from grpo_launch.findings import Severity
from grpo_launch.planner.planning import make_plan
from grpo_launch.system.machine import described_machine
from grpo_launch.units import GIB
from grpo_launch.upstream.compatibility import resolve_stack
from tests.builders import make_job, make_recipe
from tests.model_configs import make_model, write_model


def make_facts(model="qwen3-0.6b", gpus="1xH100", prompt_tokens=100, free_gib=None, **fields):
    """`free_gib` maps a GPU's index to what is free on it."""
    machine = described_machine(gpus)
    free = {index: int(size * GIB) for index, size in (free_gib or {}).items()}
    with_free = tuple(replace(gpu, free_bytes=free.get(gpu.index, gpu.free_bytes)) for gpu in machine.gpus)
    return Facts(replace(machine, gpus=with_free), make_model(model), text=Text(prompt_tokens, prompt_tokens), **fields)


def stack_of(**versions):
    """As `--stack` gives it: what is not named goes with what is."""
    return resolve_stack(versions)


def plan_of(facts=None, stack=None, *, fix="safe", ignore=(), **keys):
    return make_plan(make_job(stack, **keys), facts or make_facts(), fix=fix, ignore=ignore)


def problems(plan):
    """The errors and warnings, by code."""
    return {finding.code: finding for finding in plan.findings if finding.severity is not Severity.NOTE}


def corrections(plan):
    return {correction.key: correction.after for correction in plan.corrections}


def write_project(folder, model="qwen3-0.6b", **keys):
    """A recipe beside a model folder that holds only its config."""
    write_model(folder / "model", model)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(make_recipe(**keys), sort_keys=False))


def run_cli(folder, *arguments, **options):
    command = [sys.executable, "-m", "grpo_launch", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(folder, *arguments, status=0):
    done = run_cli(folder, "--json", *arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)
