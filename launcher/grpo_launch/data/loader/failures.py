"""Why `load_dataset` failed, and at which file and row, which its own errors leave out. This decides no verdict."""

import json
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import datasets
import pandas
import pyarrow

from grpo_launch.data.loader.limits import files_of, open_decompressed
from grpo_launch.data.loader.protocol import LoadError

_NETWORK_PACKAGES = ("aiohttp", "httpcore", "httpx", "httpx2", "huggingface_hub", "requests", "urllib3")
_SAVE_AS_UTF8 = "Save it as UTF-8, which is all that `datasets` reads."
_FIX_JSON = "Write one JSON object on each line, or one array of objects."
_CSV_HELP = 'Start the file with its header, separate fields with commas, and put quotes around a field with a , or ".'
_COLUMNS_HELP = (
    "`datasets` takes the columns and their types from the first rows of the first file. "
    "Give every row the same ones, and move files that are not data out of the folder."
)
_HELP_BY_ERROR = {
    "DataFilesNotFoundError": "Give the data files a lower-case extension such as .jsonl, .csv or .parquet.",
    "NonMatchingSplitsSizesError": "Correct or remove dataset_info in the dataset's README.md: its row counts differ.",
    "ExpectedMoreSplitsError": "Correct or remove dataset_info in the dataset's README.md: its splits differ.",
    "UnexpectedSplitsError": "Correct or remove dataset_info in the dataset's README.md: its splits differ.",
}


def explain(error: BaseException, builders: list[Any]) -> LoadError:
    chain = list(_causes(error))
    name, said = type(error).__name__, _summary(chain[-1] if "Generation" in type(error).__name__ else error)
    if isinstance(error, ConnectionError) or type(error).__module__.partition(".")[0] in _NETWORK_PACKAGES:
        return LoadError("unread", f"it cannot be downloaded ({name})")  # the text can hold a token or a signed URL
    if isinstance(error, FileNotFoundError) and name not in _HELP_BY_ERROR:
        return LoadError("absent", said)
    if local := next(filter(_is_this_machines, chain), None):
        return LoadError("unread", f"`datasets` cannot load it here: {_summary(local)}")
    if failure := _in_files(_variables(chain), builders, said):
        return failure
    if empty := re.search(r'Instruction "(.*)" corresponds to no data', said):
        return LoadError("unloadable", f"the split {empty[1]} has no rows", "Remove its files, or give them rows.")
    help = _HELP_BY_ERROR.get(name, "Check the dataset's files and README.md, and the keys that name it.")
    return LoadError("unloadable", f"load_dataset fails: {said}", help)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if "Generation" in type(error).__name__ else None)


def _summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _is_this_machines(error: BaseException) -> bool:
    """A missing package, a full disk, or a loading script, which a plan never runs."""
    is_the_systems = isinstance(error, OSError) and (error.errno is not None or "disk space" in str(error))
    return is_the_systems or isinstance(error, ImportError | MemoryError) or "trust_remote_code" in str(error)


def _variables(chain: list[BaseException]) -> dict[str, Any]:
    """The locals of the calls that failed, and of the generator that fed them. Nothing else records where it was."""
    frames = [frame for error in chain for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames += filter(None, [getattr(frame.f_locals.get("generator"), "gi_frame", None) for frame in frames])
    upstreams = [frame for frame in frames if frame.f_globals["__name__"].startswith("datasets.")]
    return {name: value for frame in upstreams for name, value in frame.f_locals.items()}


def _in_files(variables: dict[str, Any], builders: list[Any], said: str) -> LoadError | None:
    last_read = str(variables.get("file", "")).rpartition("::")[2]  # gzip://train.jsonl::/data/train.jsonl.gz
    streamed = (builder for builder in builders if last_read in files_of(builder))
    if (builder := variables.get("builder_instance") or next(streamed, None)) is None:
        return None
    features = builder.info.features or getattr(variables.get("writer"), "_features", None)
    for path in filter(os.path.isfile, dict.fromkeys([last_read, *files_of(builder)])):
        try:
            _check_bytes(path, is_text=builder.name in ("json", "csv", "text"))
            if builder.name in ("json", "csv") and (path == last_read or "writer" in variables):
                rows = _json_rows(path) if builder.name == "json" else _csv_rows(path, builder.config)
                _check_rows(path, enumerate(rows, start=1), features)
        except LoadError as error:
            return error
        except Exception:  # such as a cut archive, of which upstream's message says enough
            pass
        if path == last_read and re.search(r"(?i)cast|convert|failed to parse|column", said):
            return LoadError("unloadable", f"the columns of {path} do not load: {said}", _COLUMNS_HELP)
        if path == last_read:
            message = f"the data file {Path(path).name} cannot be read: {said}"
            return LoadError("damaged", message, "Check that it is whole, and is what its name says.", path)
    return None


def _refuse(path: str, line: int | None, problem: str, help: str) -> NoReturn:
    raise LoadError("damaged", f"the data file {Path(path).name} {problem}", help, path, line)


def _check_bytes(path: str, *, is_text: bool) -> None:
    with open_decompressed(path) as file:
        head = file.read(64)
    if not head.strip():
        raise LoadError("unloadable", f"{path} is empty", "Remove it, or give it rows.")
    if head.startswith(b"version https://git-lfs"):
        _refuse(path, None, "is a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`.")
    if not is_text:
        return
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:4]:
        _refuse(path, None, "is UTF-16 or UTF-32 text", _SAVE_AS_UTF8)
    with open_decompressed(path) as file:
        for number, line in enumerate(file, start=1):
            try:
                line.decode()
            except UnicodeError:
                _refuse(path, number, "is not UTF-8 text", _SAVE_AS_UTF8)


