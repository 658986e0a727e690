"""The recipe that runs, in the words of the file that the user wrote."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from grpo_launch.planner.plan import Plan
from grpo_launch.recipe.rewrite import rewrite
from grpo_launch.recipe.text import Source
from grpo_launch.recipe.yaml_file import parse_yaml
from grpo_launch.secrets import is_secret_key, is_secret_variable, redact


def saved_recipe(plan: Plan, original: str = "", *, replaces_original: bool = False) -> str:
    """Secrets stay in the original where they are, and reach no other file, not even from a comment."""
    values = _masked(plan.job.recipe)
    if replaces_original:
        values = _with_secrets_of(parse_yaml(Source("", original)).values, values)
        return rewrite(original, values, _renamed_keys(plan))
    return rewrite(original, values, _renamed_keys(plan), partial(redact, known=plan.job.inherited.secret_env.values()))


def _renamed_keys(plan: Plan) -> dict[str, str]:
    changes = (change for finding in plan.findings for change in finding.fixed_by)
    return {each.removes[0]: next(iter(each.sets)) for each in changes if len(each.removes) == len(each.sets) == 1}


def _masked(value: Any) -> Any:
    """The reader has taken out values that are secrets. One may still be part of a text, such as a URL."""
    if isinstance(value, Mapping):
        return {name: _masked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return redact(value) if _contains_a_secret(value) else value


def _with_secrets_of(written: Any, value: Any, key: str = "") -> Any:
    if isinstance(written, list) and isinstance(value, list) and len(written) == len(value):
        return [_with_secrets_of(old, new, key) for old, new in zip(written, value, strict=True)]
    if not (isinstance(written, Mapping) and isinstance(value, Mapping)):
        return written if is_secret_key(key, written) or _masked(written) == value != written else value
    restored = dict(value)
    for name, old in written.items():
        if name in value:
            restored[name] = _with_secrets_of(old, value[name], str(name))
        elif is_secret_variable(str(name), str(old)) if key == "env" else is_secret_key(str(name), old):
            restored[name] = old
    return restored


def _contains_a_secret(value: Any) -> bool:
    return isinstance(value, str) and is_secret_variable("", value)
