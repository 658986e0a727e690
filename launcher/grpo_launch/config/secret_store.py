"""Take secrets out of a recipe and a command as they are read, so that nothing made from them can leak one."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from grpo_launch.config.dotted import value_at, with_value
from grpo_launch.config.draft import Draft
from grpo_launch.config.flags import Flag
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.launchers import LaunchCommand
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.secrets import (
    PLACEHOLDER,
    REDACTED,
    is_private_variable,
    is_secret_key,
    redact,
    secrets_in,
    without_secrets,
)

UNSET_VARIABLE = Rule(
    "unset-variable",
    Severity.WARNING,
    cause="The recipe takes a value from an environment variable, as a saved recipe does for each secret, and that "
    "variable is not set. The run would go without the value.",
    fix="Set the variable, or write the value in the recipe.",
)

VARIABLE_PREFIX = "GRPO_SECRET_"
_COMET_KEY = "comet.api_key"
# The variable that each of these keys falls back on when it is unset.
FALLS_BACK_ON = {
    **dict.fromkeys(("hub_token", "push_to_hub_token", "model_init_kwargs.token"), "HF_TOKEN"),
    **dict.fromkeys((f"deepspeed.{_COMET_KEY}", f"launch.deepspeed.{_COMET_KEY}"), "COMET_API_KEY"),
}


class SecretStore:
    """Holds each secret as a variable for the run. `${NAME}` stands in its place until a command starts."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._unset: set[str] = set()

    def take_from_recipe(self, draft: Draft) -> None:
        env = self._take_variables(draft.get("env") or {})
        for dotted_key, variable in FALLS_BACK_ON.items():
            if isinstance(token := draft.get(dotted_key), str) and token and self._falls_back(variable, token):
                draft.pop(dotted_key)
        others = self._take({name: value for name, value in draft.values.items() if name != "env"})
        draft.values = {**draft.values, **others, **({"env": env} if env else {})}
        known = secrets_in(self.variables, private=self.variables)
        draft.places = {
            key: replace(place, text=redact(place.text, known)) if place.text and known else place
            for key, place in draft.places.items()
            if not re.match(r"env\..*=", key)
        }

    def take_from_command(self, command: LaunchCommand) -> LaunchCommand:
        env = self._take_variables(command.env)
        return replace(
            command,
            env={name: value for name, value in env.items() if name not in self.variables},
            program=tuple(self._take(command.program, "argument")),
            flags=tuple(map(self._take_from_flag, command.flags)),
            arguments=tuple(map(self._take_from_flag, command.arguments)),
        )

    def take_from_deepspeed(self, launcher_config: LauncherConfig) -> LauncherConfig:
        """The JSON is copied to the run folder. Its one secret is Comet's key, which Comet also reads as a variable."""
        if not (launcher_config.sharding and launcher_config.sharding.deepspeed):
            return launcher_config
        config = launcher_config.sharding.deepspeed
        if isinstance(key := value_at(config, _COMET_KEY), str) and key:
            config = with_value(config, _COMET_KEY, None)
            self._falls_back("COMET_API_KEY", key)
        return replace(launcher_config, sharding=replace(launcher_config.sharding, deepspeed=self._take(config)))

    def findings(self) -> Iterator[Finding]:
        if unset := sorted(self._unset):
            yield UNSET_VARIABLE.found(f"the recipe takes values from variables that are not set: {', '.join(unset)}")

    def _take_variables(self, env: Mapping[str, Any]) -> dict[str, Any]:
        """What TRL would reject stays wrong, for the checks to report."""
        shown: dict[str, Any] = {}
        for name, value in env.items():
            if "=" in str(name):
                shown[f"{name.partition('=')[0]}={REDACTED}"] = None
            elif isinstance(value, Mapping | list) or "\0" in str(value):
                shown[name] = [REDACTED]
            elif PLACEHOLDER.fullmatch(str(value)):
                self._look_up(value, str(name))
                shown[name] = value
            elif is_private_variable(str(name), str(value)):
                self.variables.setdefault(str(name), str(value))  # the recipe's beats the command's, as in TRL
                shown[name] = _placeholder(str(name))
            else:
                shown[name] = value
        return shown

    def _take_from_flag(self, flag: Flag) -> Flag:
        if flag.name.startswith("env."):  # the recipe has its value by now
            return Flag((flag.argv[0].partition("=")[0], *(REDACTED for _ in flag.values)))
        values = self._take(flag.values, flag.name or "argument")
        if not flag.name:
            return Flag(tuple(values))
        spelling, equals, _ = flag.argv[0].partition("=")
        return Flag((f"{spelling}={values[0]}", *values[1:]) if equals else (spelling, *values))

    def _take(self, value: Any, name: str = "") -> Any:
        for reference in _references(value, name):
            self._look_up(reference, reference[2:-1])
        return without_secrets(value, name, self.variables, self._stand_in)

    def _stand_in(self, key: str, secret: str) -> str:
        variable = VARIABLE_PREFIX + re.sub(r"\W", "_", key.rpartition(".")[2], flags=re.ASCII).upper()
        while self.variables.setdefault(variable, secret) != secret:
            variable += "_"
        return _placeholder(variable)

    def _falls_back(self, variable: str, token: str) -> bool:
        """False where the variable already holds another token."""
        if named := PLACEHOLDER.fullmatch(token):
            self._look_up(token, named[1])
            if named[1] not in self.variables:
                return True
            token = self.variables[named[1]]
        return self.variables.setdefault(variable, token) == token

    def _look_up(self, reference: str, variable: str) -> None:
        source = reference[2:-1]
        if source in os.environ:
            self.variables.setdefault(variable, os.environ[source])
        elif variable not in self.variables:
            self._unset.add(source)


def _placeholder(variable: str) -> str:
    return f"${{{variable}}}"


def _references(value: Any, name: str) -> Iterator[str]:
    """Each `${NAME}` that stands for a secret. Any other is the user's own text."""
    if isinstance(value, Mapping):
        yield from (found for key, item in value.items() for found in _references(item, str(key)))
    elif isinstance(value, list | tuple):
        yield from (found for item in value for found in _references(item, name))
    elif isinstance(value, str):
        for found in PLACEHOLDER.finditer(value):
            if found[1].startswith(VARIABLE_PREFIX) or (found[0] == value and is_secret_key(name, value)):
                yield found[0]
