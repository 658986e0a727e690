"""Our verdict on awkward data is `load_dataset`'s, and a refusal says where the fault is."""

import codecs
import gzip
import json
import random
import re
from collections import Counter

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from grpo_launch.data import probe_text
from grpo_launch.data.loader import limits
from grpo_launch.errors import InputError
from tests.text_builders import text_job, text_of, write

pytestmark = pytest.mark.filterwarnings("ignore")

ROW = '{"prompt": "word", "answer": 1}\n'
CSV = "prompt,answer\nword,1\n"
ROW_OF_10_KB = ROW.replace("word", "word" * 2500)
STALE_CARD = "---\ndataset_info:\n  splits:\n  - {name: train, num_bytes: 9, num_examples: 7}\n---\n"
# The files, and what the refusal says. Those with a line's number are unreadable input.
REFUSED = {
    "fraction-late": ({"train.csv": CSV + "word,2\n" * 10_000 + "word,1/2\n"}, r"row 10,002 of .*train.csv has '1/2'"),
    "fraction-in-a-shard": (
        {"train-1.jsonl": ROW, "train-2.jsonl": ROW + '{"prompt": "word", "answer": "1/2"}'},
        r"row 2 of .*train-2.jsonl has '1/2' in the column answer, whose type is int64",
    ),
    "key-late": (
        {"train.jsonl": ROW_OF_10_KB * 1200 + '{"prompt": "a", "id": 1}'},
        r"row 1,201 of .*has the column id",
    ),
    "key-in-unused-split": ({"train.jsonl": ROW, "test.jsonl": '{"id": 1}'}, r"row 1 of .*test.jsonl has the column"),
    "column-in-a-shard": (
        {"a.csv": CSV + "word,2\n", "b.csv": "prompt,id\na,1\n"},
        r"row 1 of .*b.csv has the column id",
    ),
    "empty-split": ({"train.jsonl": ROW, "test.jsonl": ""}, r"test.jsonl is empty"),
    "empty": ({"train.jsonl": ""}, r"train.jsonl is empty"),
    "header-only": ({"train.csv": CSV, "test.csv": "prompt,answer\n"}, r"the split test has no rows"),
    "stale-card": ({"train.jsonl": ROW, "README.md": STALE_CARD}, r"README.md: its row counts"),
    "two-formats": ({"train.jsonl": ROW, "test.csv": CSV}, r"same data file format"),
    "capitals": ({"train.JSONL": ROW}, r"lower-case"),
    "utf-16": ({"train.jsonl": ROW.encode("utf-16")}, r"train.jsonl: .*UTF-16"),
    "latin-1": ({"train.csv": (CSV + "é,2\n").encode("latin-1")}, r"train.csv:3: .*not UTF-8"),
    "cut": ({"train.jsonl": ROW * 2 + ROW[:15]}, r"train.jsonl:3: .*Unterminated string"),
    "cut-in-gzip": ({"train.jsonl.gz": gzip.compress((ROW + ROW[:15]).encode())}, r"train.jsonl.gz:2: "),
    "cut-gzip": ({"train.jsonl.gz": gzip.compress(ROW.encode())[:-12]}, r"train.jsonl.gz: .*cannot be read"),
    "cut-array": ({"train.json": f"[\n{ROW},{ROW}"}, r"train.json:3: .*not valid JSON"),
    "half-a-character": ({"train.jsonl": ROW + '{"prompt": "\\ud800"}\n'}, r"train.jsonl:2: .*half of an escaped"),
    "lfs": ({"train.parquet": "version https://git-lfs.github.com/spec/v1\n"}, r"train.parquet: .*Git LFS"),
    "no-parquet": ({"train.parquet": "something else"}, r"train.parquet: .*cannot be read"),
    "extra-field": ({"train.csv": CSV + "a,b,c\n"}, r"train.csv:3: .*Expected 2 fields"),
    "open-quotation": ({"train.csv": CSV + '"a,1\nb,2\n'}, r"train.csv:3: .*inside string"),
    "nan": ({"train.jsonl": ROW + '{"prompt": "word", "answer": NaN}\n{"answer": "a"}'}, r"row 2 of .* holds NaN"),
}
ODD_VALUES = ["1/2", "7", "", "NA", 7, 2.5, 2**70, float("nan"), True, None, [], ["word"], {"a": 1}, "2024-01-01"]


