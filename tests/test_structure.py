"""One place for each kind of fact: a trainer's names, and the releases at which behaviour changes."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

import grpo_launch
from grpo_launch.upstream.trainers import TRAINERS

PACKAGE = Path(grpo_launch.__file__).parent
TRAINERS_NAMES = "|".join(
    rf"{trainer.name}(Trainer|Config|ScriptArguments)|{name}_(trainer|config)\b|scripts[./]{name}\b"
    for trainer in TRAINERS
    for name in [trainer.name.lower()]
)
A_RELEASE = r"\bVersion\(|\bversions\[|__version__|\.release\b|\.major\b|\.minor\b"


def names_a_trainer(node):
    texts = (getattr(node, field, None) for field in ("id", "attr", "name", "module", "value"))
    return any(isinstance(text, str) and re.search(TRAINERS_NAMES, text) for text in texts)


def compares_releases(node):
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        return re.search(A_RELEASE, ast.unparse(node))
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("VersionRange")


def names_trls_releases(node):
    return isinstance(node, ast.Call) and re.match(r"VersionRange\('trl', .*'\d", ast.unparse(node))


def code_of(source):
    """Without the docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)}
    return [node for node in nodes if node not in docstrings]


@cache
def modules():
    return {path.relative_to(PACKAGE).as_posix(): code_of(path.read_text()) for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    ("states_the_fact", "example", "homes"),
    [
        (names_a_trainer, "trl.GRPOTrainer", "upstream/trainers.py"),
        (compares_releases, "Version(trl.__version__) >= first", "upstream/"),
        (
            names_trls_releases,
            'VersionRange("trl", since="1.0")',
            ("upstream/trl/__init__.py", "upstream/trl/settings.py", "upstream/bugs/", "upstream/faults.py"),
        ),
    ],
)
def test_a_kind_of_fact_is_stated_only_in_its_place(states_the_fact, example, homes):
    assert any(map(states_the_fact, code_of(example)))
    elsewhere = ((name, node) for name, nodes in modules().items() if not name.startswith(homes) for node in nodes)
    assert [f"{name}:{node.lineno}" for name, node in elsewhere if states_the_fact(node)] == []
