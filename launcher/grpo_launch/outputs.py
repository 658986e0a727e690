"""Where a plan goes: to the terminal or as JSON, and to the files that --html and --save-recipe ask for."""

import json
import os
import re
import sys
from pathlib import Path

from grpo_launch.config.dotted import strings_in
from grpo_launch.config.flags import COMMAND_LINE, last_flag
from grpo_launch.config.job import Job
from grpo_launch.config.request import Request
from grpo_launch.disk import write_atomically
from grpo_launch.errors import InputError
from grpo_launch.planner.plan import Plan, Verdict
from grpo_launch.report.json import dumps, plan_json
from grpo_launch.report.saved_recipe import saved_recipe
from grpo_launch.report.status import Status
from grpo_launch.report.terminal import print_plan
from grpo_launch.run.commands.command import Invocation
from grpo_launch.run.record import Record

_HTML, _SAVE_RECIPE = "--html", "--save-recipe"
# What each may replace: a file with such a suffix, or one that reads as its own earlier output does.
_REPLACES = {
    _HTML: ("a web page", (".html", ".htm"), re.compile(rb"\A<!doctype html>")),
    _SAVE_RECIPE: ("a recipe", (".yaml", ".yml"), re.compile(rb'^(launch| *"launch"):\s', re.MULTILINE)),
}
_LONGEST_RECIPE_BYTES = 2**16


class Outputs:
    def __init__(
        self,
        job: Job,
        request: Request,
        *,
        as_json: bool,
        page: str | None,
        recipe: str | None,
        machine_file: str | None,
    ) -> None:
        """Raises InputError for a file that cannot or must not be written, before any time is spent on the plan."""
        self.as_json, self._page, self._recipe = as_json, page, recipe
        self._has_shown = False
        self._last: tuple[Plan, Invocation] | None = None
        source = _recipe_file(request, job)
        inputs = [machine_file, *(name for name in _inputs(job) if not _is_same_file(name, source))]
        if self._page is not None:
            _require_writable(_HTML, self._page, [source, self._recipe, *inputs])
            _require_replaceable(_HTML, self._page)
        if self._recipe is not None:
            _require_writable(_SAVE_RECIPE, self._recipe, inputs)
            if not _is_same_file(source, self._recipe):
                _require_replaceable(_SAVE_RECIPE, self._recipe)
        self._original = _text_of(source) if source and self._recipe else ""
        self._replaces_original = _is_same_file(source, self._recipe)

    def show(self, plan: Plan, invocation: Invocation | None, to_save: Plan | None = None) -> None:
        """Standard output gets one JSON object, so a later attempt's plan goes with the log."""
        # The files come first, so that a failure is that one object. The machines of one job would race for them.
        if not plan.job.launcher_config.machine_rank:
            self._last = (plan, invocation) if invocation else self._last
            if self._recipe:
                self._save_recipe(self._recipe, to_save or plan)
            if self._page:
                _write_page(self._page, plan, invocation)
                _say(f"the plan's page is in {self._page}")
        if self.as_json and not self._has_shown:
            print(dumps(plan_json(plan, invocation)), flush=True)
        else:
            print_plan(plan, invocation, sys.stderr if self.as_json else sys.stdout)
        self._has_shown = True

    def add_measurements(self, record: Record) -> None:
        """Once the run has ended. Its exit status stands, whatever happens to the page."""
        try:
            if self._page and self._last:
                _write_page(self._page, *self._last, record)
        except InputError as error:
            _say(f"the run could not be added to {self._page}: {error.finding.message}")

    def _save_recipe(self, name: str, plan: Plan) -> None:
        if plan.verdict is Verdict.REFUSED:
            _say(f"no recipe would run, so {name} was not written")
            return
        text = saved_recipe(plan, self._original, replaces_original=self._replaces_original)
        _write(_SAVE_RECIPE, name, text)
        _say(f"the recipe that runs is in {name}")
        variables = plan.job.launcher_config.secret_env
        if needed := [each for each in variables if not self._replaces_original or f"${{{each}}}" in text]:
            _say(f"values that may be secret were left out: set {', '.join(needed)} in the environment to run it")
        if not self._replaces_original:
            _say("read it before you share it: a secret is found only under env:, or by its name or shape")


