"""From a recipe's keys to the calls of `load_dataset` that TRL's script would make, and what comes of them."""

import glob
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.data.errors import AbsentError, UnloadableError, UnreadError
from grpo_launch.data.image_headers import IMAGE_COLUMNS
from grpo_launch.data.loader import process
from grpo_launch.data.loader.protocol import Call, Files, LoadError, Request
from grpo_launch.data.origin import BUILDERS, locate
from grpo_launch.data.prompts import SAMPLE_ROWS, Codec, Convention, Progress, scan_split
from grpo_launch.errors import InputError
from grpo_launch.facts.text import Data, Obstacle, Split
from grpo_launch.findings import Change, Place
from grpo_launch.upstream import trl

_MEASURED_COLUMNS = ("prompt", *IMAGE_COLUMNS)
_ARGUMENT_TYPES = {"path": str, "name": str, "data_dir": str, "data_files": str | list | dict, "split": str}
_ENTRY_TYPES: Mapping[str, Any] = {**_ARGUMENT_TYPES, "columns": list, "fraction": int | float}


@dataclass
class Source:
    """The data, found but not yet read. Its repr and its files' stats are the key of its cached result."""

    outline: Data  # without its splits
    wanted: Mapping[str, str]  # the splits in use, by the recipe key that asks for each
    request: Request | None = None
    files: tuple[Path, ...] = ()
    token: str | None = field(default=None, repr=False)
    read_other_files: bool = False  # images, or what a dataset card names; a change in those would go unnoticed

    def read(self, codec: Codec | None, convention: Convention, progress: Progress | None) -> Data:
        if self.request is None:
            return self.outline
        try:
            with closing(self._replies(self.request)) as replies:
                return self._scan(self.request, replies, codec, convention, progress)
        except UnloadableError as error:
            return replace(self.outline, obstacle=self.outline.obstacle or error.obstacle)

    def _replies(self, request: Request) -> Any:
        variables = {"HF_TOKEN": self.token} if self.token else {}
        if any(call.hub == "unreachable" for call in request.calls):
            variables |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        watched = set(map(os.path.realpath, self.files))
        with closing(process.ask(request, variables)) as replies:
            for reply in replies:
                if isinstance(reply, LoadError):
                    raise _error(reply)
                if isinstance(reply, Files):
                    self.read_other_files |= not watched.issuperset(map(os.path.realpath, reply.paths))
                else:
                    yield reply

    def _scan(
        self,
        request: Request,
        replies: Iterator[Any],
        codec: Codec | None,
        convention: Convention,
        progress: Progress | None,
    ) -> Data:
        names, are_sampled, are_shifted = next(replies)
        splits: dict[str, Split] = {}
        onward = progress and (lambda count: progress(count + sum(split.rows for split in splits.values())))
        for name in filter(names.__contains__, request.splits):
            rows = chain.from_iterable(takewhile(bool, replies))
            limit = SAMPLE_ROWS if are_sampled else None
            splits[name] = scan_split(name, rows, codec, convention, row_limit=limit, progress=onward)
            list(rows)  # what a sample leaves of its last batch
        train, evaluation = (splits.get(self.wanted.get(f"dataset_{use}_split", "")) for use in ("train", "test"))
        held_out = 0
        if request.is_mixture:  # the test rows are drawn at random, so any may be trained on, and all are measured
            train, evaluation, size = splits["train"], None, request.test_size or 0
            held_out = math.ceil(size * train.rows if size < 1 else size)
            names = ("train", "test") if size else names
        missing = {key: split for key, split in self.wanted.items() if split not in names}
        found = replace(self.outline, split_names=names, missing_splits=missing, has_shifted_columns=are_shifted)
        return replace(found, train=train, evaluation=evaluation, held_out_rows=held_out)


