"""A tokenizer that makes one token of each word, data files, and the findings that they lead to."""

import json
from dataclasses import replace
from pathlib import Path

from grpo_launch.checks import data, rewards, tokenizer
from grpo_launch.checks.registry import CheckContext, run_checks
from grpo_launch.data import probe_text
from grpo_launch.facts import Facts
from grpo_launch.findings import Rule
from tests.builders import findings_of, make_job, make_machine, make_stack
from tests.model_configs import make_model

WORDS = ["<unk>", "<pad>", "<eos>", "<bos>", "<end>", "user", "assistant", "system", "word", "rare"]
IDS = {word: number for number, word in enumerate(WORDS)}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
TEMPLATE_TOKENS = 3  # that it adds to one message

_CODES = {
    kind.code for module in (data, rewards, tokenizer) for kind in vars(module).values() if isinstance(kind, Rule)
}


def write_tokenizer(folder="model", *, adds_bos=False, generation_eos=None, definition=None, **config):
    """`config` changes tokenizer_config.json; None removes a key."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    text, bos = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    framing = {
        "type": "TemplateProcessing",
        "single": [bos, text],
        "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<bos>": {"id": "<bos>", "ids": [IDS["<bos>"]], "tokens": ["<bos>"]}},
    }
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    defaults |= {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "eos", "bos")}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": IDS[word], "content": word, **flags} for word in WORDS if word.startswith("<")],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": framing if adds_bos else None,
            "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": IDS},
            **(definition or {}),
        },
        "tokenizer_config.json": {key: value for key, value in (defaults | config).items() if value is not None},
        "generation_config.json": {"eos_token_id": generation_eos or IDS["<eos>"]},
    }
    for name, content in files.items():
        write(f"{folder}/{name}", json.dumps(content))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(path)


def write_rows(rows, path="data/train.jsonl"):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def chat(words=5, word="word", **columns):
    return {"prompt": [{"role": "user", "content": " ".join([word] * words)}], **columns}


def enter_project(tmp_path, monkeypatch):
    """A healthy model and dataset in the working directory, with caches of its own and no Hub."""
    monkeypatch.chdir(tmp_path)
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_tokenizer()
    write_rows([chat(solution="4")] * 16)
    return tmp_path


def text_job(trl="1.20.0", **keys):
    return make_job(make_stack(trl=trl), **keys)


def text_of(trl="1.20.0", **keys):
    return probe_text(text_job(trl, **keys), is_here=True)[0]


def text_findings(job, text=None, vocab_size=None):
    """What the tokenizer, data and reward checks find, by code."""
    model = replace(make_model(), vocab_size=vocab_size or len(WORDS))
    facts = Facts(make_machine(), model, text=text or probe_text(job, is_here=True)[0])
    return {found.code: found for found in findings_of(run_checks(CheckContext(job, facts))) if found.code in _CODES}


def found(trl="1.20.0", vocab_size=None, **keys):
    return text_findings(text_job(trl, **keys), vocab_size=vocab_size)
