"""Which of a dataset's files make up which split. Source: data_files.py and load.py of `datasets`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

import yaml

from grpo_launch.frozen import frozen
from grpo_launch.probe.text.errors import AbsentError, UnloadableError, UnreadError

Glob = Callable[[str], Sequence[str]]  # a pattern to the files that match it, both relative to the dataset's root

# In the order that decides a tie between extensions.
LOADERS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "json",
    ".json": "json",
    ".csv": "csv",
    ".txt": "text",
    ".tsv": "csv",
    ".ndjson": "json",
}

_SPLIT_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SEPARATOR = "[-._ 0-9]"
_SHARD = re.compile(r"data/(?P<split>[^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_FRONT_MATTER = re.compile(r"\s*---[\r\n]+(.*?)[\r\n]+---", re.DOTALL)
_NEVER_DATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_PLAIN_CONFIG_KEYS = {"config_name", "data_files", "data_dir", "default", "description", "version"}


@frozen
class Request:
    """`load_dataset`'s arguments."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: Any = None
    token: str | None = field(default=None, repr=False)


@frozen
class Layout:
    loader: str
    splits: Mapping[str, Sequence[str]]


def layout_of(request: Request, glob: Glob, readme: str = "", loader: str | None = None) -> Layout:
    config = {} if loader else _config(request, readme)
    base = str(request.data_dir or config.get("data_dir") or "")
    data_files = request.data_files or (None if request.data_dir else config.get("data_files"))

    def data_in(pattern: str) -> list[str]:
        files = sorted(glob(str(PurePosixPath(base, pattern))))
        return [file for file in files if _is_data(file, pattern, base)]

    if data_files:
        splits = {split: _matches(patterns, data_in, request) for split, patterns in _patterns(data_files).items()}
    else:
        splits = _splits_by_name(data_in("**"), base)
    if loader:
        return Layout(loader, splits)
    loader = _likeliest_loader([file for files in splits.values() for file in files], request)
    for split, files in splits.items():
        if (others := set(map(loader_of, files)) - {None}) and loader not in others:
            raise UnloadableError(
                f"the {split} split of {request.path} is in another format than the rest, which is {loader}",
                help="Save every split in the same format.",
            )
    return Layout(loader, {split: [f for f in files if loader_of(f) == loader] for split, files in splits.items()})


def loader_of(file: str) -> str | None:
    return next((LOADERS[suffix] for suffix in reversed(PurePosixPath(file).suffixes) if suffix in LOADERS), None)


def glob_over(files: Sequence[str]) -> Glob:
    return lambda pattern: [file for file in files if _parts_match(file.split("/"), pattern.split("/"))]


