"""Gradient checkpointing that a script turns on in its model, whatever its config says."""

import ast

from grpo_launch.script.code import Call, Code
from grpo_launch.upstream.trl.settings import CHECKPOINTING_KEYS


def surely_checkpoints(code: Code) -> bool:
    turns_off = code.calls_to(*(f"{switch}_disable" for switch in CHECKPOINTING_KEYS))
    return not turns_off and any(not _conditions_of(call) for call in _enabling_calls(code))


def may_checkpoint(code: Code) -> list[Call]:
    """The calls that leave it open. One that only follows the config's own key does not."""
    if surely_checkpoints(code):
        return []
    of_peft = code.calls_to("prepare_model_for_kbit_training")  # turns it on by default, in a quantized model
    return [call for call in _enabling_calls(code) + of_peft if not _follows_the_config(code, call)]


def _enabling_calls(code: Code) -> list[Call]:
    calls = code.calls_to(*(f"{switch}_enable" for switch in CHECKPOINTING_KEYS))
    return [call for call in calls if call.node not in code.inside_trainers]  # a fork follows the config


def _conditions_of(call: Call) -> list[ast.expr]:
    branches = (node for node in ast.walk(call.module.tree) if isinstance(node, ast.If | ast.IfExp))
    tests = (branch.test for branch in branches if call.node in ast.walk(branch))
    return [test for test in tests if not ast.unparse(test).startswith(("__name__ ==", "hasattr("))]


def _follows_the_config(code: Code, call: Call) -> bool:
    deciding = [*_conditions_of(call), call.argument("use_gradient_checkpointing")]
    return any(
        isinstance(node, ast.Attribute) and node.attr in CHECKPOINTING_KEYS and code.is_parsed(node.value)
        for node in deciding
    )
