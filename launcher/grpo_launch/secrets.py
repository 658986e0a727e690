"""What counts as a secret, and the one redactor for everything that is shown or saved.

A variable is private unless it is known to be harmless. Any other value is a secret by its key's name or by its shape.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "<redacted>"
PLACEHOLDER = re.compile(r"\$\{(\w+)\}")  # stands for a secret that is held in the variable of that name

_HARMLESS_VARIABLE = re.compile(
    r"(ACCELERATE|CUBLAS|CUDA|CUDNN|FSDP|GLOO|MKL|NCCL|OMP|PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON)_\w+"
    r"|DS_(ACCELERATOR|BUILD_\w+|ENV_FILE)"  # DS also stands for "data source"
    r"|VLLM_(USE|ENABLE|DISABLE|ALLOW|MEMORY|LOGGING)_\w+"
    r"|VLLM_(ATTENTION_BACKEND|CACHE_ROOT|HOST_IP|PORT|TARGET_DEVICE|WORKER_MULTIPROC_METHOD)"
    r"|HF_(HOME|(HUB|DATASETS)_CACHE|HUB_\w+_TIMEOUT)|TRANSFORMERS_(CACHE|VERBOSITY)"
    r"|WANDB_(DIR|ENTITY|JOB_TYPE|LOG_MODEL|MODE|NAME|PROJECT|RESUME|RUN_GROUP|RUN_ID|TAGS|WATCH)"
    r"|MASTER_(ADDR|PORT)|(LD_LIBRARY_|PYTHON)?PATH|PYTHON(HASHSEED|WARNINGS)|CC|CXX|LANG|LC_ALL|TMPDIR|TZ"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null", re.IGNORECASE)

# The endings of names. The first always hold a secret; the second unless the value is plain, as in `answer_key: label`.
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization|webhook(_url)?|^token"
    r"|(api|access|secret|private|license|auth|hub|hf|session|bearer|wandb|github|openai)_?(key|token))s?$"
)
_SUSPECT_NAME = re.compile(r"(^|_)(key|(?<![eb]os_)(?<!pad_)token|auth|pass|pw|pwd|pat|dsn|cookie|sig|signature)$")
_WANDB_KEY = re.compile(
    r"(local-)?[0-9a-f]{40}"
)  # as long as a commit's hash, so it counts only under a name with wandb
_PLAIN_VALUE = re.compile(r"[a-z_]{,30}|[A-Z]?[a-z]{,11}|[A-Z]{,8}|-?\d{,5}(\.\d+)?|<.*>|\[.*\]|\W+")
_NOT_A_VALUE = re.compile(r"\$\{\w+\}|\$[A-Z_]+|<redacted>|<\w+_TOKEN>|\*+")  # already stands for one

# Group 1 is the secret. Every repeat is bounded or anchored by a literal, so that a long line is scanned once.
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        r"(hf_(?<!\whf_)[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|AKIA[A-Z0-9]{16})",
        r"(sk-(?<![\w/.-]sk-)[\w-]{,100}?[A-Za-z0-9]{20}[\w-]*)",  # a name has no such unbroken run
        r"://[^\s/:@]{,200}:([^\s/\"']{1,400})@",
        r"://[^\s/:@\[]{,200}:(?!\d*/|\$)([^\s@\"']{1,400})@",  # with a slash in it, unless that follows a port
        r"://([\w.~%-]{16,400})@",
        r"://(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]+)",
        r"Bearer ([\w.~+/=-]{8,})",
        r"Basic ([A-Za-z0-9+/]{8,}=+|[A-Za-z0-9+/]{20,})",
    )
)
# Finds `name=value`, `name: value` and `--name value` from a telling part of the name.
_TELLING_PARTS = (
    "key",
    "token",
    "secret",
    "pass",
    "credential",
    "auth",
    "webhook",
    "cookie",
    "dsn",
    "sig",
    "_pw",
    "_pat",
    "wandb",
)
_ASSIGNMENT = re.compile(
    rf"(?i:{'|'.join(_TELLING_PARTS)})[\w-]{{,20}}"
    r"""(?=(?P<sign>["']?[ \t]?[:=][ \t]{,20}|["'], | )"""
    r"""(?:"(?P<double>[^"\n]{1,400})"|'(?P<single>[^'\n]{1,400})'|["'\[]{,2}(?P<bare>[^\s"',&)}\x1b]{1,400})))"""
)
_CODE = re.compile(r"[a-z_][\w.]*[(\[].*|[a-z_]+(\.[a-z_]+)+")  # a call or an attribute, as a traceback quotes them
_NAME_SO_FAR = re.compile(r"[\w-]*\Z")
_LONGEST_NAME = 80
_SHORTEST_SECRET = 6  # replacing a shorter value everywhere would garble ordinary text
_SHORTEST_UNNAMED_SECRET = 8


def is_private_variable(name: str, value: str) -> bool:
    """Whether a variable's value must not be shown."""
    if _SWITCH.fullmatch(value):
        return False
    return not _HARMLESS_VARIABLE.fullmatch(name) or _is_secret_variable(name, value) or any(_spans(value, ()))


def is_secret_key(name: str, value: object) -> bool:
    """Whether the whole value of a recipe key or a flag is a secret."""
    if not isinstance(value, str | int) or _SWITCH.fullmatch(str(value)):
        return False
    name = name.rpartition(".")[2].lstrip("-").replace("-", "_").lower()
    if "wandb" in name and _WANDB_KEY.fullmatch(str(value)):
        return True
    return bool(_SECRET_NAME.search(name) or (_SUSPECT_NAME.search(name) and not _PLAIN_VALUE.fullmatch(str(value))))


def secrets_in(env: Mapping[str, str], private: Collection[str] = ()) -> list[str]:
    """The values to look for in other text: those of secret variables, and of the `private` ones.

    A short value, a path, or a plain word under a name that says nothing, is too common to be replaced everywhere.
    """
    found = []
    for name, value in env.items():
        if _is_secret_variable(name, value):
            found += [value, *value.splitlines()]
        elif name in private and len(value) >= _SHORTEST_UNNAMED_SECRET and not _PLAIN_VALUE.fullmatch(value):
            found.append(value)
        if name in private or "://" in value:  # a library may print the password of a URL by itself
            found += [unquote(value[start:end]) for start, end in _spans(value, ())]
    return [value for value in dict.fromkeys(found) if len(value) >= _SHORTEST_SECRET and not _is_a_path(value)]


def redact(text: str, known: Iterable[str] = ()) -> str:
    """The text without the `known` secrets, and without anything that looks like one."""
    return _replaced(text, known, lambda _: REDACTED)


def redact_argv(argv: Iterable[str]) -> Iterator[str]:
    """A command line, in which a name tells more than it does in other text."""
    flag = ""
    for argument in argv:
        name, equals, value = argument.partition("=")
        if flag and not argument.startswith("--") and _is_private_argument(flag, argument):
            yield REDACTED
        else:
            yield f"{name}={REDACTED}" if equals and _is_private_argument(name, value) else redact(argument)
        flag = argument if argument.startswith("-") and not equals else ""


def without_secrets(
    value: Any,
    name: str = "",
    variables: Mapping[str, str] | None = None,
    stand_in: Callable[[str, str], str] = lambda *_: REDACTED,
) -> Any:
    """A recipe, or the value of one key, with `stand_in(key, secret)` in the place of each secret.

    The secrets among `variables` and in this process's environment are found under any key.
    """
    # A plain word may also be the name of a model, a column or a reward.
    known = [secret for secret in secrets_in({**os.environ, **(variables or {})}) if not secret.isalpha()]

    def cleaned(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: cleaned(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cleaned(item, name) for item in value]
        if name == "output_dir" or (isinstance(value, str) and (_NOT_A_VALUE.fullmatch(value) or _is_a_path(value))):
            return value
        if is_secret_key(name, value):
            return stand_in(name, str(value))
        return _replaced(value, known, lambda secret: stand_in(name, secret)) if isinstance(value, str) else value

    return cleaned(value, name)


def _is_secret_variable(name: str, value: str) -> bool:
    """Any part of the name counts, as in HF_TOKEN_WRITE."""
    words = name.split("_")
    return any(is_secret_key("_".join(words[: count + 1]), value) for count in range(len(words))) and (
        not _PLAIN_VALUE.fullmatch(value) or is_secret_key(name, value)
    )


def _is_private_argument(name: str, value: str) -> bool:
    if variable := re.fullmatch(r"--?env\.(.*)|([A-Z_][A-Z\d_]*)", name):
        return is_private_variable(variable[1] or variable[2] or "", value)
    return is_secret_key(name, value) and not _NOT_A_VALUE.fullmatch(value)


def _is_a_path(value: str) -> bool:
    return "/" in value and os.path.exists(value)


def _replaced(text: str, known: Iterable[str], stand_in: Callable[[str], str]) -> str:
    spans: list[tuple[int, int]] = []
    for start, end in sorted(_spans(text, tuple(known))):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    pieces, position = [], 0
    for start, end in spans:
        pieces += [text[position:start], stand_in(text[start:end])]
        position = end
    return "".join([*pieces, text[position:]])


def _spans(text: str, known: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    for pattern in (*_SHAPES, *_patterns_of(known)):
        yield from (found.span(1) for found in pattern.finditer(text) if not _NOT_A_VALUE.fullmatch(found[1]))
    lowered = text.lower()  # most of a log has none, and this search is ten times quicker than the pattern's
    for found in _ASSIGNMENT.finditer(text) if any(part in lowered for part in _TELLING_PARTS) else ():
        group = found.lastgroup or ""
        name = _NAME_SO_FAR.findall(text, max(0, found.start() - _LONGEST_NAME), found.end())[0]
        if _assigns_a_secret(name, found["sign"], found[group]) and not _CODE.fullmatch(found["bare"] or ""):
            yield found.span(group)


def _assigns_a_secret(name: str, sign: str, value: str) -> bool:
    if value.startswith(("${", "--", "{", REDACTED)) or _NOT_A_VALUE.fullmatch(value) or value in ("Bearer", "Basic"):
        return False
    if sign.endswith(", ") or sign == " ":
        return name.startswith("--") and is_secret_key(name, value)
    if name.lower() in ("key", "token", "pass", "signature"):  # also words of prose, as in "unknown key: lm_head.bias"
        is_prose = ":" in sign and (name.lower() == "key" or sign.startswith(":"))
        return not (is_prose or _PLAIN_VALUE.fullmatch(value)) and len(value) >= _SHORTEST_SECRET
    return _is_secret_variable(name, value) if name.isupper() else is_secret_key(name, value)


@lru_cache(maxsize=8)
def _patterns_of(known: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Each secret as it is, and as JSON, Python and a URL spell it. A plain one counts only as a word of its own."""
    patterns = []
    for secret in known:
        spellings = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(os.fsencode(secret), safe="")}
        edge = r"\b" if secret.isalnum() and _PLAIN_VALUE.fullmatch(secret) else ""
        patterns += [re.compile(f"{edge}({re.escape(spelling)}){edge}") for spelling in spellings]
    return patterns
