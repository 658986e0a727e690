"""From a `Request` to a `Job`: every file read, every flag laid over it, in the contract's order of precedence."""

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace

from grpo_launch.config.accelerate import Accelerate, parse_gpu_ids, shapes_sharding
from grpo_launch.config.deepspeed import batch_values, deepspeed_sharding, following, read_deepspeed
from grpo_launch.config.draft import Draft, document_of
from grpo_launch.config.files import default_accelerate_file, locate_config, read_document, trls_accelerate_file
from grpo_launch.config.flags import COMMAND_LINE, Flag, key_of, last_flag, value_of
from grpo_launch.config.fsdp import fsdp_of_recipe
from grpo_launch.config.job import Job
from grpo_launch.config.launch import TOP_LEVEL_KEYS
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.launchers import TRL_SCRIPTS, LaunchCommand, Launcher
from grpo_launch.config.request import Request
from grpo_launch.config.script import Script, script_named
from grpo_launch.config.secret_store import SecretStore
from grpo_launch.config.sharding import Strategy
from grpo_launch.config.text import Document, read_source
from grpo_launch.config.topology import read_topology
from grpo_launch.config.trl_command import resolve_trl_command
from grpo_launch.config.yaml_file import parse_yaml
from grpo_launch.errors import InputError, LaunchError
from grpo_launch.findings import Dependency
from grpo_launch.secrets import redact, redact_argv, secrets_in
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.keys import keys_for
from grpo_launch.upstream.releases import Stack

_MODULE_MARK = "-m "


def read_job(request: Request, stack: Stack, examine: Callable[[Script], Script]) -> Job:
    """`examine` reads a script's source for the keys that it declares and for how it takes them."""
    command = request.command
    if request.recipe is None:
        script = _script_of_command(command, examine)
        if script.takes_config and not script.takes_flags and not _is_given_a_recipe(command, stack):
            script = replace(script, takes_config=False)
        draft = Draft(_recipe_of_command(command, script))
    else:
        draft = Draft(_read_recipe(request.recipe))
    own_overrides = [flag for flag in request.overrides if flag.name.startswith("launch.")]
    _override(draft, own_overrides, {})
    if request.recipe is not None:
        script = examine(_script_of_recipe(draft))
    elif command.launcher is not Launcher.OPAQUE:
        _name_script(draft, script)

    stack = stack.training_with(script.trainer)
    keys = keys_for(stack) if script.keys is None else script.keys
    if command.launcher is Launcher.TRL:
        command = resolve_trl_command(command, draft, keys, stack)
    flags = [flag for flag in command.arguments if script.takes_flags and flag.name not in ("", "config")]
    flags += [flag for flag in request.overrides if flag not in own_overrides]
    _override(draft, flags, keys, are_complete=script.keys_are_complete)
    _gather_launch_keys(draft, keys)
    draft.launch()

    store = SecretStore()
    store.take_from_recipe(draft)
    launcher_config = _read_launcher(draft, store.take_from_command(command), keys, is_a_command=request.recipe is None)
    launcher_config = _with_recipes_own(launcher_config, draft, keys, stack)
    _override(draft, own_overrides, {})  # ours override a launcher's
    store.take_from_recipe(draft)
    draft.launch()
    argv = () if command.launcher is Launcher.OPAQUE else request.argv
    typed_line = shlex.join(redact(argument, secrets_in(store.variables)) for argument in redact_argv(argv))
    launcher_config = store.take_from_deepspeed(launcher_config)
    launcher_config = replace(launcher_config, secret_env=dict(sorted(store.variables.items())), typed_line=typed_line)
    findings = (*draft.findings, *store.findings())
    return _following_the_batch(Job(draft.values, stack, script, launcher_config, draft.places, findings))


def _read_recipe(recipe: str | os.PathLike[str] | Mapping[str, object]) -> Document:
    return document_of(recipe) if isinstance(recipe, Mapping) else parse_yaml(read_source(os.fspath(recipe), "recipe"))


