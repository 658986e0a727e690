"""The recipe that runs, in the words of the file that the user wrote."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from grpo_launch.config.dotted import value_at, with_value
from grpo_launch.config.rewrite import rewrite
from grpo_launch.config.secret_store import FALLS_BACK_ON
from grpo_launch.config.text import Source
from grpo_launch.config.yaml_file import parse_yaml
from grpo_launch.planner.plan import Plan
from grpo_launch.secrets import PLACEHOLDER, REDACTED, is_private_variable, redact, secrets_in

_COMMENTED_VARIABLE = re.compile(r"(#\s*(?:export )?(?!TODO|NOTE|FIXME)([A-Z][A-Z\d_]+)[:=]\s*)(\S.*)")


def saved_recipe(plan: Plan, original: str = "", *, replaces_original: bool = False) -> str:
    """Secrets stay in the original where they are, and reach no other file, not even from a comment."""
    values, store = plan.job.recipe, plan.job.launcher_config.secret_env
    if replaces_original:
        written = parse_yaml(Source("", original)).values
        values = _with_secrets_of(written, values, store)
        for dotted_key in FALLS_BACK_ON:
            if isinstance(token := value_at(written, dotted_key), str):
                values = with_value(values, dotted_key, token)
        return rewrite(original, values, _renamed_keys(plan))
    known = secrets_in({**os.environ, **store}, private=store)
    return rewrite(original, values, _renamed_keys(plan), partial(_redacted_comment, known))


def _renamed_keys(plan: Plan) -> dict[str, str]:
    changes = (change for finding in plan.findings for change in finding.fixed_by)
    return {each.removes[0]: next(iter(each.sets)) for each in changes if len(each.removes) == len(each.sets) == 1}


def _redacted_comment(known: list[str], comment: str) -> str:
    if (found := _COMMENTED_VARIABLE.match(comment)) and is_private_variable(found[2], found[3]):
        return found[1] + REDACTED
    return redact(comment, known)


def _with_secrets_of(written: Any, value: Any, store: Mapping[str, str]) -> Any:
    if isinstance(written, list) and isinstance(value, list) and len(written) == len(value):
        return [_with_secrets_of(old, new, store) for old, new in zip(written, value, strict=True)]
    if isinstance(written, Mapping) and isinstance(value, Mapping):
        return {name: _with_secrets_of(written.get(name, new), new, store) for name, new in value.items()}
    return written if isinstance(value, str) and store.keys() & PLACEHOLDER.findall(value) else value
