"""What a script may decide for itself, each with the sign of it in the source."""

import ast
from collections.abc import Iterator, Mapping

from grpo_launch.findings import Premise
from grpo_launch.probe.script.code import Call, Code
from grpo_launch.probe.script.keys import Interface
from grpo_launch.probe.script.source import Definition
from grpo_launch.recipe.settings import Settings
from grpo_launch.stack.declarations import last_name, literal

_MODEL_KEY = "model_name_or_path"
_DTYPE_KEYS = ("dtype", "torch_dtype")
# Scripts set these as a matter of course: the first from ModelConfig's keys, the second to tell runs apart.
_ROUTINE_ASSIGNMENTS = {"model_init_kwargs", "output_dir"}
_CHANGES_MODEL = ("BitsAndBytesConfig", "from_config", "resize_token_embeddings")
_CHANGES_TOKENIZER = ("add_special_tokens", "add_tokens", "clone_chat_template", "setup_chat_format")
_TOKENIZER_ATTRIBUTES = ("bos_token", "chat_template", "eos_token", "eos_token_id", "pad_token", "pad_token_id")
_MAKES_ADAPTERS = ("LoraConfig", "add_adapter", "get_peft_model", "load_adapter")
_ENGINES = ("AsyncLLM", "AsyncLLMEngine", "LLM", "LLMEngine")
# ModelConfig's keys that change what is trained, and the function of TRL's that reads each.
_READERS = {
    "use_peft": "get_peft_config",
    "load_in_4bit": "get_quantization_config",
    "load_in_8bit": "get_quantization_config",
}
_LEAVES_ARGUMENTS_ALONE = ("get_peft_config", "get_quantization_config", "get_dataset", "print", "info", "setattr")


def doubts_about(code: Code, interface: Interface) -> dict[Premise, str]:
    trainers = trainer_calls(code)
    if not trainers:
        return dict.fromkeys(Premise, "no construction of a GRPOTrainer was found in its source")
    model = list(_model_signs(code, interface, trainers))
    signs: Mapping[Premise, Iterator[str]] = {
        Premise.SETTINGS: _settings_signs(code, interface, trainers),
        Premise.MODEL: iter(model),
        Premise.TOKENIZER: _tokenizer_signs(code, model),
        Premise.DATA: iter(["a script of your own may filter the data or build its prompts"]),
        Premise.LORA: _lora_signs(code, trainers),
        Premise.ENGINE: _engine_signs(code, trainers),
    }
    return {premise: sign for premise, found in signs.items() if (sign := next(found, None))}


def trainer_calls(code: Code) -> list[Call]:
    named_like_one = [call for call in code.calls if "GRPO" in call.name.upper() and call.name.endswith("Trainer")]
    return list(dict.fromkeys(code.constructions_of("GRPOTrainer") + named_like_one))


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
    trainers = trainer_calls(code)
    if not trainers or {"__dict__", "asdict"} & code.mentions:
        return frozenset()
    for call in code.calls:
        is_understood = isinstance(call.callee, Definition) or call.name in _LEAVES_ARGUMENTS_ALONE or call in trainers
        arguments = [*call.node.args, *(keyword.value for keyword in call.node.keywords)]
        if not is_understood and any(map(code.is_parsed, arguments)):
            return frozenset()
    ignored = {name for name, reader in _READERS.items() if name not in code.mentions and not code.calls_to(reader)}
    ignored |= {"attn_implementation"} - code.mentions
    if code.mentions.isdisjoint(_DTYPE_KEYS):
        ignored |= set(_DTYPE_KEYS)
    return frozenset(name for name in ignored if name in interface.keys and interface.keys[name].owner == "ModelConfig")


def engine_constructions(code: Code) -> list[Call]:
    return [call for call in code.calls_to(*_ENGINES) if str(call.callee).startswith("vllm.")]


def _settings_signs(code: Code, interface: Interface, trainers: list[Call]) -> Iterator[str]:
    yield from (
        f"{call} builds a GRPOConfig in code" for call in code.constructions_of("GRPOConfig") if _sets_keys(call)
    )
    if not interface.parses_grpo_config:
        yield "it does not parse a GRPOConfig with TRL's parser"
    for call in trainers:
        if not code.is_parsed(call.argument("args", 2)):
            yield f"{call} may not give the trainer the GRPOConfig that was parsed"
    yield from (f"{site} sets keys by name" for site, owner, name in code.stores if not name and code.is_parsed(owner))
    for name, place in keys_assigned(code, interface).items():
        if name in Settings.model_fields.keys() - _ROUTINE_ASSIGNMENTS - {_MODEL_KEY}:
            yield f"{place} sets {name}"


