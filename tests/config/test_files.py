"""Files as people save them: the clean file's values, or a message that names the cause."""

import json
import random
from pathlib import Path

import pytest
import yaml

from grpo_launch.config.files import read_document
from grpo_launch.errors import InputError, LaunchError
from tests.reading import invoke, read, write

CLEAN = "name: caf\u00e9\nrate: 1e-6\nsave: no\nlaunch:\n  server: {a: [1, 2.5]}\nprompt: |\n  a\tb\n  \u00a0c\n"
VALUES = yaml.safe_load(CLEAN)


def load(content, name="f.yaml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_document(name, "recipe")


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("rate: ", "rate:\t").replace("no\n", "no\t# why\n"),
        CLEAN + "---\n",
    ],
)
def test_how_a_file_is_saved_changes_nothing(content):
    document = load(content)
    assert document.values == VALUES
    assert document.places["launch.server"].line == 5
    assert not document.findings


def test_merge_keys_read_as_pyyaml_reads_them():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  <<: [*a, *b]\n  x: 3\nbias: {17: -100}\n"
    document = load(text)
    assert document.values == yaml.safe_load(text)
    assert not document.findings


def test_values_are_safe_for_json():
    assert load("run: 2025-01-31\nclip: .inf\non: 1\n").values == {"run": "2025-01-31", "clip": "inf", "on": 1}


@pytest.mark.parametrize(("name", "text"), [("f.yaml", "a: 1\nb: 2\na: 3\n"), ("f.json", '{"a": 1,\n"b": 2,\n"a": 3}')])
def test_the_last_duplicate_counts_and_is_reported(name, text):
    document = load(text, name)
    (finding,) = document.findings
    assert document.values["a"] == 3
    assert (finding.code, finding.place.line) == ("duplicate-key", 3)
    assert "line 1" in finding.message


def test_a_duplicate_that_agrees_is_quiet():
    assert not load("a: 1\na: 1\n").findings


def test_curly_quotes_round_prose_are_a_warning():
    assert [finding.code for finding in load("prompt: \u201cThink first\u201d\n").findings] == ["typographic-quotes"]
    assert not load("prompt: Say \u201cdone\u201d last\n").findings


@pytest.mark.parametrize(
    ("content", "line", "says"),
    [
        ("a:\n\tb: 1\n", 2, "indented with a tab"),
        ("a:\n\u00a0\u00a0b: 1\n", 2, "non-breaking space"),
        ("a: 1\nb:\u00a02\nc: 3\n", 2, "non-breaking space"),
        ("a: bfloat16\u200b\n", 1, "zero width space"),
        ("a: \u201cbfloat16\u201d\n", 1, "curly quotes"),
        ("a: 1\nb:2\nc: 3\n", 2, "lacks its `: `"),
        ("a: 1\n---\nb: 2\n", 3, "second YAML document"),
        ("a: [1\nb: 2\n", 2, "not valid YAML"),
        ('a: "C:\\Users"\n', 1, "single quotes"),
        ("a: *nowhere\n", 1, "undefined alias"),
        ("a: {{ model }}\n", 1, "placeholder"),
        ("a: !!python/tuple [1]\n", 1, "tag '!!python/tuple'"),
        ("a: !!int x\n", 1, "not a valid int"),
        ("a: 1\n\x1a", 2, "U\\+001A"),
        (b"a: 1\nb: caf\xe9 x\n", 2, "not UTF-8"),
        ("```yaml\na: 1\n```\n", 1, "Markdown fence"),
        ("- a\n", 1, "not a YAML mapping"),
        ("# nothing\n", None, "empty"),
    ],
)
def test_a_broken_yaml_file_names_the_line_and_cause(content, line, says):
    with pytest.raises(InputError, match=says) as raised:
        load(content)
    assert raised.value.finding.place.line == line


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"a": 1,\n}', "no comma after the last"),
        ('{"a": 1\n// why\n}', "no comments"),
        ('{"a":\nTrue}', "true, false and null"),
        ("[1]", "not a JSON object"),
    ],
)
def test_a_broken_json_file_names_the_cause(text, says):
    with pytest.raises(InputError, match=says):
        load(text, "f.json")


