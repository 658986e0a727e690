"""The rows of a data file, one at a time, as the `datasets` loader of its format would give them."""

import csv
import importlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from grpo_launch.errors import InputError
from grpo_launch.findings import Place
from grpo_launch.probe.text.errors import UnreadError
from grpo_launch.probe.text.prompts import IMAGE_COLUMNS, Row
from grpo_launch.units import MIB

ROW_LIMIT_BYTES = 64 * MIB

_CHUNK_CHARACTERS = MIB
_ARROW_BATCH_ROWS = 256
_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_OTHER_COMPRESSIONS = (".zst", ".zstd", ".lz4", ".zip", ".tar")
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MISSING_TO_PANDAS = frozenset(
    ("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA")
) | {"NULL", "NaN", "None", "n/a", "nan", "null"}
_SAVE_AS_UTF8 = "Save it as UTF-8, which is all that `datasets` reads."
_MEND_JSON = "Write one JSON object on each line, or one array of objects."


def read_rows(path: Path, loader: str) -> Iterator[Row]:
    """Parquet and Arrow rows hold only the values that planning needs; their other columns are None."""
    if loader not in _READERS or path.suffix in _OTHER_COMPRESSIONS:
        raise UnreadError(f"{path.name} is in a format that only the run itself can read")
    try:
        _refuse_stand_ins(path, loader)
        yield from _READERS[loader](path)
    except RecursionError:
        _refuse(path, None, "is nested too deeply", _MEND_JSON)
    except _damage_errors() as error:
        cause = getattr(error, "strerror", None) or error
        _refuse(path, None, f"cannot be read: {cause}", "Check that it is whole, and is what its name says.")


def _damage_errors() -> tuple[type[Exception], ...]:
    import lzma
    import zlib

    return OSError, EOFError, ValueError, zlib.error, lzma.LZMAError  # pyarrow's own derive from these


def _refuse(path: Path, line: int | None, problem: str, help: str) -> NoReturn:
    raise InputError(f"the data file {path.name} {problem}", help=help, place=Place(str(path), line))


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    module = _COMPRESSION_MODULES.get(path.suffix)
    file: IO[Any] = (importlib.import_module(module).open if module else open)(path, mode, **options)
    return file


def _open_text(path: Path) -> IO[str]:
    # Bad bytes become surrogates, so that they are found on a known line.
    return _open(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="")


