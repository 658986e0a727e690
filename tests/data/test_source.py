from collections import Counter
from dataclasses import replace

import datasets
import pytest

from grpo_launch.config.script import Script
from grpo_launch.data import probe_text, source
from grpo_launch.data.loader import limits
from grpo_launch.errors import InputError
from grpo_launch.findings import Dependency
from tests.builders import make_job, make_stack
from tests.text_builders import TEMPLATE_TOKENS, chat, text_job, text_of, write, write_rows

CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: "a/*.jsonl"}
  - {split: test, path: b/one.jsonl}
- config_name: hard
  default: true
  data_dir: b
---
"""
# Files, the configuration, and the files that then make up the training split.
LAYOUTS = [
    (["any.jsonl", "more/other.jsonl", "notes.md"], None, [0, 1]),
    (["train.jsonl", "test.jsonl", "extra.jsonl"], None, [0]),
    (["my_training-1.jsonl", "retrain.jsonl", "dev.jsonl"], None, [0]),
    (["train/a.jsonl", "set-train2/b.jsonl", "train.jsonl"], None, [0, 1]),
    (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "train.jsonl"], None, [0, 1]),
    (["a.jsonl", ".hidden/b.jsonl", "__pycache__/c.jsonl", ".d.jsonl", "dataset_info.json"], None, [0]),
    (["a.jsonl", "b.json", "c.csv"], None, [0, 1]),
    (["a/one.jsonl", "a/two.jsonl", "b/one.jsonl", "README.md"], "easy", [0, 1]),
    (["a/one.jsonl", "a/two.jsonl", "b/one.jsonl", "README.md"], None, [2]),
]
MIXTURES = [
    ([{"path": "one"}, {"path": "json", "data_files": "two/*.jsonl"}], {}, 30),
    ([{"path": "one", "split": "train[20:50%]+train[-1:]"}], {}, 4),
    ([{"path": "json", "data_files": {"test": "two/train.jsonl"}, "split": "test", "columns": ["prompt"]}], {}, 20),
    ([{"path": "one", "fraction": 2}, {"path": "two", "fraction": 1}], {}, 15),
    ([{"path": "one"}, {"path": "two"}], {"test_split_size": 0.25}, 22),
]


def lay_out(files):
    """Each file holds one prompt, whose length tells which file it is."""
    for number, name in enumerate(files):
        write(f"set/{name}", CARD) if name == "README.md" else write_rows([chat(number)], f"set/{name}")


def write_parts():
    write_rows([chat(number, solution="1") for number in range(10)], "one/train.jsonl")
    write_rows([chat(100 + number, solution="2") for number in range(20)], "two/train.jsonl")


def words_in(split):
    return sorted(tokens - TEMPLATE_TOKENS for tokens in Counter(split.prompts_by_tokens).elements())


def words_of(dataset):
    return sorted(len(row["prompt"][0]["content"].split()) for row in dataset)


@pytest.mark.parametrize(("files", "config", "expected"), LAYOUTS)
def test_the_files_of_the_training_split(files, config, expected):
    lay_out(files)
    assert words_in(text_of(dataset_name="set", dataset_config=config).data.train) == expected


@pytest.mark.parametrize(("entries", "keys", "rows"), MIXTURES)
def test_the_rows_of_a_mixture(entries, keys, rows):
    write_parts()
    data = text_of(datasets=entries, **keys).data
    assert data.train.rows - data.held_out_rows == rows


@pytest.mark.stack
@pytest.mark.parametrize(("entries", "keys", "rows"), MIXTURES)
def test_trl_mixes_the_same_rows(entries, keys, rows, project, monkeypatch):
    from trl.scripts.utils import DatasetMixtureConfig, get_dataset

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project / "prepared")
    write_parts()
    mixed = get_dataset(DatasetMixtureConfig(list(entries), **keys))
    ours = text_of(datasets=entries, **keys).data.train
    assert (len(mixed["train"]), set(mixed["train"].column_names)) == (rows, set(ours.columns))
    assert words_in(ours) == sorted(words for split in mixed.values() for words in words_of(split))


def test_folders_that_datasets_saved():
    dataset = datasets.Dataset.from_list([chat(1), chat(2)])
    dataset.save_to_disk("single")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk("splits")
    assert words_in(text_of(dataset_name="splits").data.train) == [1, 2]
    assert words_of(datasets.load_dataset("splits", cache_dir="prepared")["train"]) == [1, 2]

    with pytest.raises(ValueError, match="save_to_disk"):
        datasets.load_dataset("single")
    data = text_of(dataset_name="single").data
    assert words_in(data.train) == [1, 2]
    [entry] = data.obstacle.suggestion.sets["datasets"]
    assert words_of(datasets.load_dataset(**entry, cache_dir="prepared")["train"]) == [1, 2]


def test_messages_that_datasets_stored_as_json():
    write_rows([chat(1), {"prompt": [{"role": "user", "content": "word word", "name": "a"}]}])
    dataset = datasets.load_dataset("data", cache_dir="prepared")["train"]
    dataset.to_parquet("exported/train.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk("saved")
    assert [words_in(text_of(dataset_name=name).data.train) for name in ("exported", "saved")] == [[1, 2]] * 2


@pytest.mark.parametrize(
    "name", ["dtaa", "./nowhere", "/no/such/data", "data/nested", "missing.jsonl", "x" * 300, "a\0"]
)
def test_a_missing_folder_is_an_error_only_where_the_run_is(name):
    with pytest.raises(InputError, match="there is no dataset at"):
        text_of(dataset_name=name)
    text, skipped = probe_text(text_job(dataset_name=name), is_here=False)
    assert (text.data, [one.check for one in skipped]) == (None, ["dataset"])


@pytest.mark.parametrize(("release", "is_misread"), [("4.8.4", True), ("5.0.0", False)])
def test_saved_splits_are_misread_by_older_releases_of_datasets(release, is_misread):
    for name in ("dataset_dict.json", "train/state.json", "train/data-00000-of-00001.arrow"):
        write(f"saved/{name}", "")
    found = source.find_source(make_job(make_stack(datasets=release), dataset_name="saved"))
    assert (found.outline.obstacle is not None) == is_misread


def test_a_script_of_ones_own_is_never_refused_for_data_it_may_read_otherwise():
    write("data/train.jsonl", "{}".encode("utf-16"))
    text, skipped = probe_text(replace(text_job(), script=Script("train.py", False)), is_here=True)
    assert text.data is None
    assert "UTF-16" in skipped[0].reason


def test_data_that_the_script_rebuilds_is_not_read():
    script = Script("train.py", False, overrides={Dependency.DATA: "it calls map"})
    text, skipped = probe_text(replace(text_job(), script=script), is_here=True)
    assert (text.data, text.tokenizer.eos.text) == (None, "<eos>")
    assert "it calls map" in skipped[0].reason


def test_a_large_stream_is_sampled_and_has_no_longest_prompt(monkeypatch):
    write_rows([chat()] * 1500)
    assert text_of(dataset_streaming=True).longest_prompt_tokens == 8
    monkeypatch.setattr(limits, "STREAM_BYTES", 1000)
    write_rows([chat()] * 1500)
    text = text_of(dataset_streaming=True)
    assert (text.longest_prompt_tokens, text.data.train.is_sample, text.data.train.columns) == (None, True, ("prompt",))


def test_data_too_large_to_prepare_is_measured_as_a_stream(monkeypatch):
    write_rows([chat()] * 1500 + [chat(97)])
    whole = text_of()
    monkeypatch.setattr(limits, "PREPARE_BYTES", 1000)
    monkeypatch.setattr(datasets, "load_dataset", None)
    write_rows([chat()] * 1500 + [chat(97)])
    assert text_of() == whole
    text, [skipped] = probe_text(text_job(datasets=[{"path": "data", "split": "train[:5]"}]), is_here=True)
    assert text.data is None
    assert "too large to prepare" in skipped.reason


@pytest.mark.parametrize("is_streamed", [False, True])
def test_images_are_not_decoded(is_streamed):
    image = {"bytes": b"no decoder reads this", "path": None}
    columns = {"prompt": ["word"], "image": [image], "images": [[image]], "other": [image]}
    features = {"prompt": datasets.Value("string"), "images": [datasets.Image()]}
    features = datasets.Features(features | dict.fromkeys(("image", "other"), datasets.Image()))
    datasets.Dataset.from_dict(columns).cast(features).to_parquet("pictures/train.parquet")
    train = text_of(dataset_name="pictures", dataset_streaming=is_streamed).data.train
    assert (train.has_images, set(train.columns)) == (True, set(columns))
