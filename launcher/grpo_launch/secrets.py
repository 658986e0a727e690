"""Tell secrets from other values, and keep them out of what is shown or saved."""

import re
from collections.abc import Iterable

REDACTED = "<redacted>"
PLACEHOLDER = re.compile(r"\$\{(\w+)\}")  # stands for a secret that is held in the variable of that name

_KEY_NAME = (
    r"(?:secret|password|passwd|(?:api|access|secret|private)[_-]?key"
    r"|(?:hub|hf|auth|access|api|session|wandb|github|bearer)[_-]token)"
)
# `eos_token` and `pad_token` are no secrets, so a key counts only with a telling word before "token".
_SECRET_KEY = re.compile(rf"(?:^token|(?:^|[_.-]){_KEY_NAME})$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)

# Every repeat is bounded or anchored by a literal, so that a line of any length is scanned once.
_KNOWN_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/@]{1,400}(?=@)")
_VALUE = r"""(?!None\b|null\b|\$\{|<)(?:[^\s"',}]+)"""
_ASSIGNED = re.compile(
    rf"""((?:(?i:{_KEY_NAME})|(?<!EOS)(?<!PAD)(?<!BOS)_TOKEN)["']?[ \t]?[:=][ \t]{{0,20}}["']?){_VALUE}"""
)
_FLAGGED = re.compile(rf"""(--[\w-]{{0,40}}?(?i:{_KEY_NAME})(?:["'],)? ["']?)(?!--){_VALUE}""")
_BEARER = re.compile(r"(Bearer )[\w.~+/=-]{8,}")
_HINTS = (
    "token",
    "key",
    "secret",
    "passw",
    "://",
    "hf_",
    "sk-",
    "akia",
    "bearer",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
)
_SHORTEST_SECRET = 6  # replacing a shorter value everywhere would garble ordinary text


def placeholder(variable: str) -> str:
    return f"${{{variable}}}"


def is_secret_key(name: str, value: object) -> bool:
    """Whether a recipe key or a flag holds a secret."""
    return isinstance(value, str) and bool(value) and bool(_SECRET_KEY.search(name) or _KNOWN_TOKEN.fullmatch(value))


def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret."""
    return bool(_SECRET_VARIABLE.search(name) or _KNOWN_TOKEN.search(value) or _URL_PASSWORD.search(value))


def redact(text: str, known: Iterable[str] = ()) -> str:
    """The text without the `known` secrets, and without anything that looks like one."""
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, REDACTED)
    lowered = text.lower()
    if not any(hint in lowered for hint in _HINTS):
        return text
    text = _KNOWN_TOKEN.sub(REDACTED, text)
    for pattern in (_URL_PASSWORD, _ASSIGNED, _FLAGGED, _BEARER):
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text
