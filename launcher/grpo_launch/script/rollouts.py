"""The tools, environment and rollout_func that a script's source gives its trainer."""

import ast

from grpo_launch.config.script import Rollouts
from grpo_launch.script.code import Call, Code
from grpo_launch.script.source import Definition
from grpo_launch.upstream import trl
from grpo_launch.upstream.declarations import last_name
from grpo_launch.upstream.releases import Stack


def rollouts_of(code: Code, stack: Stack) -> Rollouts:
    """On a release that lacks an argument, one of that name belongs to a trainer of the script's own."""
    tools = _given(code, "tools") if stack.has(trl.TAKES_TOOLS) else []
    listed = (item for value in tools if isinstance(value, ast.List | ast.Tuple) for item in value.elts)
    return Rollouts(
        has_tools=bool(tools),
        has_environment=stack.has(trl.TAKES_ENVIRONMENTS) and bool(_given(code, "environment_factory")),
        is_custom=stack.has(trl.TAKES_ROLLOUT_FUNC) and bool(_given(code, "rollout_func")),
        tool_names=tuple(dict.fromkeys(last_name(one) for one in listed if isinstance(one, ast.Name | ast.Attribute))),
    )


def _given(code: Code, keyword: str) -> list[ast.AST]:
    values = (_value(code, call, argument) for call in code.trainer_calls if (argument := call.argument(keyword)))
    return [value for value in values if not isinstance(value, ast.Constant)]


def _value(code: Code, call: Call, argument: ast.expr) -> ast.AST:
    meaning = code.project.meaning(call.module, argument)
    return meaning.node if isinstance(meaning, Definition) else argument