def our_verdict(folder):
    """The refusal's text, or the training split."""
    try:
        text, skipped = probe_text(text_job(dataset_name=folder), is_here=True)
    except InputError as error:
        return str(error)
    assert not skipped
    return f"{text.data.obstacle.message} {text.data.obstacle.help}" if text.data.obstacle else text.data.train


def their_verdict(folder):
    try:
        return datasets.load_dataset(folder, cache_dir="prepared")["train"].to_list()
    except Exception:  # it has no one way to fail
        return None


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_place_and_the_cause(case):
    files, says = REFUSED[case]
    for name, content in files.items():
        write(f"set/{name}", content)
    assert their_verdict("set") is None
    assert re.search(says, str(our_verdict("set")))


def test_prompts_that_load_as_numbers_are_no_prompts():
    write("set/train.csv", "prompt\n12\n13\n")
    [flawed] = our_verdict("set").flawed
    assert (flawed.count, flawed.detail) == (2, "a number")


def saved(rows, suffix, draw):
    if suffix == "parquet":
        sink = pyarrow.BufferOutputStream()
        parquet.write_table(pyarrow.Table.from_pylist(rows[-1:] * len(rows)), sink)
        return sink.getvalue().to_pybytes()
    if suffix == "csv":
        text = "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])
    else:
        text = json.dumps(rows, indent=1) if suffix == "json" else "".join(json.dumps(row) + "\n" for row in rows)
    habits = [
        codecs.BOM_UTF8 + text.encode(),
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\n\n").encode(),
        text.encode()[: draw.randrange(len(text))],
        text.replace(",", ";").encode(),
        text.encode("utf-16"),
    ]
    content = draw.choice(habits) if draw.random() < 0.3 else text.encode()
    return gzip.compress(content) if suffix.endswith(".gz") else content


def write_awkward_folder(folder, draw):
    suffix = draw.choice(["jsonl", "jsonl", "json", "csv", "jsonl.gz", "parquet"])
    for stem in ["train", *draw.sample(["train-2", "test"], draw.randint(0, 2))]:
        rows = [{"prompt": "word " * draw.randint(1, 9), "answer": 1} for _ in range(draw.randint(1, 4))]
        if draw.random() < 0.5:
            value = draw.choice([value for value in ODD_VALUES if suffix != "parquet" or value != 2**70])
            draw.choice(rows)[draw.choice(["prompt", "answer", "id"])] = value
        write(f"{folder}/{stem}.{suffix}", saved(rows, suffix, draw))
    if draw.random() < 0.05:
        write(f"{folder}/README.md", STALE_CARD)


def test_generated_folders_get_the_verdict_and_the_rows_of_load_dataset():
    loads = Counter()
    for seed in range(40):
        write_awkward_folder(folder := f"set-{seed}", random.Random(seed))
        theirs, ours = their_verdict(folder), our_verdict(folder)
        loads[theirs is not None] += 1
        assert isinstance(ours, str) == (theirs is None), (seed, ours)
        if theirs is None:
            assert re.search(r"(train|test)[-.]|README", ours), (seed, ours)
            continue
        lengths = Counter(len(row["prompt"].split()) for row in theirs if isinstance(row.get("prompt"), str))
        assert (ours.rows, ours.columns, ours.prompts_by_tokens) == (len(theirs), tuple(theirs[0]), lengths), seed
    assert min(loads[True], loads[False]) >= 10


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "train.jsonl.gz"])
def test_a_line_past_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1000)
    content = (ROW + json.dumps({"prompt": "x" * 5000})).encode()
    write(f"set/{name}", gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match=r":2: .*a line of over"):
        text_of(dataset_name="set")


def test_a_json_array_may_be_one_line_but_is_skipped_past_its_own_limit(monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1000)
    monkeypatch.setattr(limits, "JSON_ARRAY_BYTES", 5000)
    write("set/train.json", json.dumps([{"prompt": "word"}] * 100))
    assert our_verdict("set").rows == 100
    write("set/train.json", json.dumps([{"prompt": "word"}] * 1000))
    assert "one JSON array" in probe_text(text_job(dataset_name="set"), is_here=True)[1][0].reason