def _recipe_of_command(command: LaunchCommand, script: Script) -> Document:
    flag = last_flag(command.arguments, "config")
    if flag is None or not script.takes_config:
        return Document()
    if flag.value is None:
        raise InputError("--config needs a value", help="Write --config RECIPE.", place=COMMAND_LINE)
    return _read_recipe(flag.value)


def _is_given_a_recipe(command: LaunchCommand, stack: Stack) -> bool:
    """A script that reads `--config` by itself may have a format of its own, which is not ours to judge or rewrite."""
    flag = last_flag(command.arguments, "config")
    try:
        names = _read_recipe(flag.value).values.keys() if flag and flag.value else set()
    except LaunchError:
        return False
    return "launch" in names or 2 * len(names & keys_for(stack).keys()) > len(names)


def _script_of_command(command: LaunchCommand, examine: Callable[[Script], Script]) -> Script:
    if command.launcher is Launcher.OPAQUE or last_flag(command.flags, "no_python"):
        target = command.target or command.program[-1]
        overrides = dict.fromkeys(Dependency, f"what `{target}` runs cannot be read from outside")
        return Script(
            target, False, keys_are_complete=False, takes_config=False, takes_flags=False, overrides=overrides
        )
    if command.launcher is Launcher.TRL:
        return examine(script_named(TRL_SCRIPTS[command.program[-1]], is_module=True))
    return examine(Script() if command.target is None else script_named(command.target, is_module=command.is_module))


def _script_of_recipe(draft: Draft) -> Script:
    written = draft.launch().script
    if not written:
        return Script()
    return script_named(written.removeprefix(_MODULE_MARK).strip(), is_module=written.startswith(_MODULE_MARK))


def _name_script(draft: Draft, script: Script) -> None:
    if not script.is_trls_own or script.target != Script().target:
        draft.set("launch.script", _MODULE_MARK * script.is_module + script.target, COMMAND_LINE)
    elif draft.get("launch.script"):
        draft.pop("launch.script")


def _override(draft: Draft, flags: list[Flag], keys: Mapping[str, Key], *, are_complete: bool = False) -> None:
    for flag in flags:
        name = key_of(flag, keys, are_complete=are_complete)
        is_text = name.startswith("env.") or name in ("launch.script", "launch.config_file")
        draft.set(name, flag.value if is_text else value_of(flag, keys.get(name)), flag.place)


def _gather_launch_keys(draft: Draft, keys: Mapping[str, Key]) -> None:
    for name in ("accelerate_config", *TOP_LEVEL_KEYS):
        if name in keys or draft.get(name) is None:
            continue
        place, value = draft.places.get(name), draft.pop(name)
        if name == "accelerate_config":
            name, value = "config_file", trls_accelerate_file(str(value), place)
        if draft.get(f"launch.{name}") is None or (place and place.source == COMMAND_LINE.source):
            draft.set(f"launch.{name}", value, place)


def _read_launcher(
    draft: Draft, command: LaunchCommand, keys: Mapping[str, Key], *, is_a_command: bool
) -> LauncherConfig:
    if command.launcher is Launcher.ACCELERATE:
        return _read_accelerate(draft, command, keys, reads_default=is_a_command)
    launcher_config = read_topology(command)
    if draft.get("launch.config_file"):  # only its strategy can reach another launcher
        of_file = _read_accelerate(draft, LaunchCommand(), keys, reads_default=False)
        places = {**of_file.places, **launcher_config.places}
        launcher_config = replace(
            launcher_config, sharding=of_file.sharding, accelerate=of_file.accelerate, places=places
        )
    is_torchruns_default = command.launcher is Launcher.TORCHRUN and not last_flag(command.flags, "nproc_per_node")
    if launcher_config.num_processes and not (is_torchruns_default and draft.get("launch.num_processes")):
        draft.set("launch.num_processes", launcher_config.num_processes, COMMAND_LINE)
    if (launcher_config.num_machines or 1) > 1:
        draft.set("launch.num_machines", launcher_config.num_machines, COMMAND_LINE)
    return launcher_config


