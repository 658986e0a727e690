"""The child process. It loads the data as TRL's script does. Source: TRL's scripts/."""

import os
import pickle
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pandas

from grpo_launch.data.image_headers import files_of, with_headers
from grpo_launch.data.loader import limits
from grpo_launch.data.loader.failures import explain
from grpo_launch.data.loader.protocol import Batch, Files, LoadError, Reply, Request, Splits

_BATCH_ROWS = 128
_MAPPED_ROWS = 16_384


def main() -> None:
    request, scratch = pickle.load(sys.stdin.buffer)
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no reply
    try:
        for reply in replies(request, scratch):
            pickle.dump(reply, pipe)
            pipe.flush()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # the launcher may have been killed


def replies(request: Request, scratch: str) -> Iterator[Reply]:
    builders: list[Any] = []
    caveat = None  # why a failure here may not be the run's
    if any(call.hub == "unreachable" for call in request.calls):
        caveat = "the Hub cannot be reached, and the cache does not serve"
    try:
        # The Hub's data is prepared where the run will find it. Local data is edited often, and would pile up there.
        calls = [{**call.arguments, "cache_dir": None if call.hub else scratch} for call in request.calls]
        builders = [datasets.load_dataset_builder(**{k: v for k, v in call.items() if k != "split"}) for call in calls]
        size = 0
        for call, builder in zip(request.calls, builders, strict=True):
            if request.is_streamed or not Path(builder.cache_dir, "dataset_info.json").exists():
                files = limits.fetch(builder, call, request)
                yield Files([] if call.hub else files)
                limits.check_line_lengths(builder, files)
                size += limits.size_of(builder, call)
        if is_too_large := not request.is_streamed and not limits.may_prepare(size, scratch):
            caveat = "it is too large to prepare for a plan, and cannot be read as a stream"
        if is_too_large or request.is_streamed:
            loaded = [b.as_streaming_dataset(call.get("split")) for b, call in zip(builders, calls, strict=True)]
        else:
            loaded = [datasets.load_dataset(**call) for call in calls]
        splits = {"train": _mixed(loaded, request)} if request.is_mixture else loaded[0]
        if not request.is_streamed:
            caveat = caveat or "it loads, but its rows cannot be read here"
        are_sampled = request.is_streamed and size > limits.STREAM_BYTES
        yield Splits(tuple(map(str, splits)), are_sampled, any(map(_shifts_columns, builders)))
        for name in filter(splits.__contains__, request.splits):
            batches = _batches(splits[name], request.columns)
            for batch in islice(batches, request.sample_rows // _BATCH_ROWS + 1 if are_sampled else None):
                if files := list(files_of(batch)):
                    yield Files(files)
                yield batch
            yield []
    except Exception as error:
        failure = error if isinstance(error, LoadError) else explain(error, builders)
        yield LoadError("unread", f"{caveat}: {failure.message}") if caveat else failure


def _mixed(parts: list[Any], request: Request) -> Any:
    calls = request.calls
    parts = [p if c.columns is None else p.select_columns(c.columns) for p, c in zip(parts, calls, strict=True)]
    if total_fraction := sum(call.fraction or 0 for call in calls):
        weighted = [(part, (call.fraction or 0) / total_fraction) for part, call in zip(parts, calls, strict=True)]
        rows = min(len(part) / weight for part, weight in weighted if weight)
        parts = [part.select(range(round(weight * rows))) for part, weight in weighted]
    mixed = datasets.concatenate_datasets(parts)
    if request.test_size is not None and isinstance(mixed, datasets.Dataset):
        mixed.train_test_split(test_size=request.test_size, shuffle=False)  # only to see that it can be done
    return mixed


def _shifts_columns(builder: Any) -> bool:
    """pandas takes the fields that a header has no names for as an index, from the left."""
    files = limits.files_of(builder) if builder.name == "csv" else []
    with suppress(OSError, ValueError):
        for path in filter(os.path.isfile, files[:1]):
            options = builder.config.pd_read_csv_kwargs | {"chunksize": None, "nrows": 1, "dtype": str}
            if options["index_col"] is None:
                return not isinstance(pandas.read_csv(path, **options).index, pandas.RangeIndex)
    return False


def _batches(dataset: Any, wanted: Sequence[str]) -> Iterator[Batch]:
    _leave_media_encoded(dataset.info.features)
    names = dataset.column_names or ()  # a stream may not know them
    if isinstance(dataset, datasets.Dataset):
        dataset = dataset.select_columns([name for name in names if name in wanted] or names[:1])
        tables = chain.from_iterable(part.iter(_BATCH_ROWS) for part in _mapped_in_parts(dataset))
    else:
        tables = dataset.iter(_BATCH_ROWS)
    for table in tables:
        blank = dict.fromkeys(names or table)
        rows = (zip(table, values, strict=True) for values in zip(*table.values(), strict=False))
        yield [with_headers(blank | {name: value for name, value in row if name in wanted}) for row in rows]


def _mapped_in_parts(dataset: Any) -> Iterator[Any]:
    """Pages of a mapped file stay resident once read. A dataset is pickled as its paths, so a copy maps them anew."""
    pickled = pickle.dumps(dataset)
    for start in range(0, len(dataset), _MAPPED_ROWS):
        yield pickle.loads(pickled).select(range(start, min(start + _MAPPED_ROWS, len(dataset))))


def _leave_media_encoded(feature: Any) -> None:
    """An image then comes as its bytes and its path."""
    if isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_media_encoded(feature.feature)
    elif hasattr(feature, "decode") and "bytes" in str(feature.pa_type):
        feature.decode = False
