"""A model's tokenizer, built from its files as transformers would build it."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_launch.data.errors import AbsentError, UnreadError
from grpo_launch.data.images import PROCESSOR_FILES, image_processor_of
from grpo_launch.data.prompts import Codec
from grpo_launch.data.template import SandboxedTemplate
from grpo_launch.data.turns import with_turns
from grpo_launch.data.words import words_stand_alone
from grpo_launch.errors import InputError
from grpo_launch.facts.family import Family
from grpo_launch.facts.text import Token, Tokenizer
from grpo_launch.findings import Place
from grpo_launch.models.families import family_of
from grpo_launch.models.hub import Repository
from grpo_launch.models.image_processors import ImageProcessor
from grpo_launch.models.vision import Wrapper

TokenizerFiles = Mapping[str, Path]  # by name; those that the model has

_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config.json",
)
_OTHER_VOCABULARIES = ("*token*", "vocab*", "tekken.json", "*.model")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PLAIN_CLASSES = ("pretrained", "tokenizersbackend")  # which have no special tokens of their own


@dataclass(frozen=True)
class OpenTokenizer:
    facts: Tokenizer
    codec: Codec
    template: SandboxedTemplate | None


def find_tokenizer(repository: Repository) -> TokenizerFiles:
    try:
        vocabulary = repository.file("tokenizer.json")
    except InputError as error:
        raise UnreadError(error.finding.message) from None
    if vocabulary is None:
        if _holds(repository.folder, _WEIGHTS) and not _holds(repository.folder, _OTHER_VOCABULARIES):
            raise AbsentError(f"{repository.name} holds weights but no tokenizer")
        raise UnreadError(f"{repository.name} has no tokenizer.json")
    files = {"tokenizer.json": vocabulary, **_files_among(repository, _OPTIONAL_FILES)}
    with contextlib.suppress(InputError):  # a damaged config is reported with the model
        if isinstance(family_of(_model_type(files)), Wrapper):
            files |= _files_among(repository, PROCESSOR_FILES)
    return files


def _files_among(repository: Repository, names: Sequence[str]) -> dict[str, Path]:
    files = {}
    for name in names:
        with contextlib.suppress(InputError):  # without the Hub, transformers too makes do with what is cached
            if path := repository.file(name):
                files[name] = path
    return files


def _model_type(files: TokenizerFiles) -> str:
    return str(_json(files.get("config.json")).get("model_type"))


def open_image_processor(files: TokenizerFiles) -> ImageProcessor | None:
    processor, image = (_json(files.get(name)) for name in PROCESSOR_FILES)
    tokens = _special_tokens(_json(files.get("tokenizer_config.json")))
    return image_processor_of(_model_type(files), tokens | processor, processor.get("image_processor") or image)


def open_tokenizer(
    files: TokenizerFiles, template_kwargs: Mapping[str, Any], *, class_overrides_file: bool
) -> OpenTokenizer:
    """The caller closes its template."""
    config = _json(files.get("tokenizer_config.json"))
    if "added_tokens_decoder" not in config:
        config |= _json(files.get("special_tokens_map.json"))
    model_config = _json(files.get("config.json"))
    generation = _json(files.get("generation_config.json")) or _text_config(model_config)
    family = _family(config, model_config)
    special = _special_tokens({**(family.default_tokens or {}), **config})
    source = _template_source(files, config)
    template = None if source is None else SandboxedTemplate(source, {**special, **template_kwargs})
    try:
        as_byte_level = class_overrides_file and family.tokenizer_drops_split_rules
        vocabulary = _Vocabulary(files["tokenizer.json"], config, list(special.values()), as_byte_level=as_byte_level)
        largest_ordinary_id = vocabulary.backend.get_vocab_size(with_added_tokens=False) - 1
        facts = Tokenizer(
            largest_id=max([largest_ordinary_id, *vocabulary.added]),
            largest_ordinary_id=largest_ordinary_id,
            pad=vocabulary.token(special.get("pad_token")),
            bos=vocabulary.token(special.get("bos_token")),
            eos=vocabulary.token(special.get("eos_token")),
            special_tokens_are_known=family.default_tokens is not None,
            generation_eos_ids=token_ids(generation.get("eos_token_id")),
        )
        render = template.render if template else None
        bos_id = facts.bos.id if facts.bos else None
        codec = Codec(
            vocabulary.encode,
            render,
            bos_id,
            is_thread_safe=True,
            words_stand_alone=vocabulary.words_stand_alone,
            images=open_image_processor(files),
        )
        added = {number: token.content for number, token in vocabulary.added.items()}
        return OpenTokenizer(with_turns(facts, codec, added), codec, template)
    except BaseException:
        if template:
            template.close()
        raise


def token_ids(value: Any) -> tuple[int, ...]:
    return tuple(item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, int))


class _Vocabulary:
    """One face for tokenizers 0.2x and 1.0, in which a tokenizer must be compiled before it is used."""

    def __init__(self, path: Path, config: Mapping[str, Any], special: list[str], *, as_byte_level: bool) -> None:
        import tokenizers

        try:
            if as_byte_level:
                self._builder = tokenizers.Tokenizer.from_str(_as_byte_level(_json(path), config))
            else:
                self._builder = tokenizers.Tokenizer.from_file(str(path))
            self._compile()
            declared = _declared_tokens(config, tokenizers.AddedToken)
            self._add([token for number, token in declared if self.added.get(number) != token])
            known = {token.content for token in self.added.values()}
            self._add([tokenizers.AddedToken(text, special=True) for text in special if text not in known])
            self.words_stand_alone = words_stand_alone(self.backend, self.added.values())
        except InputError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            _json(path)  # a damaged file is bad input; a whole one may only be newer than the library
            raise UnreadError(f"tokenizers {tokenizers.__version__} cannot load {path}: {error}") from None

    def _add(self, tokens: list[Any]) -> None:
        if tokens:
            self._builder.add_tokens(tokens)
            self._compile()

    def _compile(self) -> None:
        # transformers turns off any padding and truncation that the file sets.
        if hasattr(self._builder, "compile"):
            self._builder.padding = self._builder.truncation = None
            self.backend = self._builder.compile()
            self.added: Mapping[int, Any] = self.backend.added_tokens
        else:
            self._builder.no_padding()
            self._builder.no_truncation()
            self.backend = self._builder
            self.added = self.backend.get_added_tokens_decoder()

    def token(self, text: str | None) -> Token | None:
        number = None if text is None else self.backend.token_to_id(text)
        return None if text is None or number is None else Token(text, number)

    def encode(self, texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        encode_batch = getattr(self.backend, "encode_batch_fast", self.backend.encode_batch)  # fast: no offsets
        try:
            return [encoding.ids for encoding in encode_batch(texts, add_special_tokens=add_special_tokens)]
        except Exception as error:
            raise UnreadError(f"the tokenizer fails on a prompt: {error}") from None


def _declared_tokens(config: Mapping[str, Any], added_token: Any) -> list[tuple[int, Any]]:
    entries = {int(number): entry for number, entry in (config.get("added_tokens_decoder") or {}).items()}
    return [
        (number, added_token(entry["content"], **{flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}))
        for number, entry in sorted(entries.items())
    ]


def _as_byte_level(definition: dict[str, Any], config: Mapping[str, Any]) -> str:
    """What GPT2Tokenizer builds. It drops, for one, SmolLM2's rule that digits stand alone."""
    prefix_space = bool(config.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": True}
    return json.dumps(definition | {"normalizer": None, "pre_tokenizer": byte_level})


def _family(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> Family:
    """The one that the tokenizer's class is named after, which need not be the model's."""
    name = config.get("tokenizer_class") or model_config.get("tokenizer_class") or model_config.get("model_type")
    name = str(name).removesuffix("Fast").removesuffix("Tokenizer").lower()
    return Family(default_tokens={}) if name in _PLAIN_CLASSES else family_of(name)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = config.get("text_config")
    return {**inner, **config} if isinstance(inner, dict) else config


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {**config, **extra} if isinstance(extra, dict) else config
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str) and text}


def _template_source(files: TokenizerFiles, config: Mapping[str, Any]) -> str | None:
    if path := files.get("chat_template.jinja"):
        return _text(path)
    own, processors = config.get("chat_template"), _json(files.get("chat_template.json")).get("chat_template")
    template = (processors or own) if "preprocessor_config.json" in files else (own or processors)
    if isinstance(template, list):
        template = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def _holds(folder: Path | None, patterns: Sequence[str]) -> bool:
    return folder is not None and any(any(folder.glob(pattern)) for pattern in patterns)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise _damaged(path, f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise _damaged(path, "is not UTF-8 text") from None


def _json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    text = _text(path)
    if text.startswith("version https://git-lfs"):
        raise _damaged(path, "is a Git LFS pointer", help="Fetch the file itself with `git lfs pull`.")
    if text.startswith("\ufeff"):
        raise _damaged(path, "starts with a byte-order mark, which transformers rejects", help="Save it without one.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise _damaged(path, "is not a JSON object")
    return value


def _damaged(path: Path, problem: str, help: str = "Download or save the tokenizer again.") -> InputError:
    return InputError(f"{path.name} {problem}", help=help, place=Place(str(path)), keys=("model_name_or_path",))
