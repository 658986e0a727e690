from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from tests.text_builders import chat, enter_project, found, text_findings, text_job, write, write_rows


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


def test_no_dataset():
    assert list(found(dataset_name=None)) == ["no-dataset"]
    assert not found(dataset_name=None, datasets=[{"path": "data"}])


def test_a_lone_file_is_refused_with_a_change_that_loads_it():
    job = text_job(dataset_name="data/train.jsonl")
    assert not text_findings(job.changed(text_findings(job)["dataset-does-not-load"].suggestion))
    assert not text_findings(replace(job, script=Script("train.py", False)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"dataset_config": "main"}, "'main' not found. Available: ['default']"),
        ({"datasets": [{"id": "data"}]}, "has no path"),
        ({"datasets": [{"path": "data", "weight": 1}]}, "unknown key weight"),
        ({"datasets": [{"path": "data", "columns": "prompt"}]}, "wrong type"),
        ({"datasets": [{"path": "data", "columns": ["prompt", "answer"]}]}, "['answer'] not in the dataset"),
        ({"datasets": [{"path": "data", "split": "test"}]}, 'Unknown split "test"'),
        ({"datasets": [{"path": "data", "fraction": 1}, {"path": "data"}]}, "fractions"),
        ({"datasets": [{"path": "data"}], "streaming": True, "test_split_size": 0.1}, "a stream lacks"),
    ],
)
def test_arguments_that_load_dataset_refuses(keys, cause):
    assert cause in found(**keys)["dataset-does-not-load"].message


def test_a_split_is_needed_only_when_it_is_used():
    assert "no split named fit; it has train" in found(dataset_train_split="fit")["split-missing"].message
    assert "eval_strategy" in found(eval_strategy="steps")["split-missing"].keys
    assert "test_split_size" in found(eval_strategy="steps", datasets=[{"path": "data"}])["split-missing"].help
    assert not found(eval_strategy="steps", datasets=[{"path": "data"}], test_split_size=0.25)
    write_rows([chat()], "data/test.jsonl")
    assert not found(eval_strategy="steps")


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.jsonl", '{"problem": "a", "solution": "b"}\n' * 2, "it has problem, solution"),
        ("a.csv", "prompt;solution\na;b\n", "semicolons"),
        ("a.csv", "prompt;solution\na, b;c\n", "semicolons"),
        ("a.csv", "solution, Prompt\na,b\n", "Rename the column ' Prompt'"),
        ("a.json", '{"data": [{"prompt": "a"}]}', "read as one row"),
    ],
)
def test_a_missing_prompt_column_names_its_likely_cause(name, content, says):
    write(f"other/{name}", content)
    finding = found(dataset_name="other")["prompt-column-missing"]
    assert says in finding.message + finding.help


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        [],
        7,
        [{"role": "user", "content": None}],
        ["word"],
        [{"from": "human", "value": "word"}],
        {"role": "user"},
    ],
)
def test_an_unusable_prompt_is_found_by_its_row(prompt):
    write_rows([chat()] * 16 + [{"prompt": prompt}])
    assert "first row 17" in found()["unusable-prompts"].message


@pytest.mark.parametrize(("row", "is_shifted"), [("word,four,", True), ("1,word,four", True), ("word,four", False)])
def test_csv_rows_that_are_longer_than_their_header(row, is_shifted):
    write("other/a.csv", "prompt,solution\n" + f"{row}\n" * 16)
    assert ("csv-columns-shifted" in found(dataset_name="other")) == is_shifted


def test_the_last_role_matters_to_older_releases():
    write_rows([{"prompt": [{"role": "system", "content": "word"}]}] * 16)
    assert list(found("0.21.0")) == ["unusable-prompts"]
    assert not found()


def test_a_misspelt_role_but_not_an_unusual_one():
    write_rows([chat()] * 16 + [{"prompt": [{"role": "User", "content": "word"}]}])
    assert "'User', first row 17" in found()["misspelt-role"].message
    write_rows([{"prompt": [{"role": "developer", "content": "word"}, *chat()["prompt"]]}] * 16)
    assert not found()


def test_text_among_chats():
    write_rows([chat()] * 16 + [{"prompt": "word"}])
    assert list(found()) == ["mixed-prompts"]


def test_chats_that_were_flattened_to_text():
    write_rows([{"prompt": str(chat()["prompt"])}] * 16)
    assert "chats-stored-as-text" in found()
    write_rows([{"prompt": "[1, 2] and {'role': 3}"}] * 16)
    assert "chats-stored-as-text" not in found()


@pytest.mark.parametrize(("trl", "least_rows"), [("0.15.2", 1), ("0.16.1", 8), ("1.20.0", 8)])
def test_the_data_must_fill_one_batch(trl, least_rows):
    write_rows([chat()] * least_rows)
    assert "dataset-smaller-than-batch" not in found(trl, launch={"num_processes": 4})
    write_rows([chat()] * (least_rows - 1))
    code = "dataset-smaller-than-batch" if least_rows > 1 else "dataset-does-not-load"
    assert code in found(trl, launch={"num_processes": 4})


def test_streaming():
    assert list(found("1.8.0", dataset_streaming=True, max_steps=5)) == ["streaming-unsupported"]
    assert list(found(dataset_streaming=True)) == ["streaming-without-max-steps"]
    assert list(found(datasets=[{"path": "data"}], streaming=True)) == ["streaming-without-max-steps"]
    assert not found(dataset_streaming=True, max_steps=5)
    assert not found("0.21.0", dataset_streaming=True)  # its script never streams


def test_truncated_prompts_are_counted_on_releases_that_truncate():
    write_rows([chat()] * 14 + [chat(97)] * 2)
    finding = found("0.24.0", max_prompt_length=99)["prompts-truncated"]
    assert "2 of 16 prompts; the longest has 100 tokens" in finding.message
    assert not found("0.24.0", **finding.suggestion.sets)
    assert not found("0.26.2", max_prompt_length=99)
