"""A plan or a run as one web page that needs no network and no script, and a plan as a fragment for a notebook."""

import re
import shlex
from collections.abc import Collection
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from grpo_launch.planner.plan import Plan
from grpo_launch.report import parts, rehearsal, wording
from grpo_launch.report.html.charts import percent, timelines
from grpo_launch.report.html.curves import charts
from grpo_launch.report.status import Status
from grpo_launch.run.commands.command import Invocation
from grpo_launch.run.record import Record
from grpo_launch.secrets import redact, secrets_in, without_secrets
from grpo_launch.units import GIB, gib

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plan_page(plan: Plan, invocation: Invocation | None = None, record: Record | None = None) -> str:
    """With the `record` of its run, the page also shows what was measured."""
    return _render_plan("page.html", plan, invocation, record)


def plan_fragment(plan: Plan) -> str:
    """Its styles reach nothing outside it, and it takes its colours from the page around it."""
    return _render_plan("plan.html", plan, None, None)


def status_page(status: Status) -> str:
    training = status.record.training
    curves = charts(training) if training else []
    return _render("status.html", (), status=status, charts=curves, timelines=timelines(status.record))


def _render_plan(template: str, plan: Plan, invocation: Invocation | None, record: Record | None) -> str:
    return _render(
        template,
        secrets_in(plan.job.launcher_config.secret_env),
        is_fragment=template == "plan.html",
        plan=plan,
        wording=wording,
        rehearsal=rehearsal,
        parts=parts,
        recipe=yaml.safe_dump(without_secrets(plan.job.recipe), sort_keys=False, allow_unicode=True),
        commands=[shlex.join(command.argv) for command in invocation.commands] if invocation else [],
        record=record,
        timelines=timelines(record) if record else [],
    )


def _render(template: str, secrets: Collection[str], **values: object) -> str:
    def clean(value: Any) -> Any:
        return value if isinstance(value, Markup) else _UNPRINTABLE.sub("\ufffd", redact(str(value), secrets))

    # Every value passes through `clean`, and is then escaped, so a template cannot forget either.
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        finalize=clean,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(gib=gib, percent=percent, figure=lambda size_bytes: f"{size_bytes / GIB:,.1f}")
    return environment.get_template(template).render(**values)