def _read_accelerate(
    draft: Draft, command: LaunchCommand, keys: Mapping[str, Key], *, reads_default: bool
) -> LauncherConfig:
    if flag := last_flag(command.flags, "config_file"):
        draft.set("launch.config_file", flag.value, flag.place)
    elif reads_default and not draft.get("launch.config_file") and (default := default_accelerate_file()):
        draft.set("launch.config_file", str(default), None)
    file = Document()
    if path := draft.get("launch.config_file"):
        file = read_document(locate_config(path), "accelerate file", draft.places.get("launch.config_file"))
    accelerate = Accelerate(file, command)
    launcher_config = accelerate.launcher_config()
    draft.findings += accelerate.findings

    for name in ("num_processes", "num_machines"):
        if flag := last_flag(command.flags, name):
            draft.set(f"launch.{name}", accelerate.number(name, least=1), flag.place)
    if accelerate.is_on_cpu and "use_cpu" in keys and "use_cpu" not in draft.values:
        draft.set("use_cpu", True, accelerate.places.get("cpu") or accelerate.places.get("use_cpu"))
    chosen_by = [flag for flag in command.flags if shapes_sharding(flag) and not flag.name.startswith("gradient_")]
    if chosen_by and (sharding := launcher_config.sharding):
        # FSDP1 and ZeRO's stage 0 have no name under `launch:`.
        is_nameable = sharding.strategy is not Strategy.FSDP1 and sharding.strategy.is_deepspeed == bool(
            sharding.deepspeed
        )
        for name, value in (("strategy", sharding.strategy.value), ("offload", sharding.offload)):
            if is_nameable and value != "none":
                draft.set(f"launch.{name}", value, chosen_by[-1].place)
            elif draft.get(f"launch.{name}"):
                draft.pop(f"launch.{name}")
    return launcher_config


def _with_recipes_own(
    launcher_config: LauncherConfig, draft: Draft, keys: Mapping[str, Key], stack: Stack
) -> LauncherConfig:
    """What the recipe itself says of sharding and devices. In the ranks it overrides whatever a launcher set."""
    if "deepspeed" in keys and draft.get("deepspeed"):
        named_at = draft.places.get("deepspeed")
        document = read_deepspeed(draft.get("deepspeed"), named_at)
        draft.findings += document.findings
        places = {key: place for key, place in launcher_config.places.items() if not key.startswith("deepspeed.")}
        places |= {f"deepspeed.{key}": place for key, place in document.places.items()}
        launcher_config = replace(launcher_config, sharding=deepspeed_sharding(document, named_at), places=places)
    elif "fsdp" in keys and draft.get("fsdp"):
        sharding = fsdp_of_recipe(draft.get("fsdp"), draft.get("fsdp_config"), stack, draft.places.get("fsdp_config"))
        launcher_config = replace(launcher_config, sharding=sharding)

    gpu_ids = parse_gpu_ids(draft.get("env.CUDA_VISIBLE_DEVICES"))
    choices = (gpu_ids, launcher_config.gpu_ids, parse_gpu_ids(launcher_config.command.env.get("CUDA_VISIBLE_DEVICES")))
    return replace(launcher_config, gpu_ids=next((ids for ids in choices if ids is not None), None))


def _following_the_batch(job: Job) -> Job:
    sharding = job.launcher_config.sharding
    if sharding is None or not sharding.deepspeed:
        return job
    batch = batch_values(job.settings.per_device_train_batch_size, job.settings.gradient_accumulation_steps, job.ranks)
    del batch["train_batch_size"]  # no safe correction changes it, and the ranks may not be chosen yet
    sharding = replace(sharding, deepspeed=following(sharding.deepspeed, batch))
    return replace(job, launcher_config=replace(job.launcher_config, sharding=sharding))
