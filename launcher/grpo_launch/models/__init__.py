"""A model's shape, from its config.json and its checkpoint's headers. No weights are read."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_launch.errors import InputError
from grpo_launch.facts.model import Model
from grpo_launch.models.checkpoint import with_checkpoint
from grpo_launch.models.config import model_from_config
from grpo_launch.models.headers import read_headers
from grpo_launch.models.hub import Repository, is_offline

__all__ = ["model_from_config", "probe_model"]


def probe_model(
    name: str, revision: str | None = None, *, key: str = "model_name_or_path", token: str | None = None
) -> Model:
    """`key` is the recipe key that names the model. Raises InputError."""
    repository = Repository(name, revision, key=key, token=token)
    if path := repository.file("config.json"):
        return _whole_model(repository, path)
    if path := repository.file("adapter_config.json"):
        return _adapted_model(repository, path)
    raise _without_config(repository)


def _whole_model(repository: Repository, path: Path) -> Model:
    config = _read_object(repository, path)
    model = model_from_config(repository.name, config)
    stored = read_headers(repository, everything=bool(model.estimate_reason))
    dtype_is_written = any(level.get(key) for level in (config, model.config) for key in ("dtype", "torch_dtype"))
    return with_checkpoint(model, stored, dtype_is_written=dtype_is_written)


def _adapted_model(repository: Repository, path: Path) -> Model:
    adapter = _read_object(repository, path)
    base_name, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
    if not base_name or not isinstance(base_name, str):
        raise repository.error(
            "is a PEFT adapter that names no base model", "Set base_model_name_or_path in its adapter_config.json."
        )
    base = Repository(
        base_name, revision if isinstance(revision, str) else None, key=repository.key, token=repository.token
    )
    config = base.file("config.json")
    if not config:
        raise _without_config(base)
    model = _whole_model(base, config)
    reason = f"it holds only an adapter, so it is sized as its base model {base_name!r}, without the adapter's weights"
    return replace(model, name=repository.name, adapter_of=base_name, estimate_reason=model.estimate_reason or reason)


def _without_config(repository: Repository) -> InputError:
    if repository.folder:
        found = sorted(str(path.parent) for path in repository.folder.glob("*/config.json"))
        hint = f"Did you mean {found[-1]}?" if found else "Name a folder written by save_pretrained()."
    elif is_offline():
        hint = "Unset HF_HUB_OFFLINE, so that it can be downloaded."
    else:
        hint = "Check the name and revision; GGUF and other formats cannot be trained."
    return repository.error("has no config.json", hint)


def _read_object(repository: Repository, path: Path) -> dict[str, Any]:
    fix = "restore the file that came with the model"
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise repository.error(f"has an unreadable {path.name}: {error}", fix) from None
    if not isinstance(content, dict):
        raise repository.error(f"has a {path.name} that is not a JSON object", fix)
    return content
