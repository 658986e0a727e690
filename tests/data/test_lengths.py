import json
import random
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers

from grpo_launch.data import probe_text, words
from grpo_launch.data.counting import count_whole_texts
from grpo_launch.data.prompts import Chat, Codec, Convention, Ending, scan_split
from grpo_launch.data.template import SandboxedTemplate
from grpo_launch.errors import InputError
from tests.builders import make_job, make_stack
from tests.text_builders import TEMPLATE, TEMPLATE_TOKENS, chat, text_job, text_of, write, write_rows, write_tokenizer

PIECES = [
    "What",
    "is",
    "'s",
    "12",
    "3.50",
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    "\u2003",
    "?!",
    "é",
]
PIECES += ["e\u0301", "\u0301", "数学", "🙂", "\\frac{1}{2}", "<|im_end|>", "<|im_start|>"]


def awkward_texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(PIECES, k=draw.randint(1, 60))) for _ in range(count)]


def lengths(text):
    return text.data.train.prompts_by_tokens


@pytest.fixture(scope="module")
def oracle(smollm2):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm2)


@pytest.mark.stack
@pytest.mark.network
class TestAgainstTransformers:
    @pytest.fixture
    def chats(self):
        roles = [["user"], ["system", "user"], ["user", "assistant"], ["user", "assistant", "user"]]
        texts = iter(awkward_texts(1200))
        chats = [[{"role": role, "content": next(texts)} for role in roles[row % 4]] for row in range(400)]
        write_rows({"prompt": messages} for messages in chats)
        return chats

    def test_chats(self, smollm2, oracle, chats):
        expected = oracle.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        text = text_of(model_name_or_path=smollm2)
        assert lengths(text) == Counter(map(len, expected))
        assert text.data.train.largest_token_id == max(map(max, expected))
        assert (text.tokenizer.largest_id, text.tokenizer.eos.id) == (len(oracle) - 1, oracle.eos_token_id)

    def test_chats_that_a_2025_release_continues(self, smollm2, oracle, chats):
        def render(messages):
            continues = messages[-1]["role"] == "assistant"
            ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
            return oracle.apply_chat_template(messages, tokenize=False, **ending)

        expected = oracle([render(messages) for messages in chats])["input_ids"]
        assert lengths(text_of("0.21.0", model_name_or_path=smollm2)) == Counter(map(len, expected))

    def test_plain_prompts(self, smollm2, oracle):
        write_rows({"prompt": text} for text in awkward_texts(400))
        assert lengths(text_of(model_name_or_path=smollm2)) == Counter(
            map(len, oracle(awkward_texts(400))["input_ids"])
        )

    def test_a_spread_of_the_templates_that_trl_ships(self, smollm2, oracle):
        paths = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))[::6]
        messages = [{"role": "user", "content": " Two and two? "}]
        assert len(paths) > 5
        for path in paths:
            template = SandboxedTemplate(path.read_text(), {**oracle.special_tokens_map, "enable_thinking": False})
            [rendered] = template.render([Chat(messages, Ending.OPEN)])
            template.close()
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            assert rendered == oracle.apply_chat_template(messages, chat_template=path.read_text(), **options), path


@pytest.mark.network
def test_transformers_4_follows_the_file_where_5_rebuilds_the_tokenizer(smollm2):
    write_rows({"prompt": text} for text in awkward_texts(200))
    plain = tokenizers.Tokenizer.from_file(f"{smollm2}/tokenizer.json")
    plain = plain.compile() if hasattr(plain, "compile") else plain
    text, _ = probe_text(make_job(make_stack(transformers="4.57.6"), model_name_or_path=smollm2), is_here=True)
    assert lengths(text) == Counter(len(plain.encode(prompt)) for prompt in awkward_texts(200))
    assert lengths(text) != lengths(text_of(model_name_or_path=smollm2))


@pytest.mark.network
def test_tokenizers_1_gives_the_same_lengths(smollm2, project):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "newer", "tokenizers>=1.0.0rc1"]
    if subprocess.run(install, capture_output=True).returncode:
        pytest.skip("pip cannot install tokenizers 1.0 here")
    write_tokenizer(adds_bos=True, pad_token="<new>")
    write_rows({"prompt": [{"role": "user", "content": text}]} for text in awkward_texts(100))
    program = f"""
import sys
sys.path[:0] = ["newer", {str(Path(__file__).parents[2])!r}]
import tokenizers
from tests.text_builders import text_of
print(tokenizers.__version__[0], [text_of("0.21.0", model_name_or_path=name) for name in ("model", {smollm2!r})])
"""
    env = {"XDG_CACHE_HOME": str(project / "other-cache"), "PYTHONUTF8": "1"}
    printed = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning", "-c", program],
        env=env,
        capture_output=True,
        text=True,
        check=True,
    )
    assert printed.stdout == f"1 {[text_of('0.21.0', model_name_or_path=name) for name in ('model', smollm2)]}\n"