def write_status_page(name: str, status: Status) -> None:
    from grpo_launch.report.html import status_page  # Jinja is slow to import

    _require_writable(_HTML, name, [])
    _require_replaceable(_HTML, name)
    _write(_HTML, name, status_page(status))
    _say(f"the run's page is in {name}")


def _recipe_file(request: Request, job: Job) -> str | None:
    recipe = request.recipe
    flag = last_flag(request.command.arguments, "config") if job.script.takes_config else None
    name = recipe if isinstance(recipe, str) else flag.value if flag else None
    return name if name and Path(name).is_file() else None  # a pipe cannot be read twice


def _inputs(job: Job) -> list[str]:
    """The files that were read, and those that the command or the recipe names, which a script may read."""
    command = job.launcher_config.command
    names = {place.source for place in job.launcher_config.places.values()}
    names |= {job.launch.config_file or "", job.script.target, *command.program}
    names |= {value for flag in command.arguments for value in flag.values}
    names |= {value.partition("=")[2] for value in names}
    names |= set(strings_in(job.recipe))
    return list(filter(os.path.isfile, names))


def _text_of(name: str) -> str:
    data = Path(name).read_bytes()
    return data.decode(json.detect_encoding(data))


def _is_same_file(one: str | None, other: str | None) -> bool:
    return bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def _require_writable(flag: str, name: str, taken: list[str | None]) -> None:
    path = Path(os.path.realpath(name))
    if any(_is_same_file(name, other) for other in taken):
        raise _cannot_write(flag, name, "this command already uses it for something else")
    try:
        if path.is_dir():
            raise _cannot_write(flag, name, "it is a folder")
        if not (_is_a_stream(name) or path.parent.is_dir()):
            raise _cannot_write(flag, name, f"there is no folder {path.parent}")
        if path.exists() and not os.access(path, os.W_OK):
            raise _cannot_write(flag, name, "it is read-only")
    except OSError as error:
        raise _cannot_write(flag, name, error.strerror) from error


def _require_replaceable(flag: str, name: str) -> None:
    """Not every input can be known: a dataset's folder, a pattern, or a module that a reward imports names none."""
    kind, suffixes, own_output = _REPLACES[flag]
    path = Path(os.path.realpath(name))
    if not path.is_file() or path.suffix.lower() in suffixes or _is_a_stream(name):
        return
    try:
        with path.open("rb") as file:
            start = file.read(_LONGEST_RECIPE_BYTES)
    except OSError as error:
        raise _cannot_write(flag, name, error.strerror) from error
    if start and not own_output.search(start):
        raise _cannot_write(flag, name, f"it exists and is not {kind}")


def _write_page(name: str, plan: Plan, invocation: Invocation | None, record: Record | None = None) -> None:
    from grpo_launch.report.html import plan_page  # Jinja is slow to import

    _write(_HTML, name, plan_page(plan, invocation, record))


def _write(flag: str, name: str, text: str) -> None:
    try:
        if _is_a_stream(name):
            Path(name).write_text(text, encoding="utf-8")
        else:
            write_atomically(Path(os.path.realpath(name)), text)  # through a link, which stays one
    except OSError as error:
        raise _cannot_write(flag, name, error.strerror) from error


def _is_a_stream(name: str) -> bool:
    """Such as /dev/stdout, which must be written to and not replaced."""
    return Path(name).is_char_device() or Path(name).is_fifo()


def _cannot_write(flag: str, name: str, cause: str | None) -> InputError:
    help = "Name a file of its own, in a folder that you can write to."
    return InputError(f"{flag} cannot write {name or 'a file without a name'}: {cause}", help=help, place=COMMAND_LINE)


def _say(text: str) -> None:
    print(f"grpo-launch: {text}", file=sys.stderr)
