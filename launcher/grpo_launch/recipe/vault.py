"""Take secrets out of a recipe and a command, so that nothing made from them can leak one."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from grpo_launch.findings import Place
from grpo_launch.recipe.dotted import value_at, with_value
from grpo_launch.recipe.draft import Draft
from grpo_launch.recipe.flags import Flag
from grpo_launch.recipe.inherited import Inherited
from grpo_launch.recipe.launchers import LaunchCommand
from grpo_launch.secrets import PLACEHOLDER, REDACTED, is_secret_key, is_secret_variable, placeholder

_COMET_KEY = "comet.api_key"
# The variable that each of these keys falls back on when it is unset.
_FALLS_BACK_ON = {
    **dict.fromkeys(("hub_token", "push_to_hub_token", "model_init_kwargs.token"), "HF_TOKEN"),
    **dict.fromkeys((f"deepspeed.{_COMET_KEY}", f"launch.deepspeed.{_COMET_KEY}"), "COMET_API_KEY"),
}


class Vault:
    """Where a secret can travel as a variable it does; elsewhere `${NAME}` stands in until the command starts."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}

    def empty_recipe(self, draft: Draft) -> None:
        for dotted_key, variable in _FALLS_BACK_ON.items():
            if isinstance(token := draft.get(dotted_key), str) and token:
                draft.pop(dotted_key)
                self._keep(variable, token)
        if draft.get("env"):
            draft.values["env"] = self._public(draft.get("env"))
        draft.values = {name: self._hidden(name, value) for name, value in draft.values.items()}
        draft.places = self._redacted(draft.places)

    def empty_command(self, command: LaunchCommand) -> LaunchCommand:
        flags, arguments = tuple(map(self._flag, command.flags)), tuple(map(self._flag, command.arguments))
        return replace(command, env=self._public(command.env), flags=flags, arguments=arguments)

    def empty_deepspeed(self, inherited: Inherited) -> Inherited:
        """The JSON is copied to the run folder. Its one secret is Comet's key, which Comet also reads as a variable."""
        if not (inherited.sharding and inherited.sharding.deepspeed):
            return inherited
        config = inherited.sharding.deepspeed
        if isinstance(key := value_at(config, _COMET_KEY), str) and key:
            config = with_value(config, _COMET_KEY, None)
            self._keep("COMET_API_KEY", key)
        sharding = replace(inherited.sharding, deepspeed=self._hidden("deepspeed", config))
        return replace(inherited, sharding=sharding, places=self._redacted(inherited.places))

    def _redacted(self, places: Mapping[str, Place]) -> dict[str, Place]:
        return {
            key: replace(place, text=f"{key}: {REDACTED}")
            if place.text and any(secret in place.text for secret in self.variables.values())
            else place
            for key, place in places.items()
        }

    def _public(self, env: Mapping[str, Any]) -> dict[str, Any]:
        secret = {name for name, value in env.items() if is_secret_variable(str(name), str(value))}
        for name in secret:
            self._keep(str(name), str(env[name]))
        return {name: value for name, value in env.items() if name not in secret}

    def _flag(self, flag: Flag) -> Flag:
        values = tuple(self._hidden(flag.name or "argument", value) for value in flag.values)
        if values == flag.values:
            return flag
        return Flag((flag.words[0].partition("=")[0], *values) if flag.name else values)

    def _hidden(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._hidden(str(key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hidden(name, item) for item in value]
        if not is_secret_key(name, value):
            return value
        if named := PLACEHOLDER.fullmatch(value):  # a recipe that we saved
            self._keep(named[1], value)
            return value
        variable = next(name for name in _variable_names(name) if self.variables.get(name, value) == value)
        self._keep(variable, value)
        return placeholder(variable)

    def _keep(self, variable: str, secret: str) -> None:
        if not (named := PLACEHOLDER.fullmatch(secret)):
            self.variables[variable] = secret
        elif named[1] in os.environ:
            self.variables.setdefault(variable, os.environ[named[1]])


def _variable_names(key: str) -> Iterator[str]:
    name = "GRPO_SECRET_" + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    while True:
        yield name
        name += "_"
