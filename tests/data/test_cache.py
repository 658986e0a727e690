import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from grpo_launch.data import cache, probe_text
from tests.text_builders import TEMPLATE, chat, text_job, write, write_rows, write_tokenizer


def probe(trl="1.20.0", **keys):
    """The longest prompt, and whether the data had to be read for it."""
    time.sleep(0.03)  # a file that has only just been written is not trusted to stay
    progress = []
    text, _ = probe_text(text_job(trl, **keys), is_here=True, progress=progress.append)
    return text.longest_prompt_tokens, bool(progress)


def entries():
    return list(Path("cache/grpo-launch/text").iterdir())


def test_a_repeat_reads_nothing_and_gives_the_same_facts():
    write_rows([chat(), {"prompt": None}])
    fresh = probe_text(text_job(), is_here=True)
    probe()
    assert probe() == (8, False)
    assert probe_text(text_job(), is_here=True) == fresh


def test_a_repeat_starts_no_process_and_imports_no_heavy_package():
    probe()
    program = (
        "import subprocess, sys; from tests.text_builders import text_of; "
        "subprocess.Popen = None; assert text_of().data; print(*sys.modules)"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    modules = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    assert not {"tokenizers", "jinja2", "huggingface_hub", "pyarrow", "datasets"} & set(modules.stdout.split())


def test_it_follows_data_whose_size_and_date_are_kept():
    path = write_rows([{"prompt": "word word"}])
    before = path.stat()
    assert probe() == (2, True)
    write_rows([{"prompt": "word-word"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert probe() == (1, True)


def test_it_follows_new_files_the_template_its_arguments_and_the_release():
    assert probe() == (8, True)
    write_rows([chat(7, solution="4")], "data/train-2.jsonl")
    assert probe() == (10, True)
    write("model/chat_template.jinja", TEMPLATE + "word {{ more }}")
    assert probe() == (11, True)
    assert probe(chat_template_kwargs={"more": "word"}) == (12, True)
    write_tokenizer(adds_bos=True)
    assert probe() == (11, True)
    assert probe("0.21.0") == (12, True)


def test_it_follows_the_card_and_the_files_that_it_names_outside_the_folder():
    assert probe() == (8, True)
    write("data/README.md", "---\nconfigs: [{config_name: default, data_files: ../outside.jsonl}]\n---\n")
    for words in (7, 9):
        write_rows([chat(words)], "outside.jsonl")
        assert probe() == (words + 3, True)


def test_it_follows_a_new_match_of_data_files():
    mixture = [{"path": "json", "data_files": {"train": ["data/*.jsonl"]}}]
    assert [probe(datasets=mixture), probe(datasets=mixture)] == [(8, True), (8, False)]
    write_rows([chat(7, solution="4")], "data/z.jsonl")
    assert probe(datasets=mixture) == (10, True)


def test_a_template_that_writes_the_date_is_kept_for_a_day(monkeypatch):
    write_tokenizer(chat_template="{{ strftime_now('%Y') }}")
    assert [probe(), probe()] == [(1, True), (1, False)]
    monkeypatch.setattr(cache, "date", type("Later", (), {"today": lambda: "another day"}))
    assert probe() == (1, True)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-5], lambda old: old.replace(b'"8"', b'"9"')])
def test_a_damaged_entry_is_replaced(damage):
    probe()
    [entry] = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [probe(), probe()] == [(8, True), (8, False)]


def test_a_cache_that_cannot_be_written_only_costs_time():
    write("cache", "a file where the folder should be")
    assert [probe(), probe()] == [(8, True), (8, True)]


def test_old_entries_are_dropped(monkeypatch):
    monkeypatch.setattr(cache, "KEPT_ENTRIES", 2)
    for number in range(3):
        probe(chat_template_kwargs={"number": number})
    assert len(entries()) == 2