@pytest.mark.network
@pytest.mark.skipif(hasattr(tokenizers.Tokenizer, "compile"), reason="tokenizers 1.0 encodes whole texts")
class TestWordByWord:
    def byte_level(self, smollm2, pattern):
        from tokenizers import normalizers, pre_tokenizers, processors

        backend = tokenizers.Tokenizer.from_file(f"{smollm2}/tokenizer.json")
        if pattern:
            split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
            backend.normalizer = normalizers.NFC()
        backend.post_processor = processors.TemplateProcessing("B $A E", special_tokens=[("B", 1), ("E", 2)])
        return backend

    @pytest.mark.parametrize("pattern", [None, *words.WORD_PATTERNS], ids=range(1 + len(words.WORD_PATTERNS)))
    def test_counts_as_the_whole_text_does(self, smollm2, pattern, monkeypatch):
        monkeypatch.setattr(words, "REMEMBERED_CHARACTERS", 100)
        backend = self.byte_level(smollm2, pattern)

        def encode(texts, add_special_tokens):
            return [one.ids for one in backend.encode_batch(texts, add_special_tokens=add_special_tokens)]

        assert words.words_stand_alone(backend, backend.get_added_tokens_decoder().values())
        texts = ["", " ", " a", "a ", "<|im_start|>a b", *awkward_texts(400)]
        for add_special_tokens in (False, True):
            by_word = words.WordByWord(encode)
            for _ in range(2):  # the second time, its table is full
                assert by_word(texts, add_special_tokens) == count_whole_texts(encode, texts, add_special_tokens)

    def test_is_not_used_where_a_token_may_span_a_space(self, smollm2):
        assert not words.words_stand_alone(self.byte_level(smollm2, r"\w+ \w+|."), [])
        for token in (tokenizers.AddedToken("<a>", rstrip=True), tokenizers.AddedToken("<a b>")):
            assert not words.words_stand_alone(self.byte_level(smollm2, None), [token])


def test_longest_and_mean_cover_training_and_evaluation():
    write_rows([chat(7)] * 300 + [chat(17)])
    write_rows([chat(997)], "data/test.jsonl")
    assert (text_of().longest_prompt_tokens, text_of().mean_prompt_tokens) == (20, 10)
    assert text_of(eval_strategy="steps").longest_prompt_tokens == 1000


@pytest.mark.parametrize(
    ("trl", "use_vllm", "prompt", "tokens"),
    [
        ("0.21.0", True, chat(1), 5),  # vLLM adds BOS to the rendered text
        ("0.21.0", False, chat(1), 4),
        ("0.25.1", True, chat(1), 4),
        ("0.25.1", False, {"prompt": "word"}, 1),
        ("0.25.1", True, {"prompt": "word"}, 2),
        ("1.20.0", False, {"prompt": "word"}, 2),
    ],
)
def test_special_tokens_follow_the_release(trl, use_vllm, prompt, tokens):
    write_tokenizer(adds_bos=True)
    write_rows([prompt])
    assert text_of(trl, use_vllm=use_vllm).longest_prompt_tokens == tokens


@pytest.mark.parametrize(("trl", "extra"), [("0.24.0", 0), ("0.25.1", 0), ("0.26.2", 1), ("1.20.0", 1)])
def test_template_kwargs_count_where_they_reach_the_engine(trl, extra):
    write_tokenizer(chat_template=TEMPLATE + "{% if more %}word{% endif %}")
    assert text_of(trl, chat_template_kwargs={"more": True}).longest_prompt_tokens == 5 + TEMPLATE_TOKENS + extra


def test_every_place_that_holds_a_template():
    write_tokenizer(chat_template=None)
    write("model/chat_template.json", json.dumps({"chat_template": "word"}))
    assert text_of().longest_prompt_tokens == 1
    write_tokenizer(chat_template=[{"name": "rag", "template": "word"}, {"name": "default", "template": "word " * 2}])
    assert text_of().longest_prompt_tokens == 2
    write("model/chat_template.jinja", "{{ eos_token }} " * 3)
    assert text_of().longest_prompt_tokens == 3


def test_tokens_added_only_in_the_config():
    write_tokenizer(added_tokens_decoder={"10": {"content": "<tool>", "special": True}})
    write_rows([{"prompt": "<tool><tool>word"}])
    assert (text_of().longest_prompt_tokens, text_of().tokenizer.largest_id) == (3, 10)


def test_truncation_saved_in_the_file_is_off():
    truncation = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    write_tokenizer(definition={"truncation": truncation})
    assert text_of().longest_prompt_tokens == 5 + TEMPLATE_TOKENS


@pytest.mark.parametrize(
    "row", [chat(image="cat.png"), {"prompt": [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]}]
)
def test_images_leave_the_longest_prompt_unknown(row):
    write_rows([row])
    assert (text_of().has_images, text_of().longest_prompt_tokens) == (True, None)


def test_a_sample_has_no_lengths_and_progress_counts_rows():
    codec, seen = Codec(lambda texts, _: [[1]] * len(texts), None), []
    rows = [{"prompt": "word"}] * 600
    sample = scan_split("train", rows, codec, Convention(), row_limit=599)
    assert (sample.is_sample, sample.prompts_by_tokens) == (True, {})
    assert scan_split("train", rows, codec, Convention(), row_limit=600, progress=seen.append).prompts_by_tokens
    assert seen == [256, 512, 600]


def test_a_folder_with_only_a_config_is_skipped_but_weights_need_their_tokenizer():
    write("bare/config.json", "{}")
    text, skipped = probe_text(text_job(model_name_or_path="bare"), is_here=True)
    assert (text.data.train.rows, text.longest_prompt_tokens, skipped[0].check) == (16, None, "tokenizer")
    write("bare/model.safetensors", "")
    with pytest.raises(InputError, match="weights but no tokenizer"):
        text_of(model_name_or_path="bare")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("version https://git-lfs.github.com", "LFS"),
        ("\ufeff{}", "byte-order"),
        (b"\xff", "UTF"),
    ],
)
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(name, content, cause):
    write(f"model/{name}", content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        text_of()