def _parts_match(parts: list[str], patterns: list[str]) -> bool:
    if not parts or not patterns:
        return not parts and not patterns
    if patterns[0] == "**":
        return len(patterns) == 1 or any(_parts_match(parts[skip:], patterns[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and _parts_match(parts[1:], patterns[1:])


def _is_data(file: str, pattern: str, base: str) -> bool:
    *folders, name = file.split("/")
    asked_for = f"{base}/{pattern}".split("/")
    passed_over = [folder for folder in folders if folder.startswith((".", "__"))]
    passed_over += [name] if name.startswith(".") or name in _NEVER_DATA else []
    return all(part in asked_for for part in passed_over)


def _config(request: Request, readme: str) -> Mapping[str, Any]:
    configs = _configs(readme) or {"default": {}}
    name = request.name
    if name is None:
        defaults = [key for key, config in configs.items() if key == "default" or config.get("default")]
        name = next(iter(configs if len(configs) == 1 else defaults), None)
    if name not in configs:
        if request.data_files or request.data_dir:
            return {}
        problem = f"has no configuration {name!r}" if name else "has several configurations, and none is the default"
        raise UnloadableError(
            f"the dataset {request.path} {problem}",
            help=f"Name one of these in dataset_config, or in a mixture's name: {', '.join(list(configs)[:20])}.",
        )
    if options := sorted(map(str, configs[name].keys() - _PLAIN_CONFIG_KEYS)):
        raise UnreadError(f"the card of {request.path} gives its loader options of its own: {', '.join(options)}")
    return configs[name]


def _configs(readme: str) -> dict[str, dict[str, Any]]:
    front_matter = _FRONT_MATTER.match(readme)
    if not front_matter or "configs" not in front_matter[1]:
        return {}
    try:
        listed = yaml.safe_load(front_matter[1]).get("configs") or ()
        return {str(config["config_name"]): dict(config) for config in listed}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise UnloadableError(
            "the dataset's README.md starts with YAML whose `configs` cannot be read",
            help="Make it a list of entries that each have a config_name and data_files.",
        ) from None


def _patterns(data_files: Any) -> dict[str, list[str]]:
    if isinstance(data_files, list) and all(isinstance(entry, Mapping) for entry in data_files):
        data_files = {entry.get("split"): entry.get("path") for entry in data_files}
    by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    patterns = {str(split): value if isinstance(value, list) else [value] for split, value in by_split.items()}
    if not all(isinstance(pattern, str) for listed in patterns.values() for pattern in listed):
        raise UnloadableError(
            "data_files holds something other than paths", help="Give a path, a list of paths, or paths by split."
        )
    return patterns


def _matches(patterns: list[str], data_in: Glob, request: Request) -> list[str]:
    files: list[str] = []
    for pattern in patterns:
        if "://" in pattern:
            raise UnreadError("its data_files are URLs")
        found = data_in(pattern)
        if not found and not set("*[]") & set(pattern):
            raise AbsentError(f"the data file {pattern} of {request.path} does not exist")
        files += found
    return files


def _splits_by_name(files: list[str], base: str) -> dict[str, list[str]]:
    root = PurePosixPath(base)
    inner = {file: PurePosixPath(file).relative_to(root) for file in files}
    shards: dict[str, list[str]] = {}
    for file, path in inner.items():
        if shard := _SHARD.fullmatch(str(path)):
            shards.setdefault(shard["split"], []).append(file)
    folders = {file: "".join(f"{part}." for part in path.parts[:-1]) for file, path in inner.items()}
    names = {file: path.name for file, path in inner.items()}
    shards = {split: shards[split] for split in (*_SPLIT_KEYWORDS, *shards) if split in shards}
    return shards or _by_keyword(folders) or _by_keyword(names) or {"train": files}


def _by_keyword(texts: Mapping[str, str]) -> dict[str, list[str]]:
    """In upstream's order, since the first file decides the columns."""
    splits = {}
    for split, keywords in _SPLIT_KEYWORDS.items():
        patterns = [f"{before}{keyword}{_SEPARATOR}" for keyword in keywords for before in ("^", _SEPARATOR)]
        files = [file for pattern in patterns for file, text in texts.items() if re.search(pattern, text)]
        if files:
            splits[split] = list(dict.fromkeys(files))
    return splits


def _likeliest_loader(files: list[str], request: Request) -> str:
    counts = Counter(suffix for file in files for suffix in PurePosixPath(file).suffixes)
    if counts[".jpg"] + counts[".jpeg"] + counts[".png"] > max(counts[suffix] for suffix in LOADERS):
        raise UnreadError(f"`datasets` takes {request.path} for a folder of images")
    likeliest = max(LOADERS, key=counts.__getitem__)
    if counts[likeliest]:
        return LOADERS[likeliest]
    if capitalized := next((file for file in files if loader_of(file.lower())), None):
        raise UnloadableError(
            f"`datasets` does not recognize {capitalized} in {request.path}", help="Write its extension in lower case."
        )
    if files:
        raise UnreadError(f"{request.path} holds no JSON, CSV, Parquet or Arrow files")
    raise AbsentError(f"the dataset {request.path} holds no data files")
