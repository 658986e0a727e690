"""The vLLM server that a run in server mode needs, started as its release of TRL expects."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from grpo_launch.config.flags import flag_for
from grpo_launch.config.job import Job
from grpo_launch.config.server import named_server_port
from grpo_launch.run.commands.command import Command, Ports
from grpo_launch.system.ports import LOOPBACK
from grpo_launch.upstream import trl, vllm

_NOT_THE_USERS = ("model", "host", "port")


def server_port(job: Job, ports: Ports) -> int:
    named = named_server_port(job)
    return named[1] if named else ports.server


def server_keys(job: Job, port: int, ports: Ports) -> dict[str, Any]:
    """The recipe keys that lead the trainer to our server."""
    keys: dict[str, Any] = {"vllm_server_host": LOOPBACK, "vllm_server_port": port}
    if job.value("vllm_server_base_url"):
        keys["vllm_server_base_url"] = f"http://{LOOPBACK}:{port}"
    if "vllm_group_port" not in job.recipe:
        keys["vllm_group_port"] = ports.weight_sync
    return {name: value for name, value in keys.items() if name in job.keys}


def server_command(job: Job, port: int, env: Mapping[str, str]) -> Command:
    arguments = {"gpu_memory_utilization": trl.SERVER_DEFAULT_SHARE, **_from_the_recipe(job)}
    for name, value in (job.launch.server or {}).items():
        if value is not None and name not in _NOT_THE_USERS:
            arguments[trl.VLLM_SPELLINGS.get(name, name)] = value
    address = ("--host", LOOPBACK, "--port", str(port))  # anyone who reaches it can replace the weights
    model = str(job.settings.model_name_or_path)
    if job.stack.has(trl.SERVER_IS_VLLMS_OWN):
        flags = _vllms_flags({**_trls_demands(job), **arguments})
        argv = ("vllm.entrypoints.cli.main", "serve", model, *address, *flags)
        env = {**env, "VLLM_SERVER_DEV_MODE": "1"}  # the endpoints that take new weights
        if _takes_adapters(job):
            env = {**env, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    else:
        argv = ("trl.scripts.vllm_serve", "--model", model, *address, *_trls_flags(job, arguments))
    return Command(
        "server", (sys.executable, "-m", *argv), env, f"http://{LOOPBACK}:{port}", job.launcher_config.secret_env
    )


def _from_the_recipe(job: Job) -> dict[str, Any]:
    """The server must load the model that the trainer does."""
    arguments: dict[str, Any] = {}
    if job.settings.model_revision not in (None, "main"):
        arguments["revision"] = job.settings.model_revision
    if job.value("trust_remote_code"):
        arguments["trust_remote_code"] = True
    arguments["model_impl"] = job.value("vllm_model_impl") or "vllm"
    return arguments


def _trls_demands(job: Job) -> dict[str, Any]:
    """What TRL's `build_command` adds to `vllm serve`, and what its weight sync asks for."""
    demands: dict[str, Any] = {
        "weight_transfer_config": {"backend": "nccl"},
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": 100 if job.stack.has(trl.SERVER_CAPS_LOGPROBS) else -1,
    }
    if job.stack.has(*trl.SERVER_NEEDS_SCALE_OUT):
        demands["enable_scale_out"] = True
    if _takes_adapters(job):
        demands["max_loras"] = trl.SYNCED_ADAPTERS
        if isinstance(rank := job.value("lora_r"), int):
            demands["max_lora_rank"] = next((each for each in vllm.LORA_RANKS if each >= rank), rank)
    return demands


def _takes_adapters(job: Job) -> bool:
    return bool((job.launch.server or {}).get("enable_lora")) and job.stack.has(trl.SYNC_SENDS_THE_ADAPTER_ALONE)


def _vllms_flags(arguments: Mapping[str, Any]) -> list[str]:
    argv = []
    for name, value in arguments.items():
        spelling = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{spelling}" if value else f"--no-{spelling}")
        elif isinstance(value, Mapping):
            argv += [f"--{spelling}", json.dumps(value)]
        else:
            argv += flag_for(spelling, value).argv
    return argv


def _trls_flags(job: Job, arguments: Mapping[str, Any]) -> list[str]:
    argv: list[str] = []
    for name, versions in trl.OWN_SERVER_ARGUMENTS.items():
        value = arguments.get(trl.VLLM_SPELLINGS.get(name, name))
        if value is not None and job.stack.has(versions):
            argv += flag_for(name, value).argv
    return argv
