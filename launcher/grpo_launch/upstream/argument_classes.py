"""The argument dataclasses of one release of TRL or transformers, read from its source.

The tables are made with this, and so is the reading of an installed release that is newer than they are.
"""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from grpo_launch.upstream.declarations import enums_in, keys_declared, last_name, literal
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.trainers import TRAINERS, file_of

Classes = Mapping[str, Mapping[str, Key]]  # each dataclass's keys, without those it inherits from another of these
Source = Callable[[str], str | None]  # a file's text by its path in the wheel; None if there is no such file

_FILES = {
    "transformers": ("transformers/trainer_utils.py", "transformers/training_args.py"),
    "trl": (
        *("trl/trainer/base_config.py", "trl/trainer/model_config.py", "trl/scripts/utils.py"),
        *(file_of(module) for trainer in TRAINERS for module in (trainer.config_module, trainer.script_module)),
    ),
}
_CLASSES = {
    "transformers": ("TrainingArguments",),
    "trl": (
        *(name for trainer in TRAINERS for name in (trainer.config_name, trainer.script_arguments_name)),
        *("ModelConfig", "ScriptArguments", "DatasetMixtureConfig", "DatasetConfig"),
    ),
}
# These declare no choices, but the trainer raises on any text that it does not compare them with.
_CHOSEN_BY_COMPARISON = (
    "importance_sampling_level",
    "loss_type",
    "multi_objective_aggregation",
    "scale_rewards",
    "vllm_importance_sampling_mode",
)


def read_classes(package: str, source: Source) -> Classes:
    modules = [ast.parse(text) for path in _FILES[package] if (text := source(path))]
    enums = {name: values for module in modules for name, values in enums_in(module).items()}
    nodes = {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}

    def keys_of(node: ast.ClassDef, owner: str) -> dict[str, Key]:
        private_bases = [nodes[name] for name in map(last_name, node.bases) if name in nodes.keys() - _CLASSES[package]]
        inherited = {name: key for base in private_bases for name, key in keys_of(base, owner).items()}
        return inherited | keys_declared(node, enums, owner)

    classes = {name: keys_of(nodes[name], name) for name in _CLASSES[package] if name in nodes}
    for trainer in TRAINERS:
        config = classes.get(trainer.config_name, {})
        if (names := config.keys() & _CHOSEN_BY_COMPARISON) and (text := source(file_of(trainer.module))):
            comparisons = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare)]
            for name in names:
                config[name] = replace(config[name], choices=tuple(sorted(set(_texts_compared(name, comparisons)))))
    return classes


def _texts_compared(name: str, comparisons: Iterable[ast.Compare]) -> Iterator[str]:
    for comparison in comparisons:
        if last_name(comparison.left) == name:
            other = literal(comparison.comparators[0])
            values = other if isinstance(other, list | tuple | set) else [other]
            yield from (value for value in values if isinstance(value, str))
