"""From a command line to a job and its commands, with files in the working directory."""

import json
import shlex
from pathlib import Path

import yaml

from grpo_launch.cli.arguments import parse_arguments
from grpo_launch.config.read import read_job
from grpo_launch.facts import Facts
from grpo_launch.findings import Change
from grpo_launch.planner.devices import default_ranks, place
from grpo_launch.planner.plan import Plan
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Ports
from grpo_launch.script import examine_script
from tests.builders import make_machine, make_recipe, make_stack

PORTS = Ports(rendezvous=20001, server=20002, weight_sync=20003)

SCRIPT = """
from dataclasses import dataclass
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser

@dataclass
class Arguments(ScriptArguments):
    reward_funcs: list[str] | None = None
    judge_api_key: str | None = None

arguments, config, model = TrlParser((Arguments, GRPOConfig, ModelConfig)).parse_args_and_config()
data = load_dataset(arguments.dataset_name)
GRPOTrainer(model=model.model_name_or_path, args=config, train_dataset=data["train"]).train()
"""


def enter_project(folder, monkeypatch):
    """A working directory with r.yaml and train.py, and no default accelerate file."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HOME", str(folder / "hf"))
    write("r.yaml", make_recipe())
    write("train.py", SCRIPT)


def write(name, content):
    if not isinstance(content, str):
        content = json.dumps(content, indent=1) if name.endswith(".json") else yaml.safe_dump(content, sort_keys=False)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)


def write_accelerate(name="a.yaml", **keys):
    write(name, {"distributed_type": "DEEPSPEED", "num_processes": 2, **keys})


def read_request(request, **versions):
    stack = make_stack(**versions)
    return read_job(request, stack, lambda script: examine_script(script, stack, installed=False))


def read(line, **versions):
    return read_request(parse_arguments(shlex.split(line)).request, **versions)


def plan_of(written, sets=None, removes=(), machine=None, findings=()):
    """The plan that makes these corrections and no others."""
    facts = Facts(machine or make_machine(4))
    job = written.changed(Change("corrected", sets or {}, removes))
    job = job.changed(Change("ranks", {"launch.num_processes": job.stated_ranks or default_ranks(job, facts)}))
    return Plan(written, job, facts, place(job, facts), None, findings, (), (), "safe", frozenset())


def invoke(job, **corrections):
    return invocation_for(plan_of(job, **corrections), Path("run"), PORTS)


def trainer_line(invocation):
    return shlex.join(invocation.commands[-1].argv).replace(str(invocation.folder), "run")


def file_of(invocation, name):
    return (json.loads if name.endswith(".json") else yaml.safe_load)(invocation.files[name])