def find_source(job: Job) -> Source:
    mixture, name = job.value("datasets"), str(job.value("dataset_name"))
    is_streamed = job.value("streaming" if mixture else "dataset_streaming") is True
    is_streamed &= job.stack.has(trl.SCRIPT_HONOURS_STREAMING)
    outline = Data("the mixture" if mixture else name, "datasets" if mixture else "dataset_name", ())
    outline = replace(outline, is_streamed=is_streamed)
    wanted = {"dataset_train_split": str(job.value("dataset_train_split") or "train")}
    if job.settings.evaluates:
        wanted["dataset_test_split"] = str(job.value("dataset_test_split") or "test")
    test_size = job.value("test_split_size") if mixture else None
    try:
        if mixture:
            calls = _mixture(mixture if isinstance(mixture, list) else [mixture], test_size, is_streamed)
        elif obstacle := _other_form(name):
            assert obstacle.suggestion is not None
            calls, outline = [Call(obstacle.suggestion.sets["datasets"][0])], replace(outline, obstacle=obstacle)
        else:
            _refuse_misread_splits(job, name)
            config = job.value("dataset_config")
            calls = [Call({"path": name, "name": None if config is None else str(config)})]
    except UnloadableError as error:
        return Source(replace(outline, obstacle=error.obstacle), wanted)
    token = job.launcher_config.secret_env.get("HF_TOKEN")
    located, files = zip(*(locate(call, token) for call in calls), strict=True)
    splits = ("train",) if mixture else tuple(dict.fromkeys(wanted.values()))
    request = Request(located, splits, _MEASURED_COLUMNS, SAMPLE_ROWS, bool(mixture), is_streamed, test_size)
    return Source(outline, wanted, request, tuple(chain.from_iterable(files)), token)


def _error(failure: LoadError) -> Exception:
    if failure.kind == "damaged":
        return InputError(failure.message, help=failure.help, place=Place(str(failure.file), failure.line))
    if failure.kind == "unloadable":
        return UnloadableError(failure.message, help=failure.help)
    return (AbsentError if failure.kind == "absent" else UnreadError)(failure.message)


def _other_form(name: str) -> Obstacle | None:
    """Data that `load_dataset` reads only when it is given the format and the files."""
    if os.path.isfile(name):
        builder = next((BUILDERS[suffix] for suffix in reversed(Path(name).suffixes) if suffix in BUILDERS), None)
        if builder is None:
            raise UnreadError(f"{name} is no JSON, CSV, Parquet or Arrow file")
        message = f"{name} is a file, but load_dataset takes a folder or a name on the Hub"
        help = "Name a folder that holds only this file, or list the file under `datasets:`."
        pattern = glob.escape(name)
    elif os.path.isfile(f"{name}/state.json"):
        message = f"{name} was written by Dataset.save_to_disk, which load_dataset refuses to read"
        help = "Export it with to_parquet, or list its Arrow files under `datasets:`."
        builder, pattern = "arrow", f"{glob.escape(str(Path(name)))}/data-*.arrow"
    else:
        return None
    sets = {"datasets": [{"path": builder, "data_files": pattern}]}
    return Obstacle(message, help, Change("the same rows, in a form that load_dataset reads", sets, ("dataset_name",)))


def _refuse_misread_splits(job: Job, name: str) -> None:
    is_misread = "datasets" in job.stack.stated and job.stack.has(trl.SAVED_SPLITS_ARE_MISREAD)
    is_saved = os.path.isfile(f"{name}/dataset_dict.json")
    if is_misread and is_saved and not any(Path(name).glob("*/data-00001-*.arrow")):
        raise UnloadableError(
            f"{name} was written by save_to_disk, and this release of `datasets` would load its state.json as the data",
            help="Use datasets 5.0 or later, or export each split with to_parquet.",
        )


def _mixture(entries: list[Any], test_size: Any, is_streamed: bool) -> list[Call]:
    calls = list(map(_entry, entries))
    given = [call.fraction for call in calls if call.fraction is not None]
    if given and not (len(given) == len(calls) and min(given) >= 0 and 0 < sum(given) < math.inf):
        raise UnloadableError(
            "the mixture's fractions are not all set and positive", help="Give one to every dataset or to none."
        )
    if is_streamed and (given or test_size is not None):
        key = "fraction" if given else "test_split_size"
        raise UnloadableError(
            f"{key} needs the number of rows, which a stream lacks", help=f"Remove {key} or streaming."
        )
    return calls


def _entry(entry: Any) -> Call:
    help = f"Each entry has a path, and may have {', '.join(list(_ENTRY_TYPES)[1:])}."
    if not isinstance(entry, Mapping) or not entry.get("path"):
        raise UnloadableError("an entry of datasets has no path", help=help)
    for key, value in entry.items():
        if key not in _ENTRY_TYPES:
            raise UnloadableError(f"the entry {entry['path']} of datasets has the unknown key {key}", help=help)
        if value is not None and not isinstance(value, _ENTRY_TYPES[key]):
            raise UnloadableError(f"{key} in the entry {entry['path']} of datasets has the wrong type", help=help)
    if obstacle := _other_form(entry["path"]):
        raise UnloadableError(obstacle.message, help="Give the format as its path, and the files as data_files.")
    arguments = {key: entry[key] for key in _ARGUMENT_TYPES if entry.get(key) is not None}
    return Call({"split": "train", **arguments}, entry.get("columns"), entry.get("fraction"))
