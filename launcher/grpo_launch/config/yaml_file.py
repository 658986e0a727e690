"""YAML as TRL and accelerate read it (PyYAML's safe loader), with the line of every key."""

import math
import re
import unicodedata
from typing import Any

import yaml

from grpo_launch.config.text import (
    DUPLICATE_KEY,
    MAX_DEPTH,
    MAX_FILE_BYTES,
    MAX_VALUES,
    Document,
    Source,
    over_limit,
    too_deep,
    too_many_values,
)
from grpo_launch.errors import InputError
from grpo_launch.findings import Finding, Place, Rule, Severity
from grpo_launch.secrets import REDACTED

TYPOGRAPHIC_QUOTES = Rule(
    "typographic-quotes",
    Severity.WARNING,
    cause="A text is wrapped in curly quotes. YAML does not take them as quotes, so they become part of the text.",
    fix="Use straight quotes, unless the curly ones belong to the text.",
)

_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 100
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]")
_CURLY_QUOTED = re.compile("[\u2018\u201a\u201c\u201e\u00ab].*[\u2018\u2019\u201c\u201d\u00bb]", re.DOTALL)
_MISSING_SPACE = re.compile(r"\s*[\w.-]+(?::[^\s/]|\s*=|\uff1a)")


class _Loader(yaml.SafeLoader):
    """Stops at the limits while it parses, and takes a tab between two tokens as the space that YAML says it is."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.text)
        self._source = source
        self._depth = 0
        self._nodes = 0

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t" and not self._is_indenting():
            while self.peek() in " \t":
                self.forward()
            super().scan_to_next_token()

    def _is_indenting(self) -> bool:
        if self.flow_level:
            return False
        line = self._source.line(self.line + 1)
        return not line[: self.column].strip() and line.strip()[:1] not in ("", "#")

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._nodes += 1
        if self._depth > MAX_DEPTH:
            raise too_deep(self._source.place(self.line + 1))
        if self._nodes > MAX_VALUES:
            raise too_many_values(self._source.place(self.line + 1))
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Builder:
    """Turns nodes into values that JSON can hold. Aliases are expanded here, so the limits are applied again."""

    def __init__(self, source: Source, loader: _Loader) -> None:
        self.places: dict[str, Place] = {}
        self.findings: list[Finding] = []
        self._source = source
        self._loader = loader
        self._values = 0
        self._characters = 0

    def build(self, node: yaml.Node, path: str = "", depth: int = 0) -> Any:
        self._count(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, path)
        if node.tag not in (f"{_TAG}seq", f"{_TAG}map"):
            raise self._unsupported_tag(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, f"{path}.{index}", depth + 1) for index, item in enumerate(node.value)]
        return self._mapping(node, path, depth)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise too_deep(self._place(node))
        if self._values > MAX_VALUES:
            raise too_many_values(self._place(node))
        if self._characters > MAX_FILE_BYTES:
            raise over_limit("aliases expand to more text than the limit on a file's size", self._place(node))

    def _mapping(self, node: yaml.Node, path: str, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == f"{_TAG}merge":
                merged.update(self._merged(value_node, path, depth))
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == f"{_TAG}merge":
                continue
            name = self._key(key_node, is_top_level=not path)
            dotted = f"{path}.{name}" if path else name
            value = self.build(value_node, dotted, depth + 1)
            if name in own and own[name] != value:
                message = f"{dotted} is written twice, and this value replaces that of line {self.places[dotted].line}"
                self.findings.append(DUPLICATE_KEY.found(message, keys=[dotted], place=self._place(key_node)))
            own[name] = value
            self.places[dotted] = self._place(key_node)
        return {**merged, **own}

    def _merged(self, node: yaml.Node, path: str, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for part in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:  # the first one wins
            if not isinstance(part, yaml.MappingNode):
                help = "Write `<<: *name`, where &name marks a mapping."
                raise InputError("only a mapping can be merged with <<", help=help, place=self._place(part))
            merged.update(self.build(part, path, depth + 1))
        return merged

    def _key(self, node: yaml.Node, *, is_top_level: bool) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            help = "If this is a template's {{ placeholder }}, fill it in. If it is text, put it in quotes."
            raise InputError("a list or a mapping stands where a key should be", help=help, place=self._place(node))
        self._count(node, 0)
        if node.style is None and (odd := _ODD_SPACE.search(node.value)):
            raise _odd_space(odd[0], self._place(node))
        is_token_id = node.tag == f"{_TAG}int" and not is_top_level  # as in `logit_bias`
        return self._scalar(node, "") if is_token_id else node.value

    def _scalar(self, node: yaml.ScalarNode, path: str) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("str", "timestamp", "value", "merge"):  # a date is a run's name here, never a date
            if node.style is None:
                self._check_unquoted(node, path)
            return node.value
        if kind not in ("null", "bool", "int", "float"):
            raise self._unsupported_tag(node)
        if len(node.value) > _LONGEST_NUMBER:
            raise over_limit(f"a number is longer than the limit of {_LONGEST_NUMBER} digits", self._place(node))
        try:
            value = self._loader.construct_object(node)
        except (ValueError, LookupError):
            help = "Correct it, or put it in quotes if it is text."
            raise InputError(f"this value is not a valid {kind}", help=help, place=self._place(node)) from None
        # JSON has no infinity. TRL's parser reads the text as the same number.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    def _check_unquoted(self, node: yaml.ScalarNode, path: str) -> None:
        text = node.value
        if odd := _ODD_SPACE.search(text[:1] + text[-1:]):
            raise _odd_space(odd[0], self._place(node))
        if not _CURLY_QUOTED.fullmatch(text):
            return
        message = f"{path or 'the text'} is in curly quotes, which would become part of the value"
        if " " not in text:  # a name or a path, which cannot be meant that way
            raise InputError(message, help="Use straight quotes, or none.", place=self._place(node), keys=(path,))
        self.findings.append(TYPOGRAPHIC_QUOTES.found(message, keys=[path], place=self._place(node)))

    def _unsupported_tag(self, node: yaml.Node) -> InputError:
        message = _redacted(f"the YAML tag {node.tag.replace(_TAG, '!!')!r} is not supported", self._place(node))
        return InputError(message, help="Write plain text, numbers, lists and mappings.", place=self._place(node))

    def _place(self, node: yaml.Node) -> Place:
        return self._source.place(node.start_mark.line + 1)


def parse_yaml(source: Source) -> Document:
    try:
        loader = _Loader(source)
        root = _only_document(loader, source)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, source) from None
    except yaml.reader.ReaderError as error:
        message = f"the file holds the control character U+{error.character:04X}"
        help = "Delete it, and check that this is a text file."
        raise InputError(message, help=help, place=source.place_at(error.position)) from None
    except (ValueError, OverflowError):  # PyYAML's scanner lets these through for an escape such as "\UFFFFFFFF"
        help = "In double quotes a backslash starts an escape. Use single quotes."
        raise InputError("the file is not valid YAML", help=help, place=source.place(loader.line + 1)) from None
    if not isinstance(root, yaml.MappingNode):
        line = root.start_mark.line + 1
        help = "Write one `key: value` a line, with a space after the colon."
        unexpected = InputError("the file is not a YAML mapping of keys to values", help=help, place=source.place(line))
        raise _known_typo(source, [line]) or unexpected
    builder = _Builder(source, loader)
    values = builder.build(root)
    return Document(values, builder.places, tuple(builder.findings))


def _only_document(loader: _Loader, source: Source) -> yaml.Node:
    roots = []
    while loader.check_node():
        root = loader.get_node()
        if root is not None and root.tag != f"{_TAG}null":  # a stray `---` at the end starts an empty document
            roots.append(root)
        if len(roots) > 1:
            place = source.place(roots[1].start_mark.line + 1)
            raise InputError("a second YAML document starts here", help="Delete the `---` above it.", place=place)
    if not roots:
        raise InputError("the file is empty", help="Write one `key: value` a line.", place=Place(source.name))
    return roots[0]


def _syntax_error(error: yaml.MarkedYAMLError, source: Source) -> InputError:
    lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark] or [1]
    started = f" ({error.context}, from line {lines[-1]})" if error.context and error.context_mark else ""
    help = "Check the indentation, and that quotes and brackets are closed. Text that holds `: ` needs quotes."
    if "escape" in (error.problem or ""):
        help = "In double quotes a backslash starts an escape. Use single quotes."
    message = _redacted(f"the file is not valid YAML: {error.problem}{started}", source.place(lines[0]))
    # A key without its space reads as text that runs on, so the parser stumbles only on the next line.
    return _known_typo(source, [*lines, lines[0] - 1]) or InputError(message, help=help, place=source.place(lines[0]))


def _redacted(message: str, place: Place) -> str:
    """A password that starts with `*` or `!` would be quoted as an alias or a tag."""
    return re.sub(r"'.{3,}'", REDACTED, message) if REDACTED in (place.text or "") else message


def _known_typo(source: Source, numbers: list[int]) -> InputError | None:
    """The cause, where it is one that the parser's own message would hide."""
    for number in numbers:
        line, place = source.line(number), source.place(number)
        if re.match(r" *\t\s*[^\s#]", line):
            return InputError("this line is indented with a tab", help="YAML indents with spaces only.", place=place)
        if odd := _ODD_SPACE.search(line):
            return _odd_space(odd[0], place)
        if _MISSING_SPACE.match(line):
            help = "Write `key: value`, with a plain colon and a space after it."
            return InputError("the file is not valid YAML: this key lacks its `: `", help=help, place=place)
    return None


def _odd_space(character: str, place: Place) -> InputError:
    name = unicodedata.name(character).lower().replace("no-break", "non-breaking")
    return InputError(
        f"this line holds a {name} (U+{ord(character):04X}), which YAML reads as a letter",
        help="Retype the line with plain spaces. Such characters come from web pages and word processors.",
        place=place,
    )
