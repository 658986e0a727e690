"""What a script may decide for itself, each with the sign of it in the source."""

import ast
from collections.abc import Iterator, Mapping

from grpo_launch.findings import Dependency
from grpo_launch.script.checkpointing import may_checkpoint
from grpo_launch.script.code import Call, Code, Site
from grpo_launch.script.keys import Interface
from grpo_launch.script.settings import DTYPE_KEYS, MODEL_KEY, keys_assigned, settings_signs
from grpo_launch.script.source import Definition
from grpo_launch.upstream.declarations import last_name, literal

_CHANGES_MODEL = ("BitsAndBytesConfig", "from_config", "resize_token_embeddings")
_CHANGES_TOKENIZER = ("add_special_tokens", "add_tokens", "clone_chat_template", "setup_chat_format")
_TOKENIZER_ATTRIBUTES = ("bos_token", "chat_template", "eos_token", "eos_token_id", "pad_token", "pad_token_id")
_MAKES_ADAPTERS = ("LoraConfig", "add_adapter", "get_peft_model", "load_adapter")
_ENGINES = ("AsyncLLM", "AsyncLLMEngine", "LLM", "LLMEngine")
_QUANTIZING_KEYS = ("load_in_4bit", "load_in_8bit")


def overrides_of(code: Code, interface: Interface) -> dict[Dependency, str]:
    trainers = code.trainer_calls
    if not trainers:
        why = f"it builds {code.other_trainer}" if code.other_trainer else "no trainer was found in its source"
        return dict.fromkeys(Dependency, why)
    model = list(_model_signs(code, interface, trainers))
    signs: Mapping[Dependency, Iterator[str]] = {
        Dependency.SETTINGS: settings_signs(code, interface),
        Dependency.MODEL: iter(model),
        Dependency.TOKENIZER: _tokenizer_signs(code, model),
        Dependency.DATA: iter(["a script of your own may filter the data or build its prompts"]),
        Dependency.LORA: _lora_signs(code, trainers),
        Dependency.ENGINE: _engine_signs(code, trainers),
    }
    return {dependency: sign for dependency, found in signs.items() if (sign := next(found, None))}


def engine_constructions(code: Code) -> list[Call]:
    return [call for call in code.calls_to(*_ENGINES) if str(call.callee).startswith("vllm.")]


def _model_signs(code: Code, interface: Interface, trainers: list[Call]) -> Iterator[str]:
    if MODEL_KEY not in interface.keys or MODEL_KEY not in code.mentions:
        yield f"it does not read {MODEL_KEY}"
    if place := keys_assigned(code, interface).get(MODEL_KEY):
        yield f"{place} sets {MODEL_KEY}"
    for call in trainers:
        given = call.argument("model", 0)
        meaning = code.project.meaning(call.module, given) if given else ""
        if isinstance(meaning, Definition) and isinstance(literal(meaning.node), str):
            yield f"{call} names the model in code"
    for call in _loads_of(code, "Model") + _loads_of(code, "CausalLM"):
        if not _loads_the_recipes_model(code, call):
            yield f"{call} loads a model that the recipe may not name"
        if str(call.callee).startswith("unsloth."):
            yield f"{call} leaves the model to Unsloth"
    for site, name, value in _loading_arguments(code):
        if (name in DTYPE_KEYS and _is_fixed_dtype(code, site, value)) or (name in _QUANTIZING_KEYS and literal(value)):
            yield f"{site} chooses the model's precision"
    if not code.calls_to("get_quantization_config"):
        yield from (f"{call} quantizes the model" for call in trainers if call.argument("quantization_config"))
    yield from (f"{call} calls {call.name}" for call in code.calls_to(*_CHANGES_MODEL))
    yield from (f"{call} may turn gradient checkpointing on" for call in may_checkpoint(code))


def _tokenizer_signs(code: Code, model_signs: list[str]) -> Iterator[str]:
    yield from model_signs
    yield from (f"{site} sets {name}" for site, _, name in code.stores if name in _TOKENIZER_ATTRIBUTES)
    yield from (f"{call} calls {call.name}" for call in code.calls_to(*_CHANGES_TOKENIZER))
    for call in _loads_of(code, "Tokenizer") + _loads_of(code, "Processor"):
        if not _loads_the_recipes_model(code, call):
            yield f"{call} loads a tokenizer that the recipe may not name"


def _lora_signs(code: Code, trainers: list[Call]) -> Iterator[str]:
    for call in code.calls_to(*_MAKES_ADAPTERS) + _loads_of(code, "Peft"):
        if call.name == "LoraConfig" or call.node not in code.inside_trainers:
            yield f"{call} makes its own adapters"
    freezes = [*code.calls_to("requires_grad_"), *(site for site, _, name in code.stores if name == "requires_grad")]
    yield from (
        f"{site} chooses which weights are trained" for site in freezes if site.node not in code.inside_trainers
    )
    for call in trainers:
        given = call.argument("peft_config")
        is_given = given is not None and not isinstance(given, ast.Constant)
        if (is_given and not code.calls_to("get_peft_config")) or (given is None and call.unpacks_arguments):
            yield f"{call} may give the trainer adapters of its own"


def _engine_signs(code: Code, trainers: list[Call]) -> Iterator[str]:
    yield from (f"{call} builds its own vLLM engine" for call in engine_constructions(code))
    for call in trainers:
        if code.trainer.class_name not in code.library_bases(call.callee):
            yield f"{call} uses a trainer of its own, {call.name}"
        if call.argument("rollout_func"):
            yield f"{call} generates with its own rollout_func"
    yield from (f"{call} leaves vLLM to Unsloth" for call in code.calls if call.argument("fast_inference"))


def _loads_of(code: Code, name_part: str) -> list[Call]:
    """Calls to `from_pretrained` of a class with this in its name. A trainer's fork only loads what it is given."""
    loads = (
        (call, call.node.func) for call in code.calls_to("from_pretrained") if call.node not in code.inside_trainers
    )
    return [
        call for call, method in loads if isinstance(method, ast.Attribute) and name_part in last_name(method.value)
    ]


def _loads_the_recipes_model(code: Code, call: Call) -> bool:
    source = call.argument("pretrained_model_name_or_path", 0)
    if source is None:
        return False
    meaning = code.project.meaning(call.module, source)
    return isinstance(meaning, str) and meaning.endswith((MODEL_KEY, "._name_or_path"))


def _loading_arguments(code: Code) -> Iterator[tuple[Site, object, ast.expr]]:
    """Each name and value that is given to `from_pretrained`, or put in a dict that may be."""
    for call in _loads_of(code, "Model") + _loads_of(code, "CausalLM") + code.calls_to("dict", "update"):
        yield from ((call, keyword.arg, keyword.value) for keyword in call.node.keywords)
    for site in code.sites:
        match site.node:
            case ast.Dict(keys=names, values=values):
                yield from ((site, literal(name), value) for name, value in zip(names, values, strict=True))
            case ast.Assign(targets=[ast.Subscript(slice=name)], value=value):
                yield site, literal(name), value


def _is_fixed_dtype(code: Code, site: Site, value: ast.expr) -> bool:
    meaning = code.project.meaning(site.module, value)
    if isinstance(meaning, str):
        return meaning.startswith("torch.") and "float" in meaning
    node = meaning.node
    branches = (node.body, node.orelse) if isinstance(node, ast.IfExp) else (node,)
    return any("float" in str(literal(branch) or last_name(branch)) or literal(branch) == "auto" for branch in branches)
