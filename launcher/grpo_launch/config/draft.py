"""A recipe while it is being put together from a file, flags and a command."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from grpo_launch.config.bad_setting import bad_setting
from grpo_launch.config.deepspeed import with_numbers
from grpo_launch.config.dotted import leaves, value_at, with_value
from grpo_launch.config.engine import EngineArguments
from grpo_launch.config.json_file import parse_json
from grpo_launch.config.launch import Launch
from grpo_launch.config.text import MAX_DEPTH, Document, Source, too_deep
from grpo_launch.errors import InputError
from grpo_launch.findings import Finding, Place
from grpo_launch.spelling import did_you_mean

_Model = TypeVar("_Model", bound=BaseModel)
_FROM_PYTHON = Place("the recipe")
# Values that `launch.strategy` and `launch.offload` own.
_STRATEGYS_OWN = ("zero_optimization.stage", "offload_optimizer.device", "offload_param.device", "zero_optimization")


class Draft:
    def __init__(self, document: Document) -> None:
        self.values: dict[str, Any] = dict(document.values)
        self.places: dict[str, Place] = dict(document.places)
        self.findings: list[Finding] = list(document.findings)

    def get(self, dotted_key: str) -> Any:
        return value_at(self.values, dotted_key)

    def set(self, dotted_key: str, value: Any, place: Place | None) -> None:
        if dotted_key.count(".") > MAX_DEPTH:
            raise too_deep(place)
        if dotted_key.startswith("launch."):
            self._require_mapping("launch")
        self.values = with_value(self.values, dotted_key, value)
        if place is not None:
            self.places[dotted_key] = place
            self.places.setdefault(dotted_key.partition(".")[0], place)

    def pop(self, dotted_key: str) -> Any:
        parent, _, name = dotted_key.rpartition(".")
        if not parent:
            return self.values.pop(name, None)
        siblings = dict(self.get(parent))
        value = siblings.pop(name, None)
        self.values = with_value(self.values, parent, siblings)
        return value

    def launch(self) -> Launch:
        """`launch:`, validated. Its values are put back as what they mean, so `"4"` becomes 4."""
        self._require_mapping("launch")
        self._require_mapping("env")
        written = dict(self.get("launch") or {})
        if written.get("offload") is False:  # YAML's reading of `no` and `off`
            written["offload"] = "none"
        launch = self._validated(Launch, written, "launch")
        if launch.server is not None:
            server = {name.lstrip("-").replace("-", "_"): value for name, value in launch.server.items()}
            typed = self._validated(EngineArguments, server, "launch.server").model_dump(exclude_unset=True)
            launch = launch.model_copy(update={"server": server | typed})
        if launch.deepspeed:
            launch = launch.model_copy(update={"deepspeed": with_numbers(launch.deepspeed)})
        for dotted_key, _ in leaves(launch.deepspeed or {}):
            if dotted_key.endswith(_STRATEGYS_OWN):
                key, help = f"launch.deepspeed.{dotted_key}", "Set launch.strategy and launch.offload instead."
                raise bad_setting(f"{key} cannot be set", help=help, key=key, place=self._place("launch.deepspeed"))
        if "launch" in self.values:
            self.values["launch"] = {name: getattr(launch, name) for name in written}
        return launch

    def _validated(self, model: type[_Model], values: Mapping[str, Any], prefix: str) -> _Model:
        for name, value in values.items():
            field = model.model_fields.get(name)
            if field and isinstance(value, bool) and "bool" not in str(field.annotation):  # pydantic would take it as 1
                key = f"{prefix}.{name}"
                message = f"{key} cannot be {json.dumps(value)}"
                raise bad_setting(
                    message, help=field.description or "Give it a value.", key=key, place=self._place(key)
                )
        try:
            return model.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        key = f"{prefix}.{name}"
        if name not in model.model_fields:
            message = f"{key} is not a key of the launcher's"
            help = did_you_mean(name, model.model_fields, f"Its keys are {', '.join(model.model_fields)}.")
        else:
            message = f"{key} cannot be {json.dumps(values[name])[:60]}"
            allowed = problem["msg"].replace("Input", "It") + "."
            choices = str(problem.get("ctx", {}).get("expected", "")).split("'")[1::2]
            help = f"{did_you_mean(str(values[name]).lower(), choices, '')} {allowed}".strip()
        raise bad_setting(message, help=help, key=key, place=self._place(key))

    def _require_mapping(self, key: str) -> None:
        if not isinstance(self.values.get(key), Mapping | None):
            help = f"Write its keys on the lines below `{key}:`, indented, each as `key: value`."
            raise bad_setting(f"{key} must be a mapping", help=help, key=key, place=self._place(key))

    def _place(self, dotted_key: str) -> Place | None:
        return self.places.get(dotted_key) or self.places.get(dotted_key.partition(".")[0])


def document_of(recipe: Mapping[str, Any]) -> Document:
    """A recipe given in Python, under the same limits as a file, and sharing nothing with the caller's."""
    try:
        text = json.dumps(recipe, default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        help = "Use only text, numbers, booleans, None, paths, lists and mappings."
        raise InputError(f"the recipe cannot be written as YAML: {error}", help=help, place=_FROM_PYTHON) from None
    parse_json(Source(_FROM_PYTHON.source, text))
    return Document({str(name): _copy(value) for name, value in recipe.items()})


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # a sweep's numpy number
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _copy(value: Any) -> Any:
    """Unlike a trip through JSON, this keeps token ids that are keys as numbers."""
    if isinstance(value, Mapping):
        return {name: _copy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return json.loads(json.dumps(value, default=_as_json), parse_constant=lambda text: str(float(text)))