def _refuse_stand_ins(path: Path, loader: str) -> None:
    with _open(path, "rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        _refuse(path, None, "is a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`.")
    if loader in ("parquet", "arrow"):
        return
    if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise UnreadError(f"{path.name} is compressed, though its name does not say so")
    if head.startswith(_WIDE_MARKS) or b"\0" in head[:4]:
        _refuse(path, None, "is UTF-16 or UTF-32 text", _SAVE_AS_UTF8)


def _has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def _lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT_BYTES), ""), start=1):
            if len(line) == ROW_LIMIT_BYTES:
                _refuse(path, number, f"has a line of over {ROW_LIMIT_BYTES // MIB} MiB", "Shorten or split it.")
            if _has_surrogate(line):
                _refuse(path, number, "is not UTF-8 text", _SAVE_AS_UTF8)
            yield line


class _JsonStream:
    """JSON values, one after another, from a file of any size."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self._lines_passed = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self) -> Row:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_be_cut = "\n" not in self._text[error.pos :]
                if not (may_be_cut and self._read_more()):
                    self.refuse(f"is not valid JSON: {error.msg.removesuffix(' at')}", at=error.pos)
        if not isinstance(value, dict):
            self.refuse("holds a row that is not a JSON object")
        escapes_surrogates = _ESCAPED_SURROGATE.search(self._text, self._at, end)
        if escapes_surrogates and _has_surrogate(json.dumps(value, ensure_ascii=False)):
            self.refuse("holds half of an escaped character", help="Remove the lone \\ud800 to \\udfff escape.")
        self._at = end
        return value

    def refuse(self, problem: str, *, at: int | None = None, help: str = _MEND_JSON) -> NoReturn:
        line = self._lines_passed + self._text.count("\n", 0, self._at if at is None else at) + 1
        _refuse(self._path, line, problem, help)

    def _read_more(self) -> bool:
        kept_characters = len(self._text) - self._at
        if kept_characters >= ROW_LIMIT_BYTES:
            self.refuse(f"has a row of over {ROW_LIMIT_BYTES // MIB} MiB")
        more = self._file.read(max(_CHUNK_CHARACTERS, kept_characters))
        if not more:
            return False
        self._lines_passed += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        if not more.isascii() and (bad := _SURROGATE.search(self._text)):
            self.refuse("is not UTF-8 text", at=bad.start(), help=_SAVE_AS_UTF8)
        return True


def _json_rows(path: Path) -> Iterator[Row]:
    with _open_text(path) as file:
        stream = _JsonStream(path, file)
        if not stream.skip("["):
            while stream.peek():
                yield stream.row()
            return
        while not stream.skip("]"):
            yield stream.row()
            if not stream.skip(",") and stream.peek() != "]":
                stream.refuse("is not valid JSON: Expecting ',' or ']'")
        if stream.peek():
            stream.refuse("goes on after its array ends")


def _csv_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT_BYTES))
    is_finished = False

    def lines() -> Iterator[str]:
        nonlocal is_finished
        yield from _lines(path)
        is_finished = True

    reader = csv.reader(lines(), delimiter="\t" if ".tsv" in path.suffixes else ",")
    header: list[str] = []
    first_line = 1
    try:
        for fields in reader:
            if is_finished:  # only an open quotation makes the reader look past the last line
                _refuse(path, first_line, "opens a quotation that never ends", 'Write a " inside a field as "".')
            if header and len(fields) > len(header):
                _refuse(path, first_line, *_too_many_fields(header, fields))
            if len(fields) > 1 or "".join(fields).strip():
                if header:
                    values = (None if value in _MISSING_TO_PANDAS else value for value in fields)
                    yield dict.fromkeys(header) | dict(zip(header, values, strict=False))
                header = header or fields
            first_line = reader.line_num + 1
    except csv.Error as error:
        _refuse(path, first_line, f"is not valid CSV: {error}", "Save it again as UTF-8 CSV, with commas.")


def _too_many_fields(header: list[str], fields: list[str]) -> tuple[str, str]:
    for separator, name in ((";", "semicolons"), ("\t", "tabs")):
        if separator in header[0]:
            return f"is separated by {name}", "Save it with commas, which is what `datasets` expects of a .csv file."
    problem = f"has a row of {len(fields)} fields under a header of {len(header)}"
    return problem, "Start the file with its header, and put quotes around a field that holds a comma."


def _text_rows(path: Path) -> Iterator[Row]:
    return ({"text": line.rstrip("\r\n")} for line in _lines(path))


def _pyarrow(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnreadError("reading Parquet and Arrow files takes pyarrow: pip install pyarrow") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    with _pyarrow("pyarrow.parquet").ParquetFile(path, pre_buffer=False, buffer_size=MIB) as file:
        names = file.schema_arrow.names
        wanted = ["prompt"] if "prompt" in names else []
        for batch in file.iter_batches(_ARROW_BATCH_ROWS, columns=wanted, use_threads=False):
            yield from _batch_rows(batch, names)


def _arrow_rows(path: Path) -> Iterator[Row]:
    ipc = _pyarrow("pyarrow.ipc")
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # unlike Parquet, Arrow data is used as it lies
            for start in range(0, batch.num_rows, _ARROW_BATCH_ROWS):
                yield from _batch_rows(batch.slice(start, _ARROW_BATCH_ROWS), reader.schema.names)


def _batch_rows(batch: Any, names: list[str]) -> Iterator[Row]:
    blank = {name: True if name in IMAGE_COLUMNS else None for name in names}
    if "prompt" not in names:
        yield from [blank] * batch.num_rows
        return
    column = batch.column("prompt")
    is_json = "arrow.json" in str(column.type)  # how `datasets` stores messages whose keys or types differ
    for prompt in column.to_pylist():
        yield {**blank, "prompt": _decode_json_parts(prompt, column.type) if is_json else prompt}


def _decode_json_parts(value: Any, arrow_type: Any) -> Any:
    if isinstance(value, list):
        return [_decode_json_parts(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decode_json_parts(item, arrow_type.field(name).type) for name, item in value.items()}
    is_json = value is not None and getattr(arrow_type, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "json": _json_rows,
    "csv": _csv_rows,
    "text": _text_rows,
    "parquet": _parquet_rows,
    "arrow": _arrow_rows,
}