def _json_rows(path: str) -> Iterator[dict[str, Any]]:
    with open_decompressed(path) as file:
        is_one_value = re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", file.read(64))
    with open_decompressed(path) as file:
        for number, text in enumerate([file.read()] if is_one_value else file, start=1):
            try:
                value = json.loads(text.rstrip() or b"[]")
                json.dumps(value, ensure_ascii=False).encode()
            except json.JSONDecodeError as error:
                problem = f"is not valid JSON: {error.msg.removesuffix(' at')}"
                _refuse(path, number + error.lineno - 1, problem, _FIX_JSON)
            except UnicodeError:
                _refuse(path, number, "holds half of an escaped character", "Remove the lone \\ud800 to \\udfff.")
            for row in value if isinstance(value, list) else [value]:
                if not isinstance(row, dict):
                    _refuse(path, number, "holds a row that is not a JSON object", _FIX_JSON)
                yield row


def _csv_rows(path: str, config: Any) -> Iterator[dict[str, Any]]:
    with open_decompressed(path) as file:
        try:
            for frame in pandas.read_csv(file, iterator=True, dtype=str, **config.pd_read_csv_kwargs):
                yield from pyarrow.Table.from_pandas(frame, preserve_index=False).to_pylist()
        except pandas.errors.ParserError as error:
            place = re.search(r"(line|row) (\d+)", str(error))
            line = int(place[2]) + (place[1] == "row") if place else None
            _refuse(path, line, f"is not valid CSV: {_summary(error).rpartition('error: ')[2]}", _CSV_HELP)


def _check_rows(path: str, rows: Iterator[tuple[int, dict[str, Any]]], features: Any) -> None:
    """Upstream's cast is tried on many rows at once, and then on each of those that it failed on."""
    not_a_number = None
    while batch := dict(islice(rows, 1000)):
        if features and _misfit(list(batch.values()), features):
            for number, row in batch.items():
                if problem := _misfit([row], features):
                    raise LoadError("unloadable", f"row {number:,} of {path} {problem}", _COLUMNS_HELP)
        not_a_number = not_a_number or next((number for number, row in batch.items() if _holds_nan(row)), None)
    if not_a_number:
        message = f"row {not_a_number:,} of {path} holds NaN or Infinity"
        raise LoadError("unloadable", message, "JSON has neither: write null.")


def _misfit(rows: list[dict[str, Any]], features: Any) -> str | None:
    for column in dict.fromkeys(name for row in rows for name in row):
        if column not in features:
            return f"has the column {column}, which the first rows lack"
        values, feature = [row.get(column) for row in rows], features[column]
        if "Json" in repr(feature):  # it takes any value
            continue
        try:
            datasets.table.cast_array_to_feature(pyarrow.array(values), feature)
        except (TypeError, ValueError, OverflowError, NotImplementedError):
            return f"has {values[0]!r:.60} in the column {column}, whose type is {getattr(feature, 'dtype', feature)}"
    return None


def _holds_nan(row: dict[str, Any]) -> bool:
    with suppress(ValueError):
        return not json.dumps(row, allow_nan=False)
    return True
