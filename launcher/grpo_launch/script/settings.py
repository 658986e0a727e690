"""What a script does to its settings between parsing them and giving them to the trainer."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from grpo_launch.config.settings import Settings
from grpo_launch.script.code import PARSING_METHODS, Call, Code
from grpo_launch.script.keys import Interface
from grpo_launch.script.source import Definition
from grpo_launch.upstream.declarations import last_name

MODEL_KEY = "model_name_or_path"
DTYPE_KEYS = ("dtype", "torch_dtype")
# Scripts set the first two as a matter of course, and the model is judged by signs of its own.
_SHAPING_KEYS = (Settings.model_fields.keys() - {"model_init_kwargs", "output_dir", MODEL_KEY}) | {
    *DTYPE_KEYS, "activation_checkpointing", "cast_lm_head_to_fp32", "deepspeed", "ds3_gather_for_generation", "fsdp",
    "fsdp_config", "lora_modules_to_save", "lora_r", "lora_target_modules", "lora_target_parameters", "optim",
    "sync_ref_model", "use_dora", "use_liger_kernel", "use_liger_loss", "vllm_server_base_url", "vllm_server_host",
    "vllm_server_port",
}  # fmt: skip
# The config derives nothing from these as it is built, and no correction needs them. So a new value simply holds.
_SIMPLY_OVERWRITTEN = (
    "beta", "loss_type", "max_completion_length", "max_prompt_length", "max_steps", "num_iterations", "optim",
    "use_liger_kernel", "use_liger_loss",
)  # fmt: skip
# ModelConfig's keys that change what is trained, and the function of TRL's that reads each.
_READERS = {
    "use_peft": "get_peft_config",
    "load_in_4bit": "get_quantization_config",
    "load_in_8bit": "get_quantization_config",
}
_LEAVES_ARGUMENTS_ALONE = ("get_peft_config", "get_quantization_config", "get_dataset", "print", "info", "setattr")


def keys_assigned(code: Code, interface: Interface) -> dict[str, str]:
    """The keys that it overwrites after parsing, each with the place."""
    found = {name: str(site) for site, owner, name in code.stores if name and code.is_parsed(owner)}
    for call in code.calls_to("replace"):
        if call.node.args and code.is_parsed(call.node.args[0]):
            found |= {keyword.arg: str(call) for keyword in call.node.keywords if keyword.arg}
    for site in code.sites:
        if isinstance(site.node, ast.FunctionDef) and site.node.name == "__post_init__":
            inside = set(ast.walk(site.node))
            found |= {name: str(store) for store, _, name in code.stores if name and store.node in inside}
    return {name: place for name, place in found.items() if name in interface.keys}


def keys_ignored(code: Code, interface: Interface) -> frozenset[str]:
    """ModelConfig's keys do nothing unless the script hands them on."""
    trainers = code.trainer_calls
    if not trainers or {"__dict__", "asdict"} & code.mentions:
        return frozenset()
    for call in code.calls:
        is_understood = isinstance(call.callee, Definition) or call.name in _LEAVES_ARGUMENTS_ALONE or call in trainers
        arguments = [*call.node.args, *(keyword.value for keyword in call.node.keywords)]
        if not is_understood and any(map(code.is_parsed, arguments)):
            return frozenset()
    ignored = {name for name, reader in _READERS.items() if name not in code.mentions and not code.calls_to(reader)}
    ignored |= {"attn_implementation"} - code.mentions
    if code.mentions.isdisjoint(DTYPE_KEYS):
        ignored |= set(DTYPE_KEYS)
    return frozenset(name for name in ignored if name in interface.keys and interface.keys[name].owner == "ModelConfig")


def values_fixed(code: Code, interface: Interface) -> dict[str, Any]:
    """The keys that are sure to have a constant of the script's when it builds its trainer."""
    if len(code.trainer_calls) != 1:
        return {}
    [trainer] = code.trainer_calls
    config = last_name(trainer.argument("args", 2))
    stores = Counter(name for _, owner, name in code.stores if code.is_parsed(owner))
    stores.update(keyword.arg for call in code.calls_to("replace") for keyword in call.node.keywords)
    # Where it has a new name, the old one is read only as the config is built.
    checkpointing = next(filter(interface.keys.get, ("activation_checkpointing", "gradient_checkpointing")), None)
    fixed = {}
    for statement in _statements_before(trainer.module.tree, trainer.node):
        match statement:
            case ast.Assign(targets=[ast.Attribute(value=owner, attr=name)], value=ast.Constant(value=value)):
                holds = name in _SIMPLY_OVERWRITTEN or (name == checkpointing and value is True)
                if holds and last_name(owner) == config and stores[name] == 1 and name in interface.keys:
                    fixed[name] = value
    return fixed


def settings_signs(code: Code, interface: Interface) -> Iterator[str]:
    config = code.trainer.config_name
    yield from (f"it may build a {other.class_name} instead" for other in code.trainers[1:])
    # The config that a trainer falls back on when it is given none has no keyword.
    built = (call for call in code.constructions_of(config) if call.node.keywords)
    yield from (f"{call} builds a {config} in code" for call in built)
    if not interface.parses_trainers_config:
        yield f"it does not parse a {config} with TRL's parser"
    for call in code.trainer_calls:
        if not code.is_parsed(call.argument("args", 2)):
            yield f"{call} may not give the trainer the {config} that was parsed"
        if call.argument("optimizers"):
            yield f"{call} gives the trainer an optimizer of its own"
    yield from (f"{site} sets keys by name" for site, owner, name in code.stores if not name and code.is_parsed(owner))
    yield from (f"{call} gives the parser values of its own" for call in code.calls if _feeds_the_parser(call))
    yield from (f"{site} changes sys.argv" for site in code.sites if _changes_argv(site.node))
    fixed = values_fixed(code, interface)
    for name, place in keys_assigned(code, interface).items():
        if name in _SHAPING_KEYS and name not in fixed:
            yield f"{place} sets {name}"


def _feeds_the_parser(call: Call) -> bool:
    if call.name == "set_defaults":
        return any(keyword.arg is None or keyword.arg in _SHAPING_KEYS for keyword in call.node.keywords)
    return call.name in PARSING_METHODS and isinstance(call.argument("args", 0), ast.List | ast.BinOp)


def _changes_argv(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr="append" | "extend" | "insert")):
            return last_name(owner) == "argv"
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == "argv"


def _statements_before(root: ast.AST, target: ast.AST) -> Iterator[ast.AST]:
    """Those that have run, whichever branches were taken, when `target` is reached."""
    for _, value in ast.iter_fields(root):
        children = [child for child in (value if isinstance(value, list) else [value]) if isinstance(child, ast.AST)]
        for index, child in enumerate(children):
            if target in ast.walk(child):
                yield from children[:index]
                yield from _statements_before(child, target)