def _sets_keys(call: Call) -> bool:
    """A trainer's `GRPOConfig(name)`, which it falls back on when it is given none, has no keyword."""
    return bool(call.node.keywords)


def _model_signs(code: Code, interface: Interface, trainers: list[Call]) -> Iterator[str]:
    if _MODEL_KEY not in interface.keys or _MODEL_KEY not in code.mentions:
        yield f"it does not read {_MODEL_KEY}"
    if place := keys_assigned(code, interface).get(_MODEL_KEY):
        yield f"{place} sets {_MODEL_KEY}"
    for call in trainers:
        given = call.argument("model", 0)
        meaning = code.project.meaning(call.module, given) if given else ""
        if isinstance(meaning, Definition) and isinstance(literal(meaning.node), str):
            yield f"{call} names the model in code"
    for call in _loads_of(code, "Model") + _loads_of(code, "CausalLM"):
        if not _loads_the_recipes_model(code, call):
            yield f"{call} loads a model that the recipe may not name"
        if any(_is_fixed_dtype(call.argument(name)) for name in _DTYPE_KEYS):
            yield f"{call} chooses the model's precision"
    yield from (f"{call} calls {call.name}" for call in code.calls_to(*_CHANGES_MODEL))


def _tokenizer_signs(code: Code, model_signs: list[str]) -> Iterator[str]:
    yield from model_signs
    yield from (f"{site} sets {name}" for site, _, name in code.stores if name in _TOKENIZER_ATTRIBUTES)
    yield from (f"{call} calls {call.name}" for call in code.calls_to(*_CHANGES_TOKENIZER))
    for call in _loads_of(code, "Tokenizer") + _loads_of(code, "Processor"):
        if not _loads_the_recipes_model(code, call):
            yield f"{call} loads a tokenizer that the recipe may not name"


def _lora_signs(code: Code, trainers: list[Call]) -> Iterator[str]:
    in_trainers = code.inside_subclasses_of("GRPOTrainer", "Trainer")
    for call in code.calls_to(*_MAKES_ADAPTERS) + _loads_of(code, "Peft"):
        if call.name == "LoraConfig" or call.node not in in_trainers:
            yield f"{call} makes its own adapters"
    for call in trainers:
        given = call.argument("peft_config")
        is_given = given is not None and not isinstance(given, ast.Constant)
        if (is_given and not code.calls_to("get_peft_config")) or (given is None and call.unpacks_arguments):
            yield f"{call} may give the trainer adapters of its own"


def _engine_signs(code: Code, trainers: list[Call]) -> Iterator[str]:
    yield from (f"{call} builds its own vLLM engine" for call in engine_constructions(code))
    for call in trainers:
        if "GRPOTrainer" not in code.library_bases(call.callee):
            yield f"{call} uses a trainer of its own, {call.name}"
        if call.argument("rollout_func"):
            yield f"{call} generates with its own rollout_func"
    yield from (f"{call} leaves vLLM to Unsloth" for call in code.calls if call.argument("fast_inference"))


def _loads_of(code: Code, word: str) -> list[Call]:
    """Calls to `from_pretrained` of a class with this word in its name."""
    loads = [(call, call.node.func) for call in code.calls_to("from_pretrained")]
    in_trainers = code.inside_subclasses_of("GRPOTrainer", "Trainer")  # a copy of TRL's loads what it is given
    return [
        call
        for call, method in loads
        if isinstance(method, ast.Attribute) and word in last_name(method.value) and call.node not in in_trainers
    ]


def _loads_the_recipes_model(code: Code, call: Call) -> bool:
    source = call.argument("pretrained_model_name_or_path", 0)
    if source is None:
        return False
    meaning = code.project.meaning(call.module, source)
    return isinstance(meaning, str) and meaning.endswith((_MODEL_KEY, "._name_or_path"))


def _is_fixed_dtype(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Attribute) and last_name(node.value) == "torch")
