"""Find and read the files that a recipe or a command names."""

import os
from importlib.util import find_spec
from pathlib import Path

from grpo_launch.config.json_file import parse_json
from grpo_launch.config.text import Document, read_source
from grpo_launch.config.yaml_file import parse_yaml
from grpo_launch.disk import huggingface_home
from grpo_launch.errors import InputError
from grpo_launch.findings import Place
from grpo_launch.spelling import did_you_mean

_PACKAGE = Path(__file__).resolve().parents[1]
# Where TRL is not installed, ours stand in for the accelerate files that it ships.
_OUR_NAMES_FOR_TRLS = {"multi_gpu": "ddp", "zero2": "zero2", "zero3": "zero3", "fsdp2": "fsdp2"}


def bundled_configs() -> Path:
    """Our configs/: inside the package in a wheel, beside it in a checkout."""
    packaged = _PACKAGE / "configs"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1] / "configs"


def locate_config(name: str) -> Path:
    """The user's file of that name or, if `configs/NAME` is not in the working directory, ours."""
    path = Path(name)
    ours = bundled_configs() / path.name
    return ours if path.parent == Path("configs") and not os.path.exists(path) and os.path.exists(ours) else path


def read_document(path: str | Path, what: str, named_at: Place | None = None) -> Document:
    source = read_source(path, what, named_at)
    return parse_json(source) if str(path).endswith(".json") else parse_yaml(source)


def default_accelerate_file() -> Path | None:
    """What `accelerate config` wrote, where accelerate looks for it."""
    path = huggingface_home() / "accelerate" / "default_config.yaml"
    return path if os.path.exists(path) else None


def trls_accelerate_file(name: str, named_at: Place | None) -> str:
    """The path for `accelerate_config: NAME`, which names a file or one of those that TRL ships."""
    if os.path.exists(locate_config(name)):
        return name
    spec = find_spec("trl")  # of a top-level package, so nothing is imported
    shipped = Path(spec.origin).with_name("accelerate_configs").glob("*.yaml") if spec and spec.origin else ()
    paths = {theirs: f"configs/{ours}.yaml" for theirs, ours in _OUR_NAMES_FOR_TRLS.items()}
    paths |= {path.stem: str(path) for path in shipped}
    if name not in paths:
        help = did_you_mean(name, paths, f"Give a path, or one of {', '.join(sorted(paths))}.")
        raise InputError(f"accelerate_config {name} is neither a file nor one of TRL's", help=help, place=named_at)
    return paths[name]