def test_json_keys_have_lines():
    document = load('\ufeff{"a": {"s": "}:",\r\n"b": [{"c": 1},\r\n{"c": 2}]}}'.encode(), "f.json")
    assert {key: place.line for key, place in document.places.items()}.items() >= {"a.b": 2, "a.b.1.c": 3}.items()
    assert not document.findings


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))
OVER_A_LIMIT = {
    "size.yaml": "#" * (2**20 + 1),
    "nesting.yaml": "a: " + "[" * 5000,
    "aliases.yaml": BOMB,
    "merges.yaml": BOMB.replace("[x, x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"),
    "long-aliases.yaml": f"a: &a {'x' * 5000}\nb: [{'*a, ' * 300}]",
    "cycle.yaml": "a: &a [*a]",
    "number.yaml": "a: " + "9" * 5000,
    "nesting.json": '{"a":' * 5000,
    "values.json": json.dumps({"a": [0] * 30_000}),
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_limits(name):
    with pytest.raises(InputError, match="limit"):
        load(OVER_A_LIMIT[name], name)


@pytest.mark.parametrize(("path", "says"), [("none.yaml", "does not exist"), (".", "Is a directory"), ("a\0b", "null")])
def test_a_path_that_cannot_be_read(path, says):
    with pytest.raises(InputError, match=says):
        read_document(path, "recipe")


SAMPLES = {
    "r.yaml": "model_name_or_path: m\nuse_vllm: true\nvllm_mode: server\nenv:\n  A: 1\nfsdp: false\n"
    "launch:\n  config_file: a.yaml\n  offload: all\n  server: {max_model_len: 8}\n",
    "a.yaml": "distributed_type: DEEPSPEED\nnum_processes: 2\ngpu_ids: 0,1\nmixed_precision: bf16\n"
    "deepspeed_config:\n  deepspeed_config_file: d.json\n  zero_stage: 3\n",
    "d.json": '{"zero_optimization": {"stage": "auto", "offload_param": {"device": "cpu"}}, "bf16": {"enabled": true}}',
}
PIECES = [
    *"[]{}:,-&*!|>'\"#%@\t\n\\ 0\x00\x85\u00a0\u2028",
    "<<: ",
    "!!set ",
    "null",
    "1e999",
    ".nan",
    "0x_",
    "\\U9999999",
]
ODD_VALUES = [None, True, -1, 0, 2.5, 10**30, "", "x", [], [[1]], {}, {1: 2}, {"a": {"b": None}}]


def damaged(text, generator):
    if generator.random() < 0.5:
        start = generator.randrange(len(text))
        return text[:start] + generator.choice(PIECES) + text[start + generator.choice([0, 1, 4]) :]
    values = inner = yaml.safe_load(text)
    while isinstance(inner[key := generator.choice(list(inner))], dict) and generator.random() < 0.7:
        inner = inner[key]
    inner[key] = generator.choice(ODD_VALUES)
    return values


def test_damaged_files_give_a_message_or_a_job_that_can_be_launched():
    generator = random.Random(0)
    outcomes = set()
    for _ in range(500):
        victim = generator.choice(list(SAMPLES))
        for name, text in SAMPLES.items():
            write(name, damaged(text, generator) if name == victim else text)
        try:
            job = read("r.yaml")
        except LaunchError as error:
            outcomes.add(error.exit_status)
        else:
            json.dumps(job.recipe, allow_nan=False)
            invoke(job, sets={"launch.strategy": generator.choice(["zero2", "zero3", "fsdp2", None])})
            outcomes.add(0)
    assert outcomes == {0, 2, 3}
