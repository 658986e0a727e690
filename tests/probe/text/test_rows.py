import codecs
import gzip
import json
import random
import sys
import tracemalloc

import pytest

from grpo_launch.errors import InputError
from grpo_launch.probe.text import rows as readers
from grpo_launch.probe.text.errors import UnreadError
from grpo_launch.probe.text.layout import loader_of
from grpo_launch.probe.text.prompts import Convention, scan_split
from tests.text_builders import chat, write, write_rows

ROWS = [{"prompt": f'héllo, "{number}"', "solution": "four"} for number in range(3)]
CLEAN = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "csv": "prompt,solution\n" + "".join(f'"héllo, ""{number}""",four\n' for number in range(3)),
}
HARMLESS = {
    "clean": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n\n") + "  \n").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}
REFUSED = [
    *[(kind, text.encode(encoding), "UTF-16") for kind, text in CLEAN.items() for encoding in ("utf-16", "utf-16-le")],
    *[(kind, text.encode("latin-1"), r":\d: .*not UTF-8") for kind, text in CLEAN.items()],
    ("jsonl", CLEAN["jsonl"][:-6], ":3: .*Unterminated string"),
    ("jsonl", '{"prompt": "a"}\n{"prompt": \'b\'}\n', ":2: .*not valid JSON"),
    ("jsonl", '{"prompt": "a"}\nnull\n', ":2: .*not a JSON object"),
    ("jsonl", '{"prompt": "\\ud800"}\n', "half of an escaped character"),
    ("jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ("json", CLEAN["json"][:-1], "Expecting ',' or ']'"),
    ("jsonl.gz", gzip.compress(CLEAN["jsonl"].encode(), mtime=0)[:-12], "cannot be read"),
    ("csv", "prompt,solution\na,b\na,b,c\n", ":3: .*3 fields under a header of 2"),
    ("csv", "prompt;solution\na;b\na, b;c\n", "semicolons"),
    ("csv", 'prompt,solution\n"a,1\nb,2\n', ":2: .*quotation that never ends"),
]
REFUSED_IDS = [f"{kind}-{number}" for number, (kind, _, _) in enumerate(REFUSED)]


def read(kind, content):
    path = write(f"files/train.{kind}", content)
    return list(readers.read_rows(path, loader_of(path.name)))


@pytest.mark.parametrize("variant", HARMLESS)
@pytest.mark.parametrize("kind", CLEAN)
def test_a_harmless_variant_gives_the_clean_rows(kind, variant):
    assert read(kind, HARMLESS[variant](CLEAN[kind])) == ROWS


@pytest.mark.parametrize(("kind", "content", "cause"), REFUSED, ids=REFUSED_IDS)
def test_a_faulty_file_is_refused_with_its_place_and_cause(kind, content, cause):
    with pytest.raises(InputError, match=cause):
        read(kind, content)


@pytest.mark.stack
@pytest.mark.filterwarnings("ignore")
def test_datasets_reads_and_refuses_the_same_files():
    datasets = pytest.importorskip("datasets")

    def load(folder, kind, content):
        write(f"{folder}/train.{kind}", content)
        return datasets.load_dataset(folder, cache_dir="prepared")["train"].to_list()

    for kind, text in CLEAN.items():
        for variant, save in HARMLESS.items():
            assert load(f"{kind}-{variant}", kind, save(text)) == ROWS
    for folder, (kind, content, _) in zip(REFUSED_IDS, REFUSED, strict=True):
        with pytest.raises(Exception):  # noqa: B017, PT011 - it has no one way to fail
            load(folder, kind, content)


@pytest.mark.parametrize("kind", CLEAN)
def test_compressed(kind):
    assert read(f"{kind}.gz", gzip.compress(CLEAN[kind].encode())) == ROWS


@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_a_row_may_straddle_any_chunk(kind, monkeypatch):
    for size in range(1, 40):
        monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", size)
        assert read(kind, CLEAN[kind]) == ROWS


def test_csv_cells_that_pandas_takes_for_missing():
    assert read("csv", "prompt,solution\nNA,x\ny\n") == [
        {"prompt": None, "solution": "x"},
        {"prompt": "y", "solution": None},
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_row_past_the_limit_is_refused(kind, monkeypatch):
    monkeypatch.setattr(readers, "ROW_LIMIT_BYTES", 1000)
    monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", 100)
    with pytest.raises(InputError, match="of over"):
        read(kind, json.dumps({"prompt": "x" * 5000}))


def test_deep_nesting_is_refused():
    with pytest.raises(InputError, match="nested too deeply"):
        read("jsonl", '{"prompt": ' + "[" * 200_000)


def columnar_files():
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import ipc, parquet

    table = pyarrow.Table.from_pylist([chat(number, solution="4") for number in range(1, 4)])
    sinks = {"parquet": pyarrow.BufferOutputStream(), "arrow": pyarrow.BufferOutputStream()}
    parquet.write_table(table, sinks["parquet"])
    with ipc.new_stream(sinks["arrow"], table.schema) as writer:
        writer.write_table(table)
    return {kind: sink.getvalue().to_pybytes() for kind, sink in sinks.items()}


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_columnar_files_give_prompts_and_column_names(kind):
    assert read(kind, columnar_files()[kind]) == [chat(number, solution=None) for number in range(1, 4)]


def test_parquet_without_pyarrow_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UnreadError, match="pip install pyarrow"):
        read("parquet", b"PAR1")


def test_ten_times_the_rows_take_no_more_memory(monkeypatch):
    monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", 10_000)

    def peak_bytes(count):
        path = write_rows([chat(50)] * count)
        tracemalloc.start()
        assert scan_split("train", readers.read_rows(path, "json"), None, Convention()).rows == count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(8000) < 1.2 * peak_bytes(800)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "jsonl.gz", "parquet", "arrow"])
def test_fuzz_yields_rows_or_a_message(kind):
    files = {name: text.encode() for name, text in CLEAN.items()}
    files["jsonl"] += json.dumps(chat(2)).encode()
    files["jsonl.gz"] = gzip.compress(files["jsonl"], mtime=0)
    clean, draw, refusals = files.get(kind) or columnar_files()[kind], random.Random(kind), 0
    for _ in range(300):
        content = bytearray(clean)
        for _ in range(draw.randint(1, 3)):
            at, noise = (
                draw.randrange(len(content)),
                draw.choice([draw.randbytes(1), b"", b'"', b"[", b"null", b",", b"\0"]),
            )
            content[at : at + draw.choice([len(noise), 5])] = noise
        path = write(f"train.{kind}", bytes(content))
        try:
            scan_split("train", readers.read_rows(path, loader_of(path.name)), None, Convention())
        except (InputError, UnreadError):
            refusals += 1
    assert refusals
