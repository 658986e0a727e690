"""What we read and emit, against accelerate's, torch's, DeepSpeed's and TRL's own parsers."""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from grpo_launch.checks.deepspeed_file import deepspeed_values
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config import launchers
from grpo_launch.config.accelerate import FILE_KEYS
from grpo_launch.config.flags import name_of, split_flags
from tests.builders import findings_of, make_recipe
from tests.reading import enter_project, invoke, plan_of, read, write, write_accelerate

pytestmark = pytest.mark.stack


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    enter_project(tmp_path, monkeypatch)


def as_accelerate_sees(argv):
    """The arguments and the ranks' environment, from accelerate's own code, stopping short of a process."""
    from accelerate.commands import launch
    from accelerate.utils.launch import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

    seen = {}
    starters = {
        "deepspeed_launcher": lambda args: seen.update(prepare_deepspeed_cmd_env(args)[1]),
        "multi_gpu_launcher": lambda args: seen.update(prepare_multi_gpu_env(args)),
    }
    args = launch.launch_command_parser().parse_args(argv)
    with (
        mock.patch.multiple(launch, **starters),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        launch.launch_command(args)
    return args, seen


def started(job, **corrections):
    invocation = invoke(job, **corrections)
    for name, text in invocation.files.items():
        write(str(invocation.folder / name), text)
    return as_accelerate_sees(invocation.commands[-1].argv[3:])


def deepspeed_plugin(env):
    from accelerate.utils import DeepSpeedPlugin

    with mock.patch.dict(os.environ, env):
        return DeepSpeedPlugin()


@pytest.mark.parametrize(
    ("grammar", "module", "parser"),
    [
        (launchers.ACCELERATE, "accelerate.commands.launch", "launch_command_parser"),
        (launchers.TORCHRUN, "torch.distributed.run", "get_args_parser"),
    ],
)
def test_we_know_every_flag_and_whether_it_takes_a_value(grammar, module, parser):
    actions = getattr(importlib.import_module(module), parser)()._option_string_actions
    for spelling, action in actions.items():
        if action.dest != "help":
            assert grammar.knows(name_of(spelling)), spelling
            assert (name_of(spelling) in grammar.switches) == (action.nargs == 0), spelling


def test_we_know_every_key_of_the_file():
    from accelerate.commands.config.config_args import ClusterConfig

    assert set(ClusterConfig.__dataclass_fields__) <= FILE_KEYS


@pytest.mark.parametrize(("strategy", "offload"), [("zero1", "none"), ("zero2", "optimizer"), ("zero3", "all")])
def test_accelerate_takes_our_deepspeed_files(strategy, offload):
    write_accelerate(mixed_precision="bf16", deepspeed_config={"zero_stage": 2, "gradient_clipping": 1.0})
    args, env = started(
        read("r.yaml --config_file a.yaml"), sets={"launch.strategy": strategy, "launch.offload": offload}
    )
    plugin = deepspeed_plugin(env)
    assert (args.nproc_per_node, args.master_port, args.module) == ("2", "20001", True)
    assert (f"zero{plugin.zero_stage}", env["ACCELERATE_MIXED_PRECISION"]) == (strategy, "bf16")
    assert (plugin.offload_optimizer_device == "cpu") == (offload != "none")
    assert (plugin.offload_param_device == "cpu") == (offload == "all")


def test_accelerate_takes_our_fsdp_file_and_sets_the_variables_that_we_set_for_torchrun():
    _, env = started(read("r.yaml --launch.strategy fsdp2 --launch.offload all"))
    ours = invoke(read("--launch.strategy fsdp2 --launch.offload all -- torchrun train.py")).commands[0].env
    fsdp_variables = {name: value for name, value in ours.items() if "FSDP" in name}
    assert (env["FSDP_VERSION"], env["FSDP_OFFLOAD_PARAMS"]) == ("2", "true")
    assert fsdp_variables.items() <= env.items()


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3"])
def test_we_read_trls_own_files_as_accelerate_does(name):
    job = read(f"r.yaml --accelerate_config {name}")
    _, env = as_accelerate_sees(["--config_file", job.launch.config_file, "train.py"])
    assert deepspeed_plugin(started(job)[1]).zero_stage == deepspeed_plugin(env).zero_stage == int(name[-1])


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}},
        {"gradient_accumulation_steps": 4, "train_batch_size": 32, "bf16": {"enabled": True}},
        {"gradient_accumulation_steps": 4, "train_batch_size": 16},
        {"gradient_accumulation_steps": 4, "optimizer": {"params": {"lr": 1e-6, "betas": [0.9, 0.95]}}},
    ],
)
def test_we_report_a_disagreement_exactly_where_transformers_finds_one(keys, bf16, precision):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    write("d.json", {"zero_optimization": {"stage": 2}, **keys})
    write_accelerate(deepspeed_config={"deepspeed_config_file": "d.json"})
    job = read(f"r.yaml --config_file a.yaml --mixed_precision {precision} --bf16 {bf16}")
    _, env = started(job)
    plugin = deepspeed_plugin(env)
    plugin.set_mixed_precision(env["ACCELERATE_MIXED_PRECISION"])
    config = HfTrainerDeepSpeedConfig(plugin.deepspeed_config)
    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
        config.trainer_config_process(SimpleNamespace(**{name: job.value(name) for name in job.keys}, world_size=2))
    plan = plan_of(job)
    assert bool(findings_of(deepspeed_values(CheckContext(plan.job, plan.facts)))) == bool(config.mismatches)


def test_the_server_command_is_trls_own():
    vllm_serve = pytest.importorskip("trl.scripts.vllm_serve")
    write("r.yaml", make_recipe(vllm_mode="server", launch={"server": {"max_model_len": 64, "enforce_eager": True}}))
    ours = invoke(read("r.yaml")).commands[0].argv
    arguments = vllm_serve.ScriptArguments("model", host="127.0.0.1", port=20002, max_model_len=64, enforce_eager=True)
    theirs = vllm_serve.build_command(arguments)
    assert list(ours[:5]) == theirs[:5] == [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "model"]
    left_to_vllms_equal_default = {
        "tensor_parallel_size",
        "data_parallel_size",
        "dtype",
        "kv_cache_dtype",
        "uvicorn_log_level",
    }
    expected = {flag for flag in split_flags(theirs[5:]) if flag.name not in left_to_vllms_equal_default}
    assert set(split_flags(ours[5:])) == expected
