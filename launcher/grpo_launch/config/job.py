"""Everything that the user asked for, as one frozen value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from grpo_launch.config.batch import Batch, batch_of
from grpo_launch.config.dotted import value_at, with_value
from grpo_launch.config.engine import Engine, EngineMode, engine_of
from grpo_launch.config.launch import Launch
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.script import Script
from grpo_launch.config.settings import Settings
from grpo_launch.config.sharding import Sharding, resolve_sharding
from grpo_launch.findings import Change, Finding, Place
from grpo_launch.units import ceil_div
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.keys import every_key_name, keys_for
from grpo_launch.upstream.ranges import is_out_of_range
from grpo_launch.upstream.releases import Stack

_SETTING_NAMES = tuple(Settings.model_fields)


@dataclass(frozen=True)
class Job:
    recipe: Mapping[str, Any]  # as written, with `launch:` and `env:`, and with flags laid over it
    stack: Stack
    script: Script = field(default_factory=Script)
    launcher_config: LauncherConfig = field(default_factory=LauncherConfig)
    places: Mapping[str, Place] = field(default_factory=dict)  # by dotted key
    reading_findings: tuple[Finding, ...] = ()  # what only the reader of the files can see, such as a duplicate key

    def __post_init__(self) -> None:
        object.__setattr__(self, "stack", self.stack.training_with(self.script.trainer))

    @cached_property
    def keys(self) -> Mapping[str, Key]:
        """The keys that the script accepts on this stack."""
        return keys_for(self.stack) if self.script.keys is None else self.script.keys

    @cached_property
    def launch(self) -> Launch:
        return Launch.model_validate(self.recipe.get("launch") or {})

    @cached_property
    def settings(self) -> Settings:
        used = (name for name in _SETTING_NAMES if name not in self.script.ignores)
        values = {name: value for name in used if (value := self.value(name)) is not None}
        if (renamed := self.value("activation_checkpointing")) is not None:
            values["gradient_checkpointing"] = renamed
        if "bf16" in self.keys and self.value("bf16") is None:
            values["bf16"] = not values.get("fp16")
        try:
            return Settings.model_validate(values)
        except ValidationError as error:  # a script's own dataclass may give a key of TRL's another type
            unusable = {problem["loc"][0] for problem in error.errors()}
            return Settings.model_validate({name: value for name, value in values.items() if name not in unusable})

    @cached_property
    def sharding(self) -> Sharding:
        return resolve_sharding(self.launch, self.launcher_config.sharding, self.stack)

    @property
    def stated_ranks(self) -> int | None:
        return self.launch.num_processes or self.launcher_config.num_processes

    @property
    def ranks(self) -> int:
        """Training ranks over all machines. The planner states them before it budgets or checks."""
        return self.stated_ranks or self.num_machines

    @property
    def num_machines(self) -> int:
        return self.launch.num_machines or self.launcher_config.num_machines or 1

    @property
    def ranks_per_machine(self) -> int:
        return ceil_div(self.ranks, self.num_machines)

    @cached_property
    def batch(self) -> Batch:
        return batch_of(self.settings, self.ranks, self.stack)

    @cached_property
    def engine(self) -> Engine | None:
        return engine_of(self.settings, self.launch, self.batch, self.stack)

    @property
    def engine_mode(self) -> EngineMode | None:
        return self.engine.mode if self.engine else None

    @property
    def launcher(self) -> Launcher:
        return self.launcher_config.command.launcher

    @property
    def env(self) -> Mapping[str, str]:
        """The recipe's `env:`, as TRL sets it in every rank."""
        written = self.recipe.get("env")
        return {str(name): str(value) for name, value in written.items()} if isinstance(written, Mapping) else {}

    def rank_env(self, launcher_env: Mapping[str, str]) -> Mapping[str, str]:
        """As a rank will see it: the recipe's `env:`, over the command's variables, over the launcher's own."""
        return {**launcher_env, **self.launcher_config.command.env, **self.env}

    def value(self, name: str) -> Any:
        """What the script will see for a key: the written value if it is valid, else the release's default.

        A key that the script does not declare has no effect, and is None. One that no release has is our own
        misspelling, and raises KeyError.
        """
        if name not in self._values:
            self._values[name] = self._read(name)
        return self._values[name]

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {}

    def _read(self, name: str) -> Any:
        key = self.keys.get(name)
        if key is None:
            if name not in every_key_name():
                raise KeyError(f"no release has the key {name!r}")
            return None
        if name in self.script.fixed_values:
            return self.script.fixed_values[name]
        if name not in self.recipe:
            return key.default
        try:
            value = key.parse(self.recipe[name])
        except ValueError:
            return key.default
        return key.default if is_out_of_range(name, value) else value

    def written(self, dotted_key: str) -> Any:
        """The value as it stands in the recipe, or None."""
        return self.recipe[dotted_key] if dotted_key in self.recipe else value_at(self.recipe, dotted_key)

    def with_values(self, values: Mapping[str, Any]) -> "Job":
        """By dotted key."""
        return self.changed(Change("", values))

    def changed(self, *changes: Change) -> "Job":
        recipe = self.recipe
        for change in changes:
            for dotted_key in change.removes:
                recipe = _without(recipe, _path(recipe, dotted_key))
            for dotted_key, value in change.sets.items():
                is_literal = dotted_key in recipe  # a key of the user's may itself hold a dot
                recipe = {**recipe, dotted_key: value} if is_literal else with_value(recipe, dotted_key, value)
        if recipe is self.recipe:
            return self
        job = replace(self, recipe=recipe)
        # A search makes thousands of jobs, each a key or two away from the last, so the others are not parsed again.
        job._values.update(self._values)
        for name, _ in _entries(recipe) ^ _entries(self.recipe):
            job._values.pop(name, None)
        return job


def _entries(recipe: Mapping[str, Any]) -> set[tuple[str, int]]:
    """By identity, as 1 equals true and a list has no hash."""
    return {(name, id(value)) for name, value in recipe.items()}


def _path(recipe: Mapping[str, Any], dotted_key: str) -> list[str]:
    return [dotted_key] if dotted_key in recipe else dotted_key.split(".")


def _without(mapping: Mapping[str, Any], path: list[str]) -> dict[str, Any]:
    name, *rest = path
    if not rest:
        return {key: value for key, value in mapping.items() if key != name}
    inner = mapping.get(name)
    return {**mapping, name: _without(inner, rest)} if isinstance(inner, Mapping) else dict(mapping)
