"""From a recipe's keys to the rows that TRL's script would train and evaluate on. Source: scripts/utils.py of TRL."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_launch.facts.text import Data, Obstacle
from grpo_launch.frozen import frozen
from grpo_launch.probe.text.errors import UnloadableError, UnreadError
from grpo_launch.probe.text.layout import Request
from grpo_launch.probe.text.prompts import SAMPLE_ROWS, Codec, Convention, Progress, Row, scan_split
from grpo_launch.probe.text.rows import read_rows
from grpo_launch.probe.text.stores import Store, misread_saved_splits, open_store
from grpo_launch.recipe.job import Job
from grpo_launch.stack import trl_text
from grpo_launch.units import GIB

STREAM_LIMIT_BYTES = 2 * GIB  # a larger stream is only sampled: the run may never read most of it

_ENTRY_TYPES: Mapping[str, Any] = {
    "path": str,
    "name": str,
    "data_dir": str,
    "data_files": str | list | dict,
    "split": str,
    "columns": list,
    "fraction": int | float,
}
_SLICE = re.compile(r"\s*(?P<split>[\w.]+)(\[(?P<start>-?\d[\d_]*%?)?:(?P<stop>-?\d[\d_]*%?)?\])?\s*")


@frozen
class _Slice:
    loader: str
    files: tuple[Path, ...]
    start: str | None = None  # as in `train[-100:]`
    stop: str | None = None
    in_percent: bool = False

    def rows(self) -> Iterator[Row]:
        return islice(self._all_rows(), self._index(self.start), self._index(self.stop))

    def _all_rows(self) -> Iterator[Row]:
        return (row for file in self.files for row in read_rows(file, self.loader))

    def _index(self, bound: str | None) -> int | None:
        if bound is None:
            return None
        number = int(bound.replace("_", "").removesuffix("%"))
        count = sum(1 for _ in self._all_rows()) if self.in_percent or number < 0 else 0
        index = round(number * count / 100) if self.in_percent else min(number, sys.maxsize)
        return max(0, index + count if index < 0 else index)


@frozen
class _Part:
    """One dataset of a mixture."""

    slices: tuple[_Slice, ...]
    columns: tuple[str, ...] | None = None
    fraction: float | None = None

    def rows(self) -> Iterator[Row]:
        rows = (row for piece in self.slices for row in piece.rows())
        return rows if self.columns is None else _selected(rows, self.columns)


@frozen
class Source:
    """The data, found but not yet read."""

    outline: Data  # without its splits
    train: tuple[str, tuple[_Part, ...]] | None = None
    evaluation: tuple[str, tuple[_Part, ...]] | None = None
    test_size: float | None = None
    alike: _Slice | None = None  # files that are loaded together, whichever splits are used

    @property
    def files(self) -> list[Path]:
        parts = [part for split in (self.train, self.evaluation) if split for part in split[1]]
        slices = [*(piece for part in parts for piece in part.slices), *filter(None, [self.alike])]
        return list(dict.fromkeys(file for piece in slices for file in piece.files))

    def read(self, codec: Codec | None, convention: Convention, progress: Progress | None) -> Data:
        try:
            if self.alike:
                _require_no_new_columns(self.alike)
            return self._scan(codec, convention, progress)
        except UnloadableError as error:
            return replace(self.outline, obstacle=error.obstacle)

    def _scan(self, codec: Codec | None, convention: Convention, progress: Progress | None) -> Data:
        is_endless = self.outline.is_streamed and sum(file.stat().st_size for file in self.files) > STREAM_LIMIT_BYTES
        limit = SAMPLE_ROWS if is_endless else None
        train = evaluation = None
        if self.train:
            name, parts = self.train
            train = scan_split(name, _mixed(parts), codec, convention, row_limit=limit, progress=progress)
        rows = train.rows if train else 0
        if self.evaluation:
            name, parts = self.evaluation
            onward = None if progress is None else lambda count: progress(rows + count)
            evaluation = scan_split(name, _mixed(parts), codec, convention, row_limit=limit, progress=onward)
        size = self.test_size or 0
        held_out = math.ceil(size * rows if size < 1 else min(size, rows))
        return replace(self.outline, train=train, evaluation=evaluation, held_out_rows=held_out)


def find_source(job: Job) -> Source:
    mixture, name = job.value("datasets"), job.value("dataset_name")
    key = "datasets" if mixture else "dataset_name"
    is_streamed = job.value("streaming" if mixture else "dataset_streaming") is True
    is_streamed &= job.stack.has(trl_text.SCRIPT_HONOURS_STREAMING)
    outline = Data("the mixture" if mixture else str(name), key, (), is_streamed=is_streamed)
    try:
        return _mixture(job, outline, mixture) if mixture else _single(job, outline)
    except UnloadableError as error:
        return Source(replace(outline, obstacle=error.obstacle))


def _wanted_splits(job: Job) -> dict[str, str]:
    wanted = {"dataset_train_split": str(job.value("dataset_train_split") or "train")}
    if job.settings.evaluates:
        wanted["dataset_test_split"] = str(job.value("dataset_test_split") or "test")
    return wanted


def _single(job: Job, outline: Data) -> Source:
    config = job.value("dataset_config")
    store = open_store(Request(outline.name, None if config is None else str(config), token=_token(job)))
    found, missing = {}, {}
    for key, split in _wanted_splits(job).items():
        if piece := _slice_of(store, split):
            found[key] = (split, (_Part((piece,)),))
        else:
            missing[key] = split
    obstacle = store.obstacle
    if "datasets" in job.stack.stated and job.stack.has(trl_text.SAVED_SPLITS_ARE_MISREAD):
        obstacle = obstacle or misread_saved_splits(Path(outline.name), store)
    outline = replace(outline, split_names=tuple(store.layout.splits), missing_splits=missing, obstacle=obstacle)
    is_loaded_whole = len(store.inferred_from) > 1 and not outline.is_streamed
    alike = _Slice(store.layout.loader, store.inferred_from) if is_loaded_whole else None
    return Source(outline, found.get("dataset_train_split"), found.get("dataset_test_split"), alike=alike)


def _token(job: Job) -> str | None:
    return job.inherited.secret_env.get("HF_TOKEN")


def _slice_of(store: Store, split: str) -> _Slice | None:
    files = tuple(store.fetch(store.layout.splits.get(split, ())))
    return _Slice(store.layout.loader, files) if files else None


def _mixture(job: Job, outline: Data, entries: Any) -> Source:
    parts = tuple(
        _part(_checked(entry), _token(job)) for entry in (entries if isinstance(entries, list) else [entries])
    )
    test_size = job.value("test_split_size")
    test_size = test_size if isinstance(test_size, int | float) and test_size > 0 else None
    names = ("train", "test") if test_size else ("train",)
    missing = {key: split for key, split in _wanted_splits(job).items() if split not in names}
    obstacle = _conflict([part.fraction for part in parts], test_size, outline.is_streamed)
    outline = replace(outline, split_names=names, missing_splits=missing, obstacle=obstacle)
    # The test rows are drawn at random, so any row may be trained on, and all are measured as one split.
    return Source(outline) if obstacle else Source(outline, ("train", parts), test_size=test_size)


def _conflict(fractions: list[float | None], test_size: float | None, is_streamed: bool) -> Obstacle | None:
    given = [fraction for fraction in fractions if fraction is not None]
    if given and not (len(given) == len(fractions) and min(given) >= 0 and 0 < sum(given) < math.inf):
        return Obstacle("the mixture's fractions are not all set and positive", "Give one to every dataset or to none.")
    if is_streamed and (given or test_size):
        key = "fraction" if given else "test_split_size"
        return Obstacle(f"{key} needs the number of rows, which a stream lacks", f"Remove {key} or streaming.")
    return None


def _checked(entry: Any) -> Mapping[str, Any]:
    help = f"Each entry has a path, and may have {', '.join(list(_ENTRY_TYPES)[1:])}."
    if not isinstance(entry, Mapping) or not entry.get("path"):
        raise UnloadableError("an entry of datasets has no path", help=help)
    for key, value in entry.items():
        if key not in _ENTRY_TYPES:
            raise UnloadableError(f"the entry {entry['path']} of datasets has the unknown key {key}", help=help)
        if value is not None and not isinstance(value, _ENTRY_TYPES[key]):
            raise UnloadableError(f"{key} in the entry {entry['path']} of datasets has the wrong type", help=help)
    return entry


def _part(entry: Mapping[str, Any], token: str | None) -> _Part:
    store = open_store(Request(entry["path"], entry.get("name"), entry.get("data_dir"), entry.get("data_files"), token))
    if store.obstacle:
        raise UnloadableError(store.obstacle.message, help="Give the format as its path, and the files as data_files.")
    slices = []
    for spec in (entry.get("split") or "train").split("+"):
        match = _SLICE.fullmatch(spec)
        if match is None or match["split"] == "all":
            raise UnreadError(f"the split {spec} of {entry['path']} is written in a way that is not followed")
        piece = _slice_of(store, match["split"])
        if piece is None:
            raise UnloadableError(
                f"{entry['path']} in the mixture has no files for the split {match['split']}",
                help=f"Check its data_files, or set its split to one of: {', '.join(store.layout.splits)}.",
            )
        slices.append(replace(piece, start=match["start"], stop=match["stop"], in_percent="%" in spec))
    columns = entry.get("columns")
    return _Part(tuple(slices), None if columns is None else tuple(map(str, columns)), entry.get("fraction"))


def _selected(rows: Iterator[Row], columns: Sequence[str]) -> Iterator[Row]:
    seen: dict[str, Any] = {}
    for row in rows:
        seen.update(row)
        yield {name: row[name] for name in columns if name in row}
    if seen and (missing := [name for name in columns if name not in seen]):
        raise UnloadableError(
            f"the mixture selects the column {missing[0]} from a dataset that has only {', '.join(seen)}",
            help="Take it out of that entry's columns.",
        )


def _require_no_new_columns(together: _Slice) -> None:
    """`datasets` takes the columns from the first file, and fails on a later one that has more."""
    first, *others = together.files
    first_rows, known = read_rows(first, together.loader), set[str]()
    for file in others:
        columns = next(read_rows(file, together.loader), {})
        while not known.issuperset(columns) and (row := next(first_rows, None)) is not None:
            known.update(row)
        if known and (new := [name for name in columns if name not in known]):
            raise UnloadableError(
                f"{file} has the column {new[0]}, which {first} lacks",
                help="Give all the files the same columns, or move those that are not data out of the folder.",
            )


def _mixed(parts: Sequence[_Part]) -> Iterator[Row]:
    for part, quota in zip(parts, _quotas(parts), strict=True):
        yield from islice(part.rows(), quota)


def _quotas(parts: Sequence[_Part]) -> Sequence[int | None]:
    """The largest mixture in the given proportions that repeats no row."""
    fractions = [part.fraction or 0 for part in parts]
    if not any(fractions):
        return [None] * len(parts)
    weights = [fraction / sum(fractions) for fraction in fractions]
    total = min(sum(1 for _ in part.rows()) / weight for part, weight in zip(parts, weights, strict=True) if weight)
    return [round(weight * total) for weight in weights]
