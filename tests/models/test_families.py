import ast
import re
from pathlib import Path

import grpo_launch
from grpo_launch.models import families

STEMS = {re.split(r"[\d_]", name)[0] for name in families.FAMILIES} - {"seed"}  # as in startswith("qwen")


def branches_on_a_family(node):
    if isinstance(node, ast.Constant):
        return node.value in families.FAMILIES or node.value in STEMS
    return isinstance(node, ast.Compare) and ".model_type" in ast.unparse(node)


def test_no_other_code_names_a_model_type():
    paths = set(Path(grpo_launch.__file__).parent.rglob("*.py")) - {Path(families.__file__)}
    nodes = ((path, node) for path in paths for node in ast.walk(ast.parse(path.read_text())))
    assert [f"{path}:{node.lineno}" for path, node in nodes if branches_on_a_family(node)] == []
